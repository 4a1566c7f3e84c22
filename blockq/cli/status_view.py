"""A status as text for a terminal: the verdict first, and then the figures."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from blockq.cli.job_view import jobs_view
from blockq.cli.logs import escaped
from blockq.cli.views import table
from blockq.monitor.status import STATUSES, Status
from blockq.monitor.words import counted, duration, figure, loading_words, percent

_COLOURS = {"ok": "green", "warning": "yellow", "critical": "red"}
_TIMINGS = {"queue_ms": "in queue", "first_token_ms": "first token", "total_ms": "total"}
_SHOWN_TENANTS = 4  # of each priority


def status_view(status: Status) -> RenderableType:
    verdict = Text(status.health.upper(), f"bold {_COLOURS[status.health]}")
    parts: list[RenderableType] = [Text.assemble(verdict, f"  {status.queue}: {status.summary}")]
    if status.problems:
        problems = Table.grid(padding=(0, 1))
        for problem in status.problems:
            mark = Text("  !", f"bold {_COLOURS[problem.severity]}")
            problems.add_row(mark, Text(escaped(problem.message)))
        parts.append(problems)
    for each in _tables(status):
        parts += "", each
    return Group(*parts)


def _tables(status: Status) -> Iterator[RenderableType]:
    yield table(("<", "<"), _overview(status))
    yield table(("<priority", ">backlog", ">oldest wait", "<tenants"), _priorities(status))
    if status.models[1:]:
        columns = "<model", "<can", ">workers", ">backlog", ">not yet sent"
        figures = ">requests/s", ">done", ">time to drain"
        yield table((*columns, *figures), _models(status))
    if status.workers:
        yield table(
            ("<worker", "<model", "<device", ">batch", ">waiting", ">preparing", ">KV use"),
            (
                (
                    f"{worker.host}:{worker.pid}",
                    worker.model,
                    f"{worker.device}, {worker.dtype}, {worker.batching}",
                    *(str(worker.running), str(worker.waiting), str(worker.preparing)),
                    percent(worker.kv_used),
                )
                for worker in status.workers
            ),
        )
    if latencies := list(_latencies(status)):
        yield table(("<priority", "<latency", ">p50", ">p95", ">p99"), latencies)
    unfinished = [job for job in status.jobs if not job.ended_at]
    troubled = [
        job for job in status.jobs if job.ended_at and (job.failed or job.state == "failed")
    ]
    if unfinished or troubled:
        yield jobs_view([*unfinished, *troubled])
    if unlisted := status.unfinished_jobs - len(unfinished):
        yield f"and {counted(unlisted, 'more unfinished job')}: see `blockq job list`"


def _models(status: Status) -> Iterator[tuple[str, ...]]:
    for each in status.models:
        yield (
            each.model,
            ", ".join(each.kinds) or "(not loaded yet)",
            *(str(each.workers), f"{each.backlog:,}", f"{each.unsent_rows:,}"),
            figure(each.requests_per_second),
            *(f"{each.totals['done']:,}", duration(each.drain_seconds or None)),
        )


def _latencies(status: Status) -> Iterator[tuple[str, ...]]:
    for priority, latency in status.latency_by_priority.items():
        for timing, name in _TIMINGS.items():
            if latency[timing]["p50"] is not None:
                yield (
                    priority,
                    name,
                    *(duration(ms and ms / 1000) for ms in latency[timing].values()),
                )


def _overview(status: Status) -> Iterator[tuple[str, str]]:
    backlog, stages = status.backlog, status.backlog.by_stage
    places = f"{stages['inbox']:,} in the inbox, {stages['blocks']:,} in blocks, "
    places += f"{stages['workers']:,} with workers"
    if backlog.unsent_rows:
        places += f"; {counted(backlog.unsent_rows, 'row')} not yet sent"
    yield "backlog", f"{backlog.total:,}: {places}"
    yield "time to drain", duration(status.drain_seconds or None)
    rates = f"{figure(status.requests_per_second)} requests/s, "
    rates += f"{figure(status.tokens_per_second)} output tokens/s, "
    yield "throughput", f"{rates}{figure(status.prompt_tokens_per_second)} prompt tokens/s"
    yield "block fill", percent(status.block_fill)
    yield "prefix hit rate", percent(status.prefix_hit_rate)
    yield "results", ", ".join(f"{status.totals[name]:,} {name}" for name in STATUSES)
    yield "dead letters", f"{status.dead_letters:,}"
    roles = {
        "worker": len(status.workers),
        "aggregator": len(status.aggregators),
        "job runner": len(status.job_runners),
    }
    yield "running", ", ".join(counted(live, role) for role, live in roles.items())
    if status.loading_workers:
        yield "starting", loading_words(status.loading_workers)
    for work in status.gateway_work:
        calls = f"{work.running:,} being worked on, {work.waiting:,} waiting"
        yield "gateway", f"large calls of {work.tenant}: {calls}"
    if used := status.redis_memory_bytes:
        limit = status.redis_memory_limit_bytes
        of_limit = f" of {figure(limit / 2**20)}" if limit else ""
        yield "Redis memory", f"{figure(used / 2**20)}{of_limit} MiB"


def _priorities(status: Status) -> Iterator[tuple[str, ...]]:
    backlog, waits = status.backlog, status.backlog.oldest_wait_by_priority
    for priority, count in backlog.by_priority.items():
        lanes = [lane for lane in backlog.by_tenant if lane.priority == priority][:_SHOWN_TENANTS]
        tenants = [f"{lane.tenant} {lane.requests:,}" for lane in lanes]
        if lanes and (rest := count - sum(lane.requests for lane in lanes)):
            tenants.append(f"and {rest:,} more")
        yield priority, f"{count:,}", duration(waits.get(priority)), ", ".join(tenants)
