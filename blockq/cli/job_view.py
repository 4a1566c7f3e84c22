"""Jobs as text for a terminal: a table of many, and a page for one."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from blockq.cli.logs import escaped
from blockq.cli.views import table
from blockq.monitor.jobs import JobStatus
from blockq.monitor.words import duration, figure, moment

_COLUMNS = ("<job", "<kind", "<tenant", "<state", "<priority")
_FIGURES = (">done", ">failed", ">rows", ">time left", "<deadline")
_TOKENS = ("prompt_tokens", "cached_tokens", "completion_tokens")


def jobs_view(jobs: Sequence[JobStatus]) -> RenderableType:
    rows = [
        (
            *(job.name, job.kind, job.tenant, job.state, job.priority),
            *(f"{job.done:,}", f"{job.failed:,}", f"{job.rows:,}" if job.rows else "-"),
            *(duration(job.seconds_left or None), _deadline(job)),
        )
        for job in jobs
    ]
    width = None if any(job.deadline for job in jobs) else -1
    notes = [f"{job.name}: {note}" for job in jobs if (note := _note(job))]
    shown = table((*_COLUMNS, *_FIGURES)[:width], (row[:width] for row in rows))
    return Group(shown, *(Text(escaped(note)) for note in notes))


def job_view(job: JobStatus) -> RenderableType:
    parts: list[RenderableType] = [table(("<", "<"), _facts(job))]
    if job.steps[1:]:
        counts = ((s.column, f"{s.done:,}", f"{s.failed:,}", f"{s.skipped:,}") for s in job.steps)
        parts += "", table(("<step", ">done", ">failed", ">skipped"), counts)
    if answers := list(answer_lines(job)):
        parts += "", *(Text(escaped(line)) for line in answers)
    if job.failures:
        failures = ((each.row, each.error_code, each.error) for each in job.failures)
        parts += "", table(("<first failures", "<code", "<error"), failures)
    if job.provenance:
        facts = _flattened("", job.provenance)
        # Until its end, the record's tokens lag behind those above.
        settled = (fact for fact in facts if job.ended_at or fact[0] not in _TOKENS)
        parts += "", table(("<what was run", "<"), settled)
    return Group(*parts)


def answer_lines(job: JobStatus) -> Iterator[str]:
    """What the summary of `run` says of the answers."""
    for step in job.steps:
        if step.answers:
            from blockq.producer.job.table.answers import describe

            of_step = f"{step.column}: " if job.steps[1:] else ""
            yield from (of_step + line for line in describe(step.answers))


def _facts(job: JobStatus) -> Iterator[tuple[str, str]]:
    yield "name", job.name
    yield "state", f"{job.state}: {job.why}" if job.why else job.state
    yield "rows", f"{job.done:,} done and {job.failed:,} failed of {job.rows:,}"
    if job.state == "running":
        rate = f", at {figure(job.rows_per_second)} rows/s" if job.rows_per_second else ""
        known = job.seconds_left is not None
        yield "time left", f"about {duration(job.seconds_left)}{rate}" if known else "not known"
    if job.deadline:
        yield "deadline", _deadline(job)
    yield "priority", job.priority
    yield "tenant", job.tenant
    yield "kind", f"{job.kind}, in {job.process}" if job.process else job.kind
    yield "tokens", f"{job.prompt_tokens:,} read, {job.completion_tokens:,} made"
    yield "started", moment(job.created_at)
    if job.ended_at:
        yield "ended", f"{moment(job.ended_at)}, after {duration(job.ended_at - job.created_at)}"


def _deadline(job: JobStatus) -> str:
    if job.deadline is None:
        return ""
    if job.state in ("running", "paused"):
        outlook = {True: "will be met", False: "will be missed", None: "no estimate"}
        return f"{moment(job.deadline)}, {outlook[job.meets_deadline]}"
    return f"{moment(job.deadline)}, {'met' if job.meets_deadline else 'missed'}"


def _note(job: JobStatus) -> str:
    first = [f"{each.row}: {each.error}" for each in job.failures[:1]]
    return "; ".join(filter(None, [job.why, *first]))


def _flattened(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """A line for each fact. A step's own values, such as a schema, stay whole."""
    if isinstance(value, Mapping) and "." not in name:
        for key, inner in value.items():
            if name or key != "format":
                yield from _flattened(f"{name}.{key}" if name else key, inner)
    elif isinstance(value, list) and "." not in name:
        for number, inner in enumerate(value, 1):
            yield from _flattened(f"{name}[{number}]" if value[1:] else name, inner)
    elif value != "":
        yield name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
