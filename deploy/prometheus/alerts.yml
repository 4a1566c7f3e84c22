# Every gateway of a queue reports the same figures, so the rules take `max by (queue)`, never the
# sum over gateways. Test them with `promtool test rules alerts.test.yml`.
groups:
  - name: blockq
    rules:
      - alert: BlockqGatewayDown
        expr: max by (job) (up{job="blockq"}) == 0 or absent(up{job="blockq"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway can be scraped, so no other blockq alert can fire.
          action: Start `blockq serve`. If it has --api-keys, give Prometheus one.

      - alert: BlockqRedisDown
        expr: max by (queue) (blockq_redis_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No gateway reaches the Redis of queue {{ $labels.queue }}.
          action: Start Redis, or correct --redis.

      - alert: BlockqRedisDiskFailed
        expr: max by (queue) (blockq_redis_disk_failed) == 1
        labels: {severity: critical}
        annotations:
          summary: The Redis of queue {{ $labels.queue }} cannot write to its disk, and refuses work.
          action: Free space in its folder. The roles go on by themselves.

      - alert: BlockqNoJobRunner
        expr: >-
          max by (queue) (blockq_job_runners) == 0 and on (queue)
          max by (queue) (blockq_unfinished_jobs{kind=~"kept|batch", state="running"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Jobs wait in queue {{ $labels.queue }}, which has no job runner.
          action: Start `blockq jobs`.

      - alert: BlockqJobStuck
        expr: max by (queue) (blockq_stuck_jobs) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A job of queue {{ $labels.queue }} waits for something to be mended, such as its store.
          action: See `blockq job list`.

      - alert: BlockqNoAggregator
        expr: max by (queue) (blockq_aggregators) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Queue {{ $labels.queue }} has no aggregator.
          action: Start `blockq aggregator`.

      # An empty queue may scale to zero, and a worker needs time to load its model.
      - alert: BlockqNoWorker
        expr: max by (queue) (blockq_workers) == 0 and on (queue) blockq_backlog_requests > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests wait in queue {{ $labels.queue }}, which has no worker.
          action: Start `blockq worker`, or read in its log why it does not start.

      - alert: BlockqStalled
        expr: |
          max by (queue) (
            rate(blockq_computed_tokens_total[2m]) + rate(blockq_generated_tokens_total[2m])
          ) == 0
          and on (queue) blockq_stage_requests{stage!="inbox"} > 0
          and on (queue) blockq_workers > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The workers of queue {{ $labels.queue }} have work and compute nothing.
          action: Read their logs, and check their upstream server if they have one.

      - alert: BlockqRedisNearlyFull
        expr: max by (queue) (blockq_redis_memory_bytes / blockq_redis_memory_limit_bytes) >= 0.9
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The Redis of queue {{ $labels.queue }} is close to refusing requests.
          action: Raise maxmemory, or give results a shorter `ttl`.

      - alert: BlockqBacklogNearlyFull
        expr: |
          max by (queue) (
            sum without (priority) (blockq_backlog_requests) / blockq_backlog_limit_requests
          ) >= 0.9
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Queue {{ $labels.queue }} is close to its --max-backlog.
          action: Add workers, or raise the limit.

      - alert: BlockqRedisNotDurable
        expr: min by (queue) (blockq_redis_durable) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The Redis of queue {{ $labels.queue }} can lose requests.
          action: Set `appendonly yes` and `maxmemory-policy noeviction`.

      # Bulk work waits for hours by design, so only interactive work has a limit.
      - alert: BlockqInteractiveSlow
        expr: max by (queue) (blockq_oldest_wait_seconds{priority="interactive"}) > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Interactive requests of queue {{ $labels.queue }} take over two minutes.
          action: Add workers, or send long jobs with the priority `bulk`.

      # Two spans, because one large job makes the longer one rise for the whole of its length.
      - alert: BlockqFallingBehind
        expr: |
          sum by (queue) (max by (queue, priority) (deriv(blockq_backlog_requests[30m]))) > 0
          and sum by (queue) (max by (queue, priority) (deriv(blockq_backlog_requests[5m]))) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The backlog of queue {{ $labels.queue }} has grown for half an hour.
          action: Add workers.

      - alert: BlockqRequestsFailing
        expr: |
          max by (queue) (
            sum without (status) (rate(blockq_requests_total{status=~"error|expired"}[5m]))
            / sum without (status) (rate(blockq_requests_total{status!="cancelled"}[5m]))
          ) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the requests of queue {{ $labels.queue }} fail or expire.
          action: Read `error` in their results.

      - alert: BlockqWorkersDying
        expr: max by (queue) (increase(blockq_leases_lost_total[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Workers of queue {{ $labels.queue }} keep dying.
          action: Look in their logs for a crash or a lack of memory.

      - alert: BlockqWebhooksFailing
        expr: max by (queue) (blockq_failing_webhook_hosts) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A host does not take the webhooks of queue {{ $labels.queue }}.
          action: Check the server that `blockq status` names.

      - alert: BlockqDeadLetters
        expr: max by (queue) (blockq_dead_letters) > 0
        labels: {severity: warning}
        annotations:
          summary: Queue {{ $labels.queue }} has set aside requests that killed workers.
          action: See `blockq dead list`, then `retry` or `drop`.
