"""The arithmetic and the diagnoses, on made-up samples."""

from collections import Counter
from dataclasses import replace

import msgspec
import pytest

from blockq.monitor.outages import public_words
from blockq.monitor.samples import Change, CounterSample
from blockq.monitor.snapshot import Partition, QueueSnapshot, Workload
from blockq.monitor.status import summarise
from blockq.monitor.words import duration
from blockq.producer.gateway.dashboard.panels import chart_points
from blockq.protocol.catalog import ServedModel
from blockq.protocol.errors import QueueFull, SetupError, Unavailable
from blockq.protocol.fields import PRIORITIES
from blockq.protocol.result import Result
from blockq.store.gateways import TenantWork
from blockq.store.jobs.record import RowFailure
from blockq.store.queue.roster import WorkerReport
from blockq.store.queue.usage import TIMINGS, count_results
from blockq.store.webhook_hosts import FailingHost
from tests.monitor.states import batch_record, job_record

WORKER = WorkerReport(
    name="w", host="h", pid=1, model="m", device="cpu", dtype="float32", batching="", path=""
)
PAUSED = msgspec.structs.replace(WORKER, paused="the upstream server fails (HTTP 402)")
BATCH, RUN = job_record("large", 3000, sent=256), job_record("run", 5, kind="run")
HOST = FailingHost("hooks.example:443", 3, 30_000, "it answered 500")


def minute(backlog=lambda second: 100, **rates):
    """A sample every 2 s. A rate is a number a second, or a function of the second."""

    def counters(second):
        return {name: r(second) if callable(r) else int(r * second) for name, r in rates.items()}

    return [
        CounterSample(second, backlog(second), Counter(counters(second)))
        for second in range(0, 61, 2)
    ]


def workload_of(samples, workers=(WORKER,), oldest_seconds=None):
    return Workload(
        samples=samples,
        inboxes=dict.fromkeys(PRIORITIES, 0),
        sealed=samples[-1].backlog,
        lanes=Counter({("bulk", "t"): samples[-1].backlog}),
        oldest_seconds=oldest_seconds or {},
        waiting_blocks=1,
        held_blocks=1,
        workers=list(workers),
    )


def status_of(samples, batches=(), tenant=None, extra=None, **facts):
    """`extra` is the workload of a second model."""
    own = {name: facts.pop(name) for name in ("workers", "oldest_seconds") if name in facts}
    partitions = [Partition("", "q", ServedModel("m"), workload_of(samples, **own))]
    partitions += [Partition("x", "q#x", ServedModel("x"), extra)] if extra else []
    snapshot = QueueSnapshot(
        queue="q",
        default_model="m",
        partitions=partitions,
        total=Workload.total([partition.workload for partition in partitions]),
        max_backlog=10**6,
        dead_letters=0,
        aggregators=["a"],
        server={},
        disk_has_failed=False,
        unattended=[],
        runners=["r"],
        gateway_work=[],
        jobs=[],
        jobs_are_held=False,
        waiting_webhooks=0,
        failing_hosts=[],
    )
    return summarise(replace(snapshot, **facts), batches, tenant)


def test_time_to_drain_is_the_backlog_at_the_recent_rate():
    status = status_of(minute(lambda second: 6600 - 10 * second, done=10, generated_tokens=300))
    assert (status.requests_per_second, status.tokens_per_second) == (10, 300)
    assert status.drain_seconds == 600
    assert (status.health, status.summary) == ("ok", "6,000 requests to go, done in about 10 min.")


def test_slowest_model_decides_the_time_left():
    status = status_of(minute(done=10), extra=workload_of(minute(done=1)))
    assert [model.drain_seconds for model in status.models] == [10, 100]
    assert (status.drain_seconds, status.requests_per_second) == (100, 11)


