"""A queue's status, as `blockq status --json` prints it. docs/monitoring.md lists the fields."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from blockq.monitor.batches import BatchProgress, ended_batches, longest_first
from blockq.monitor.problems import Problem, find_problems
from blockq.monitor.readings import added_up, take_readings
from blockq.monitor.samples import Change, Sample, since_load_came, since_work_began
from blockq.monitor.snapshot import Snapshot
from blockq.monitor.words import counted, duration
from blockq.protocol.catalog import Model
from blockq.protocol.request import PRIORITIES, Priority
from blockq.store.batch_api.batches import Batch
from blockq.store.link import Link
from blockq.store.queue.roster import WorkerReport
from blockq.store.queue.usage import TIMINGS

WINDOW_SECONDS = 60
MOST_TENANTS = 20
STATUSES = ("done", "error", "cancelled", "expired")

_SHOWN_BATCHES, _SHOWN_ENDED = 20, 6
# A job's first few results say little, since many more are nearly done by then.
_ENOUGH_RESULTS, _ENOUGH_SECONDS = 16, 30
_TOTALS = (*STATUSES, "prompt_tokens", "cached_tokens", "completion_tokens")
_OF_ONE_MODEL = ("no_worker", "worker_paused", "stalled", "falling_behind", "kv_full")
# The problems under which no time left is promised, each with its words for the summary.
_STOPS = {
    "redis_disk": "Redis takes no writes",
    "redis_read_only": "Redis takes no writes",
    "no_worker": "there is no worker",
    "no_aggregator": "there is no aggregator",
    "no_job_runner": "no job runner is at work",
}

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
    aggregators: list[str]
    job_runners: list[str]
    unfinished_batches: int
    batches: list[BatchProgress]
    ended_batches: list[BatchProgress]
    redis_memory_bytes: int | None
    redis_memory_limit_bytes: int | None
    models: list[ModelStatus] = []


def read_status(link: Link, tenant: str | None = None) -> Status:
    """With a `tenant`, the figures are still the whole queue's, but no other tenant is named."""
    readings = take_readings(link, WINDOW_SECONDS)
    whole = added_up(readings)
    status = summarise(whole.snapshot, whole.samples, ended_batches(link, tenant), tenant)
    if len(readings) == 1:
        return replace(status, models=[_of_model(whole.model, status)] if whole.model else [])
    # Rows that are yet to be sent are no one model's.
    own = (dataclasses.replace(each.snapshot, announced_rows=0, batches=[]) for each in readings)
    parts = [
        summarise(snapshot, each.samples) for snapshot, each in zip(own, readings, strict=True)
    ]
    named = zip((each.model for each in readings), parts, strict=True)
    models = [_of_model(model, part) for model, part in named if model]
    return _with_parts(replace(status, models=models), parts)


def _of_model(model: Model, status: Status) -> ModelStatus:
    return ModelStatus(
        model=model.name,
        queue=status.queue,
        kinds=model.kinds,
        workers=len(status.workers),
        backlog=status.backlog.total,
        drain_seconds=status.drain_seconds,
        requests_per_second=status.requests_per_second,
        tokens_per_second=status.tokens_per_second,
        prompt_tokens_per_second=status.prompt_tokens_per_second,
        totals=status.totals,
    )


def _with_parts(status: Status, parts: Sequence[Status]) -> Status:
    """One model that is well must not hide another that is not, nor a fast one a slow one."""
    problems = [problem for problem in status.problems if problem.code not in _OF_ONE_MODEL]
    for part in parts:
        for problem in filter(lambda problem: problem.code in _OF_ONE_MODEL, part.problems):
            message = problem.message
            if part is not parts[0]:
                message = message.replace("`blockq worker`", "`blockq worker --extra-model`")
            problems.append(replace(problem, message=f"Queue {part.queue}: {message}"))
    problems.sort(key=lambda problem: problem.severity != "critical")
    drain, summary = status.drain_seconds, status.summary
    times = [part.drain_seconds for part in parts]
    to_go = counted(status.backlog.total + status.backlog.unsent_rows, "request")
    if stuck := [part.queue for part in parts if part.backlog.total and not part.workers]:
        drain, summary = None, f"{to_go} to go, and queue {stuck[0]} has no worker."
    elif drain and None in times:
        drain, summary = None, f"{to_go} to go; the time left is not known yet."
    elif drain and (longest := max(filter(None, times), default=0)) > drain:
        drain, summary = longest, f"{to_go} to go, done in about {duration(max(longest, 1))}."
    health: Health = problems[0].severity if problems else "ok"
    return replace(status, problems=problems, health=health, drain_seconds=drain, summary=summary)


