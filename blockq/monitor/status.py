"""A queue's status, as `blockq status --json` prints it. docs/monitoring.md lists the fields."""

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from blockq.monitor.batches import BatchProgress, latest_batches
from blockq.monitor.jobs import JobStatus, job_statuses, lately_ended
from blockq.monitor.outlook import outlook
from blockq.monitor.problems import find_problems
from blockq.monitor.samples import Change, since_work_began
from blockq.monitor.snapshot import QueueSnapshot, Workload, take_snapshot
from blockq.monitor.words import Problem
from blockq.protocol.fields import PRIORITIES, Priority
from blockq.store.batch_api.record import Batch
from blockq.store.gateways import TenantWork
from blockq.store.jobs.record import JobRecord
from blockq.store.link import Link
from blockq.store.queue.roster import LoadingWorker, WorkerReport
from blockq.store.queue.usage import TIMINGS

WINDOW_SECONDS = 60
MOST_TENANTS = 20
STATUSES = ("done", "error", "cancelled", "expired")

_SHOWN_JOBS, _SHOWN_ENDED = 50, 6
_TOTALS = (*STATUSES, "prompt_tokens", "cached_tokens", "completion_tokens")

Health = Literal["ok", "warning", "critical"]
Latency = dict[str, dict[str, float | None]]  # by timing, and then by percentile


class Lane(msgspec.Struct, frozen=True):
    priority: Priority
    tenant: str
    requests: int


class Backlog(msgspec.Struct, frozen=True, kw_only=True):
    total: int
    by_priority: dict[str, int]
    by_stage: dict[str, int]
    by_tenant: list[Lane]
    waiting_blocks: int
    held_blocks: int
    unsent_rows: int
    unsent_batch_rows: int
    oldest_wait_seconds: float | None
    oldest_wait_by_priority: dict[str, float | None]


