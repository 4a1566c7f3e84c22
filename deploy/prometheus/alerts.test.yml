# In each test the queue `ill` raises the alert, and the queue `well` comes close and does not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a scrape fails
    interval: 1m
    input_series:
      - {series: 'up{job="blockq", instance="a"}', values: 0x5}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="BlockqGatewayDown", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{job="blockq"}', value: 1}]

  - name: only a Redis that no gateway reaches is down
    interval: 1m
    input_series:
      - {series: 'blockq_redis_up{queue="ill", instance="a"}', values: 0x5}
      - {series: 'blockq_redis_up{queue="well", instance="a"}', values: 0x5}
      - {series: 'blockq_redis_up{queue="well", instance="b"}', values: 1x5}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqRedisDown", alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: an aggregator may restart
    interval: 1m
    input_series:
      - {series: 'blockq_aggregators{queue="ill"}', values: 0x5}
      - {series: 'blockq_aggregators{queue="well"}', values: 1 0 1 0 1}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqNoAggregator", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: an empty queue needs no worker
    interval: 1m
    input_series:
      - {series: 'blockq_workers{queue="ill"}', values: 0x9}
      - {series: 'blockq_backlog_requests{queue="ill", priority="bulk"}', values: 3x9}
      - {series: 'blockq_workers{queue="well"}', values: 0x9}
      - {series: 'blockq_backlog_requests{queue="well", priority="bulk"}', values: 0x9}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqNoWorker", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: a long prefill is progress
    interval: 1m
    input_series:
      - {series: 'blockq_computed_tokens_total{queue="ill"}', values: 7x9}
      - {series: 'blockq_generated_tokens_total{queue="ill"}', values: 5x9}
      - {series: 'blockq_stage_requests{queue="ill", stage="workers"}', values: 1x9}
      - {series: 'blockq_workers{queue="ill"}', values: 1x9}
      - {series: 'blockq_computed_tokens_total{queue="well"}', values: 0+50x9}
      - {series: 'blockq_generated_tokens_total{queue="well"}', values: 5x9}
      - {series: 'blockq_stage_requests{queue="well", stage="workers"}', values: 1x9}
      - {series: 'blockq_workers{queue="well"}', values: 1x9}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqStalled", alertstate="firing"})
        eval_time: 8m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: a Redis with no limit is never nearly full
    interval: 1m
    input_series:
      - {series: 'blockq_redis_memory_bytes{queue="ill"}', values: 95x5}
      - {series: 'blockq_redis_memory_limit_bytes{queue="ill"}', values: 100x5}
      - {series: 'blockq_redis_memory_bytes{queue="well"}', values: 95x5}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqRedisNearlyFull", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: priorities add up, and gateways do not
    interval: 1m
    input_series:
      - {series: 'blockq_backlog_requests{queue="ill", priority="bulk"}', values: 50x5}
      - {series: 'blockq_backlog_requests{queue="ill", priority="normal"}', values: 45x5}
      - {series: 'blockq_backlog_limit_requests{queue="ill"}', values: 100x5}
      - {series: 'blockq_backlog_requests{queue="well", instance="a", priority="bulk"}', values: 50x5}
      - {series: 'blockq_backlog_limit_requests{queue="well", instance="a"}', values: 100x5}
      - {series: 'blockq_backlog_requests{queue="well", instance="b", priority="bulk"}', values: 50x5}
      - {series: 'blockq_backlog_limit_requests{queue="well", instance="b"}', values: 100x5}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqBacklogNearlyFull", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: a Redis that can lose work
    interval: 1m
    input_series:
      - {series: 'blockq_redis_durable{queue="ill"}', values: 0x9}
      - {series: 'blockq_redis_durable{queue="well"}', values: 1x9}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqRedisNotDurable", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: bulk work may wait
    interval: 1m
    input_series:
      - {series: 'blockq_oldest_wait_seconds{queue="ill", priority="interactive"}', values: 200x9}
      - {series: 'blockq_oldest_wait_seconds{queue="well", priority="bulk"}', values: 9000x9}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqInteractiveSlow", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: one large job is no trend
    interval: 1m
    input_series:
      - {series: 'blockq_backlog_requests{queue="ill", priority="bulk"}', values: 0+100x40}
      - {series: 'blockq_backlog_requests{queue="well", priority="bulk"}', values: 0x4 100000-10x40}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqFallingBehind", alertstate="firing"})
        eval_time: 36m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: a cancelled request has not failed
    interval: 1m
    input_series:
      - {series: 'blockq_requests_total{queue="ill", status="done"}', values: 0+80x20}
      - {series: 'blockq_requests_total{queue="ill", status="error"}', values: 0+20x20}
      - {series: 'blockq_requests_total{queue="well", status="done"}', values: 0+99x20}
      - {series: 'blockq_requests_total{queue="well", status="error"}', values: 0+1x20}
      - {series: 'blockq_requests_total{queue="well", status="cancelled"}', values: 0+90x20}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqRequestsFailing", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: one lost worker is no alarm
    interval: 1m
    input_series:
      - {series: 'blockq_leases_lost_total{queue="ill"}', values: 0x4 1x3 2x3 3x5}
      - {series: 'blockq_leases_lost_total{queue="well"}', values: 0x7 1x9}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqWorkersDying", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: a dead letter is reported at once
    interval: 1m
    input_series:
      - {series: 'blockq_dead_letters{queue="ill"}', values: 0 1}
      - {series: 'blockq_dead_letters{queue="well"}', values: 1 0}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqDeadLetters", alertstate="firing"})
        eval_time: 1m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: a failed disk is reported at once
    interval: 1m
    input_series:
      - {series: 'blockq_redis_disk_failed{queue="ill"}', values: 0 1}
      - {series: 'blockq_redis_disk_failed{queue="well"}', values: 1 0}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqRedisDiskFailed", alertstate="firing"})
        eval_time: 1m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: a queue without running jobs needs no job runner
    interval: 1m
    input_series:
      - {series: 'blockq_job_runners{queue="ill"}', values: 0x5}
      - {series: 'blockq_unfinished_jobs{queue="ill",kind="kept",state="running"}', values: 1x5}
      - {series: 'blockq_job_runners{queue="well"}', values: 0x5}
      - {series: 'blockq_unfinished_jobs{queue="well",kind="kept",state="paused"}', values: 1x5}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqNoJobRunner", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: a job store may be away for a moment
    interval: 1m
    input_series:
      - {series: 'blockq_stuck_jobs{queue="ill"}', values: 1x7}
      - {series: 'blockq_stuck_jobs{queue="well"}', values: 0x4 1x2}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqJobStuck", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]

  - name: a webhook host may restart
    interval: 1m
    input_series:
      - {series: 'blockq_failing_webhook_hosts{queue="ill"}', values: 1x12}
      - {series: 'blockq_failing_webhook_hosts{queue="well"}', values: 0x8 1x3}
    promql_expr_test:
      - expr: count by (queue) (ALERTS{alertname="BlockqWebhooksFailing", alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{queue="ill"}', value: 1}]
