"""How much work a queue has left, and when it will be done."""

from collections.abc import Sequence
from typing import NamedTuple

from blockq.monitor.snapshot import QueueSnapshot, Workload
from blockq.monitor.words import Problem, counted, duration

# A job's first few results say little, since many more are nearly done by then.
_ENOUGH_RESULTS, _ENOUGH_SECONDS = 16, 30
# The problems under which no time left is promised, each with its words for the summary.
_STOPS = {
    "redis_disk": "Redis takes no writes",
    "redis_read_only": "Redis takes no writes",
    "no_worker": "there is no worker",
    "no_aggregator": "there is no aggregator",
    "no_job_runner": "no job runner is at work",
}


class Outlook(NamedTuple):
    """Seconds are None where there is no estimate."""

    summary: str
    seconds: float | None  # the slowest model decides
    seconds_by_model: list[float | None]


def outlook(snapshot: QueueSnapshot, problems: Sequence[Problem], tenant: str | None) -> Outlook:
    stops = [p.code for p in problems if p.severity == "critical" and p.code in _STOPS]
    drains = [
        _drain_seconds(each.workload, snapshot.unsent[each.name], stops)
        for each in snapshot.partitions
    ]
    paused = [job for job in snapshot.jobs_of(tenant) if job.state == "paused"]
    rows = counted(sum(job.progress.rows_left for job in paused), "row")
    held = (
        f"{counted(len(paused), 'job')} {'are' if paused[1:] else 'is'} paused, with {rows} left."
    )
    if busy := _busy(snapshot, stops, drains):
        return Outlook(f"{busy[0]} {held}" if paused else busy[0], busy[1], drains)
    if paused:
        return Outlook(held, None, drains)
    return Outlook("Idle: no request is waiting.", 0.0, drains)


def _busy(
    snapshot: QueueSnapshot, stops: Sequence[str], drains: Sequence[float | None]
) -> tuple[str, float | None] | None:
    """A sentence and the seconds that are left, unless there is nothing to do."""
    left, jobs = snapshot.total.now.backlog + snapshot.unsent.total(), len(snapshot.active_jobs)
    if not (left or jobs):
        return _work_outside_the_queue(snapshot)
    to_go = counted(left, "request") if left else counted(jobs, "job")
    stuck = [p for p in snapshot.partitions if snapshot.left_for(p) and not p.workload.workers]
    if stuck and not snapshot.has_one_model:
        first = min(stuck, key=lambda each: bool(each.workload.loading))
        lack = "has a worker that is still loading" if first.workload.loading else "has no worker"
        return f"{to_go} to go, and queue {first.label} {lack}.", None
    if snapshot.total.loading and not (stops or snapshot.total.workers):
        return f"{to_go} to go, and a worker is still loading.", None
    # No worker is only a warning, while no job has counted its rows.
    if stops or not snapshot.total.workers:
        return f"{to_go} to go, and {_STOPS[stops[0] if stops else 'no_worker']}.", None
    if None in drains or not any(drains):
        return f"{to_go} to go; the time left is not known yet.", None
    longest = max(filter(None, drains))
    return f"{to_go} to go, done in about {duration(max(longest, 1))}.", longest


def _work_outside_the_queue(snapshot: QueueSnapshot) -> tuple[str, None] | None:
    # A report is up to a second old, so a batch that it names has most likely ended since.
    any_cancelled = snapshot.total.change.counters["cancelled"] > 0
    workers = snapshot.total.workers
    if held := sum(w.preparing + any_cancelled * (w.running + w.waiting) for w in workers):
        return f"Workers are still stopping {counted(held, 'request')}.", None
    if snapshot.gateway_work:
        return "A gateway is at work on large calls.", None
    return None


def _drain_seconds(workload: Workload, unsent: int, stops: Sequence[str]) -> float | None:
    left, loaded = workload.now.backlog + unsent, workload.under_load
    if not left:
        return 0.0
    done = loaded.counters["done"]
    too_early = done < min(_ENOUGH_RESULTS, left) and loaded.seconds < _ENOUGH_SECONDS
    # Another model's lack of workers does not hold this one up.
    if {*stops} - {"no_worker"} or too_early or not (done and workload.workers):
        return None
    return left / loaded.rate("done")