class ModelStatus(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    queue: str
    kinds: tuple[str, ...]
    workers: int
    backlog: int
    unsent_rows: int
    drain_seconds: float | None
    requests_per_second: float
    tokens_per_second: float
    prompt_tokens_per_second: float
    totals: dict[str, int]


class Status(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    time: float
    queue: str
    model: str | None
    health: Health
    summary: str
    problems: list[Problem]
    backlog: Backlog
    drain_seconds: float | None
    window_seconds: float
    requests_per_second: float
    tokens_per_second: float
    prompt_tokens_per_second: float
    latency: Latency
    latency_by_priority: dict[Priority, Latency]
    block_fill: float | None
    prefix_hit_rate: float | None
    totals: dict[str, int]
    dead_letters: int
    workers: list[WorkerReport]
    loading_workers: list[LoadingWorker]
    aggregators: list[str]
    job_runners: list[str]
    gateway_work: list[TenantWork]
    unfinished_jobs: int
    jobs: list[JobStatus]
    unfinished_batches: int
    batches: list[BatchProgress]
    ended_batches: list[BatchProgress]
    redis_memory_bytes: int | None
    redis_memory_limit_bytes: int | None
    models: list[ModelStatus]


def read_status(link: Link, tenant: str | None = None) -> Status:
    """With a `tenant`, the figures are still the whole queue's, but no other tenant is named."""
    snapshot = take_snapshot(link, WINDOW_SECONDS, tenant)
    batches = latest_batches(link, _largest_first(snapshot, tenant), tenant)
    return summarise(snapshot, batches, tenant, lately_ended(link, tenant))


def summarise(
    snapshot: QueueSnapshot,
    batches: Sequence[Batch] = (),
    tenant: str | None = None,
    ended_jobs: Sequence[JobRecord] = (),
) -> Status:
    total, problems = snapshot.total, find_problems(snapshot, tenant)
    window, ever, recent = total.change, Change(0, total.now.counters), _recent(total)
    summary, drain, drains = outlook(snapshot, problems, tenant)
    jobs = _largest_first(snapshot, tenant)
    memory, memory_limit = snapshot.memory
    return Status(
        time=total.now.time,
        queue=snapshot.queue,
        model=snapshot.default_model,
        health=problems[0].severity if problems else "ok",
        summary=summary,
        problems=problems,
        backlog=_backlog(snapshot, tenant),
        drain_seconds=_rounded(drain),
        window_seconds=round(recent.seconds, 3),
        requests_per_second=round(recent.rate("done"), 3),
        tokens_per_second=round(recent.rate("generated_tokens"), 3),
        prompt_tokens_per_second=round(recent.rate("prompt_tokens"), 3),
        latency=_latency(window, PRIORITIES),
        latency_by_priority={each: _latency(window, [each]) for each in PRIORITIES},
        block_fill=_share(window, ever, "sealed", "block_slots"),
        prefix_hit_rate=_share(window, ever, "cached_tokens", "prompt_tokens"),
        totals=_totals(total),
        dead_letters=snapshot.dead_letters,
        workers=total.workers,
        loading_workers=list(total.loading),
        aggregators=snapshot.aggregators,
        job_runners=snapshot.runners,
        gateway_work=[each for each in snapshot.gateway_work if tenant in (None, each.tenant)],
        unfinished_jobs=len(jobs),
        jobs=job_statuses([*jobs[:_SHOWN_JOBS], *ended_jobs], snapshot.staff, tenant),
        unfinished_batches=sum(job.heading.kind == "batch" for job in jobs),
        batches=[BatchProgress.of(batch) for batch in batches if not batch.ended],
        ended_batches=[BatchProgress.of(batch) for batch in _worth_showing(batches)],
        redis_memory_bytes=memory,
        redis_memory_limit_bytes=memory_limit,
        models=list(_models(snapshot, drains)),
    )


def _largest_first(snapshot: QueueSnapshot, tenant: str | None) -> list[JobRecord]:
    return sorted(snapshot.jobs_of(tenant), key=lambda job: (-job.progress.rows, job.id))


def _models(snapshot: QueueSnapshot, drains: Sequence[float | None]) -> Iterator[ModelStatus]:
    for partition, drain in zip(snapshot.partitions, drains, strict=True):
        if partition.model:
            workload, recent = partition.workload, _recent(partition.workload)
            yield ModelStatus(
                model=partition.model.name,
                queue=partition.label,
                kinds=partition.model.kinds,
                workers=len(workload.workers),
                backlog=workload.now.backlog,
                unsent_rows=snapshot.unsent[partition.name],
                drain_seconds=_rounded(drain),
                requests_per_second=round(recent.rate("done"), 3),
                tokens_per_second=round(recent.rate("generated_tokens"), 3),
                prompt_tokens_per_second=round(recent.rate("prompt_tokens"), 3),
                totals=_totals(workload),
            )


def _recent(workload: Workload) -> Change:
    """The time that rates are taken over."""
    loaded = workload.under_load
    return loaded if loaded.counters["done"] else since_work_began(workload.samples)


def _totals(workload: Workload) -> dict[str, int]:
    return {name: workload.now.counters[name] for name in _TOTALS}


def _backlog(snapshot: QueueSnapshot, tenant: str | None) -> Backlog:
    total = snapshot.total
    largest = total.lanes_of(tenant).most_common(MOST_TENANTS)
    oldest = total.oldest_seconds
    batches = (job for job in snapshot.jobs if job.heading.kind == "batch")
    return Backlog(
        total=total.now.backlog,
        by_priority=total.by_priority,
        by_stage=total.by_stage,
        by_tenant=[Lane(*lane, count) for lane, count in largest],
        waiting_blocks=total.waiting_blocks,
        held_blocks=total.held_blocks,
        unsent_rows=snapshot.unsent.total(),
        unsent_batch_rows=sum(sum(job.unsent.values()) for job in batches),
        oldest_wait_seconds=max(oldest.values(), default=None),
        oldest_wait_by_priority={priority: oldest.get(priority) for priority in PRIORITIES},
    )


def _latency(window: Change, priorities: Sequence[Priority]) -> Latency:
    return {
        timing: {
            f"p{n}": _rounded(window.percentile(timing, n / 100, priorities)) for n in (50, 95, 99)
        }
        for timing in TIMINGS
    }


def _worth_showing(batches: Sequence[Batch]) -> list[Batch]:
    """A batch that has failed is not pushed out by newer ones that went well."""
    ended = (batch for batch in batches if batch.ended)
    return sorted(ended, key=lambda batch: batch.status != "failed")[:_SHOWN_ENDED]


def _share(window: Change, ever: Change, part: str, whole: str) -> float | None:
    # A large job is sealed in its first seconds, so the window may hold no block at all.
    return _rounded((window if window.counters[whole] else ever).share(part, whole))


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 3)