def summarise(
    snapshot: Snapshot,
    samples: Sequence[Sample],
    ended: Sequence[Batch] = (),
    tenant: str | None = None,
) -> Status:
    """`samples` end with `snapshot.now`."""
    now, problems = snapshot.now, find_problems(snapshot, samples, tenant is not None)
    window, ever = Change.between(samples[0], now), Change(0, now.counters)
    loaded = since_work_began(since_load_came(samples))
    recent = loaded if loaded.counters["done"] else since_work_began(samples)
    drain, summary = _outlook(snapshot, loaded, problems)
    batches = longest_first(batch for batch in snapshot.batches if tenant in (None, batch.tenant))
    memory, memory_limit = snapshot.memory
    return Status(
        time=now.time,
        queue=snapshot.queue,
        model=snapshot.model,
        health=problems[0].severity if problems else "ok",
        summary=summary,
        problems=problems,
        backlog=_backlog(snapshot, tenant),
        drain_seconds=_rounded(drain),
        window_seconds=round(recent.seconds, 3),
        requests_per_second=round(recent.rate("done"), 3),
        tokens_per_second=round(recent.rate("generated_tokens"), 3),
        prompt_tokens_per_second=round(recent.rate("prompt_tokens"), 3),
        latency=_latency(window),
        latency_by_priority={each: _latency(window, f"{each}:") for each in PRIORITIES},
        block_fill=_share(window, ever, "sealed", "block_slots"),
        prefix_hit_rate=_share(window, ever, "cached_tokens", "prompt_tokens"),
        totals={name: now.counters[name] for name in _TOTALS},
        dead_letters=snapshot.dead_letters,
        workers=snapshot.workers,
        aggregators=snapshot.aggregators,
        job_runners=snapshot.runners,
        unfinished_batches=len(batches),
        batches=[BatchProgress.of(batch) for batch in batches[:_SHOWN_BATCHES]],
        ended_batches=[BatchProgress.of(batch) for batch in _worth_showing(ended)],
        redis_memory_bytes=memory,
        redis_memory_limit_bytes=memory_limit,
    )


def _backlog(snapshot: Snapshot, tenant: str | None) -> Backlog:
    largest = snapshot.lanes_of(tenant).most_common(MOST_TENANTS)
    oldest = snapshot.oldest_seconds
    return Backlog(
        total=snapshot.now.backlog,
        by_priority=snapshot.by_priority,
        by_stage=snapshot.by_stage,
        by_tenant=[Lane(*lane, count) for lane, count in largest],
        waiting_blocks=snapshot.waiting_blocks,
        held_blocks=snapshot.held_blocks,
        unsent_rows=snapshot.unsent_rows,
        unsent_batch_rows=snapshot.unsent_batch_rows,
        oldest_wait_seconds=max(oldest.values(), default=None),
        oldest_wait_by_priority={priority: oldest.get(priority) for priority in PRIORITIES},
    )


def _outlook(
    snapshot: Snapshot, loaded: Change, problems: Sequence[Problem]
) -> tuple[float | None, str]:
    """The seconds that are left, and a sentence that says so."""
    left, rate = snapshot.now.backlog + snapshot.unsent_rows, loaded.rate("done")
    stops = [_STOPS[p.code] for p in problems if p.severity == "critical" and p.code in _STOPS]
    if not snapshot.workers:  # only a warning, while no request has reached the queue
        stops.append(_STOPS["no_worker"])
    if not (left or snapshot.batches):
        return 0.0, "Idle: no request is waiting."
    # A batch has no number of rows until a job runner has read its file.
    to_go = counted(left, "request") if left else counted(len(snapshot.batches), "batch")
    if stops:
        return None, f"{to_go} to go, and {stops[0]}."
    too_early = (
        loaded.counters["done"] < min(_ENOUGH_RESULTS, left) and loaded.seconds < _ENOUGH_SECONDS
    )
    if too_early or not (left and rate):
        return None, f"{to_go} to go; the time left is not known yet."
    return left / rate, f"{to_go} to go, done in about {duration(max(left / rate, 1))}."


def _latency(window: Change, prefix: str = "") -> Latency:
    return {
        timing: {
            f"p{n}": _rounded(window.percentile(prefix + timing, n / 100)) for n in (50, 95, 99)
        }
        for timing in TIMINGS
    }


def _worth_showing(ended: Sequence[Batch]) -> list[Batch]:
    """A batch that has failed is not pushed out by newer ones that went well."""
    return sorted(ended, key=lambda batch: batch.status != "failed")[:_SHOWN_ENDED]


def _share(window: Change, ever: Change, part: str, whole: str) -> float | None:
    # A large job is sealed in its first seconds, so the window may hold no block at all.
    return _rounded((window if window.counters[whole] else ever).share(part, whole))


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 3)