@pytest.mark.parametrize(
    ("extra", "code", "summary"),
    [
        (workload_of(minute()), "stalled", "; the time left is not known yet."),
        (workload_of(minute(), workers=[]), "no_worker", ", and queue q#x has no worker."),
    ],
)
def test_model_that_is_well_does_not_hide_one_that_is_not(extra, code, summary):
    status = status_of(minute(done=10), extra=extra)
    (problem,) = status.problems
    assert problem.code == code and problem.message.startswith("Queue q#x: ")
    assert ("--extra-model" in problem.message) == (code == "no_worker")
    assert status.summary == f"200 requests to go{summary}"
    assert [model.drain_seconds for model in status.models] == [10, None]


def test_idle_time_before_a_job_does_not_slow_its_estimate():
    assert status_of(minute(done=lambda second: 10 * max(second - 50, 0))).drain_seconds == 10


@pytest.mark.parametrize(
    ("backlog_before", "done_before"),
    [
        (0, lambda second: int(second >= 24)),
        (0, lambda second: second // 2),
        (2, lambda second: second),
    ],
    ids=["one prompt", "a trickle", "steady chat"],
)
def test_light_work_before_a_job_does_not_slow_its_estimate(backlog_before, done_before):
    samples = minute(
        lambda second: 1000 if second > 54 else backlog_before,
        done=lambda second: done_before(min(second, 54)) + 10 * max(second - 54, 0),
    )
    status = status_of(samples)
    assert (status.drain_seconds, status.requests_per_second) == (100, 10)


@pytest.mark.parametrize("finished_at", [20, 58], ids=["earlier work", "its first result"])
def test_one_result_gives_a_new_job_no_estimate(finished_at):
    status = status_of(minute(lambda s: 500 * (s > 54), done=lambda s: int(s >= finished_at)))
    assert status.drain_seconds is None
    assert status.summary == "500 requests to go; the time left is not known yet."


def test_fast_queue_that_is_often_empty_is_measured_over_the_whole_minute():
    status = status_of(minute(lambda second: 256 * (second % 4 == 0), done=1000))
    assert status.window_seconds == 60


def test_time_left_counts_the_unsent_rows_of_files_and_of_every_batch():
    batches = [*(job_record(f"small-{n}", 10, sent=4) for n in range(30)), BATCH]
    jobs = [*batches, job_record("a file", 976, kind="run")]
    status = status_of(minute(done=10), jobs=jobs, jobs_are_held=True)
    assert (status.backlog.unsent_batch_rows, status.backlog.unsent_rows) == (2924, 3900)
    assert (status.drain_seconds, status.unfinished_batches) == (400, 31)
    assert status.unfinished_jobs == len(status.jobs) == 32


@pytest.mark.parametrize(
    ("facts", "summary"),
    [
        (
            {"jobs": [BATCH], "runners": []},
            "2,744 requests to go, and no job runner is at work.",
        ),
        ({"jobs": [RUN], "aggregators": []}, "5 requests to go, and there is no aggregator."),
        ({"jobs": [RUN], "workers": []}, "5 requests to go, and there is no worker."),
        (
            {"jobs": [RUN], "disk_has_failed": True},
            "5 requests to go, and Redis takes no writes.",
        ),
        (
            {"jobs": [job_record("new", 0, seen_at=59)]},
            "1 job to go; the time left is not known yet.",
        ),
    ],
)
def test_work_that_cannot_go_on_is_neither_idle_nor_promised_an_end(facts, summary):
    status = status_of(minute(lambda second: 0, done=10), **facts)
    assert (status.summary, status.drain_seconds) == (summary, None)


@pytest.mark.parametrize(
    ("load", "cancelled", "gateway_work", "summary"),
    [
        ({"preparing": 4}, 0, [], "Workers are still stopping 4 requests."),
        ({"running": 2}, 1, [], "Workers are still stopping 2 requests."),
        ({"running": 2}, 0, [], "Idle: no request is waiting."),  # the report is a moment old
        ({}, 0, [TenantWork("ann", 1, 7)], "A gateway is at work on large calls."),
    ],
)
def test_work_outside_the_queue_shows(load, cancelled, gateway_work, summary):
    facts = {"workers": [msgspec.structs.replace(WORKER, **load)], "gateway_work": gateway_work}
    samples = minute(lambda second: 0, cancelled=cancelled)
    status = status_of(samples, **facts)
    assert (status.summary, status.gateway_work) == (summary, gateway_work)
    assert status_of(samples, tenant="bob", **facts).gateway_work == []


def test_batch_says_why_it_or_its_rows_failed():
    errors = [{"message": "no custom_id", "line": line} for line in (7, 8, 9)]
    ended = [batch_record(f"fine-{n}", 1, status="completed") for n in range(10)]
    ended.append(batch_record("bad", 0, status="failed", errors=errors))
    partly = batch_record("partly", 9, failures=[RowFailure("line 2", "too_large", "too long")])
    status = status_of(minute(done=1), [*ended, partly])
    assert status.ended_batches[0].reason == "line 7: no custom_id (and 2 more errors)"
    assert status.batches[0].reason == "line 2: too long"


def test_each_priority_has_its_own_percentiles():
    samples = minute(done=1)
    for priority, ms, count in (("interactive", 15, 1), ("bulk", 60_000, 99)):
        for _ in range(count):
            result = Result(id="r", status="done", **dict.fromkeys(TIMINGS, ms))
            count_results(samples[-1].counters, [result], priority)
    latency = status_of(samples).latency_by_priority
    medians = {priority: latency[priority]["total_ms"]["p50"] for priority in PRIORITIES}
    assert medians == {"interactive": 15, "normal": None, "bulk": 60_000}
    assert medians.items() <= chart_points(samples)[-1].items()


def test_failing_webhook_host_is_named_but_not_to_a_tenant():
    (problem,) = status_of(minute(done=1), failing_hosts=[HOST]).problems
    assert "hooks.example:443 have failed 3 times in 30 s (it answered 500)" in problem.message
    (problem,) = status_of(minute(done=1), tenant="t", failing_hosts=[HOST]).problems
    assert problem.code == "webhook_failing" and "example" not in problem.message


@pytest.mark.parametrize(
    ("kind", "text", "remedy"),
    [
        (Unavailable, "Error 111 connecting to secret:1. Connection refused.", "start it"),
        (Unavailable, "Timeout reading from secret:1", "resume or restart"),
        (Unavailable, "MISCONF Errors writing to the AOF file: No space left", "free space"),
        (Unavailable, "Redis is loading the dataset in memory", "wait for it"),
        (Unavailable, "You can't write against a read only replica.", "failover"),
        (Unavailable, "NOREPLICAS Not enough good replicas to write.", "start them"),
        (SetupError, "refused the user or password", "correct the user"),
        (QueueFull, "is at its maxmemory", "again later"),
    ],
)
def test_each_outage_of_redis_has_its_remedy_and_no_address(kind, text, remedy):
    words = public_words(kind(f"Redis at redis://secret:1: {text}"))
    assert remedy in words and "secret" not in words


def test_one_result_after_long_work_is_a_low_rate():
    status = status_of(minute(done=lambda second: second // 60, generated_tokens=20))
    assert status.drain_seconds == pytest.approx(6000)


def test_cancelled_requests_and_workers_that_have_left_promise_no_end():
    assert status_of(minute(cancelled=50)).drain_seconds is None
    assert status_of(minute(done=10), workers=[]).drain_seconds is None


def test_counters_that_redis_has_lost_give_no_negative_rate():
    samples = minute(done=lambda second: 500 if second < 30 else 0)
    assert status_of(samples).requests_per_second == 0
    assert all(point["requests"] == 0 for point in chart_points(samples))


@pytest.mark.parametrize("share", [0.003, 0.25, 0.5, 0.95, 0.99])
def test_percentiles_of_evenly_spread_timings_are_exact(share):
    counters = Counter()
    for timing in range(1, 5001):
        result = Result(id="r", status="done", **dict.fromkeys(TIMINGS, timing))
        count_results(counters, [result], "normal")
    assert Change(1, counters).percentile("total_ms", share) == pytest.approx(5000 * share)


def test_latency_forgets_what_came_before_the_window():
    status = status_of(
        minute(**{"bulk:total_ms:70000": lambda second: 1000, "normal:total_ms:20": 1})
    )
    assert 10 < status.latency["total_ms"]["p99"] <= 20
    assert status.latency["queue_ms"]["p50"] is None


@pytest.mark.parametrize(
    ("samples", "facts", "expected"),
    [
        (minute(), {}, "critical stalled"),
        (minute(computed_tokens=100), {}, None),
        (minute(lambda second: 0), {}, None),
        (minute(lambda second: int(second == 60)), {}, None),
        (minute()[-5:], {}, None),
        (minute(), {"workers": []}, "critical no_worker"),
        (minute(lambda second: 0), {"workers": []}, "warning no_worker"),
        (minute(), {"workers": [PAUSED, PAUSED]}, "critical worker_paused"),
        (minute(done=10), {"workers": [PAUSED, WORKER]}, "warning worker_paused"),
        (minute(), {"aggregators": []}, "critical no_aggregator"),
        (minute(lambda second: 5 * second, done=10), {}, "warning falling_behind"),
        (minute(lambda second: (second > 20) * (9000 - 10 * second), done=10), {}, None),
        (minute(done=10, error=2), {}, "warning failing"),
        (minute(done=10, error=0.2), {}, None),
        (minute(done=10, expired=2), {}, "warning expiring"),
        (minute(done=10, preemptions=2), {}, "warning kv_full"),
        (minute(done=10, leases_lost=0.02), {}, "warning workers_lost"),
        (minute(done=10), {"dead_letters": 1}, "warning dead_letters"),
        (minute(done=10), {"oldest_seconds": {"interactive": 200}}, "warning interactive_slow"),
        (minute(done=10), {"oldest_seconds": {"bulk": 9000}}, None),
        (minute(done=10), {"max_backlog": 105}, "warning backlog_full"),
        (minute(done=10), {"max_backlog": 100}, "critical backlog_full"),
        (minute(done=10), {"server": {"used_memory": "95", "maxmemory": "0"}}, None),
        (minute(done=9), {"server": {"used_memory": "9", "maxmemory": "10"}}, "warning redis_full"),
        (minute(done=10), {"server": {"aof_last_write_status": "err"}}, "critical redis_disk"),
        (
            minute(),
            {"disk_has_failed": True, "workers": [], "aggregators": []},
            "critical redis_disk",
        ),
        (minute(), {"server": {"role": "slave"}, "aggregators": []}, "critical redis_read_only"),
        (minute(done=10), {"server": {"role": "slave"}}, None),
        (minute(done=10), {"unattended": ["h:1:a", "h:2:b"]}, "warning up_frozen"),
        (minute(done=10), {"runners": []}, None),
        (minute(done=10), {"runners": [], "jobs": [BATCH]}, "critical no_job_runner"),
        (minute(done=10), {"jobs": [BATCH], "jobs_are_held": True}, None),
        (
            minute(done=10),
            {"runners": [], "jobs": [BATCH], "jobs_are_held": True},
            "critical no_job_runner",
        ),
        (minute(done=10), {"jobs": [BATCH]}, "critical no_job_runner"),
        (minute(done=10), {"runners": [], "waiting_webhooks": 2}, "warning no_job_runner"),
        (minute(done=10, webhooks_dropped=0.1), {}, "warning webhook_dropped"),
    ],
)
def test_each_fault_is_named_and_nothing_else_is(samples, facts, expected):
    found = [f"{each.severity} {each.code}" for each in status_of(samples, **facts).problems]
    assert found == ([expected] if expected else [])


def test_durations_read_naturally():
    shown = [duration(seconds) for seconds in (0.012, 0.9999, 42, 3599, 8000, 200_000)]
    assert shown == ["12 ms", "1.0 s", "42 s", "1 h 0 min", "2 h 13 min", "2.3 days"]
