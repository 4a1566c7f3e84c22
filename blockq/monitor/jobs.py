"""The list of jobs that `blockq job`, the SDK, a status and the dashboard all show."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from blockq.monitor.words import loading_words
from blockq.protocol.errors import BlockqError, SetupError, listed, shown
from blockq.protocol.fields import Priority
from blockq.protocol.values import mended
from blockq.store.batch_api.adoption import adopt_batches
from blockq.store.jobs.record import (
    DEFAULT_TENANT,
    SILENT_SECONDS,
    JobRecord,
    Kind,
    RowFailure,
    State,
    StepCount,
)
from blockq.store.jobs.records import Jobs
from blockq.store.link import Link
from blockq.store.queue import roster

_SEARCHED, _LATELY_ENDED = 50, 4  # of each kind; for each reason to show one


class NoSuchJob(SetupError, LookupError):
    """No job has that name, or only another tenant's does."""


class JobStatus(msgspec.Struct, frozen=True, kw_only=True):
    """docs/monitoring.md lists the fields. Times are in seconds since 1970."""

    name: str
    id: str
    kind: Kind
    tenant: str
    state: State
    why: str | None
    priority: Priority
    rows: int
    done: int
    failed: int
    rows_per_second: float
    seconds_left: float | None
    deadline: float | None
    meets_deadline: bool | None
    created_at: float
    ended_at: float | None
    prompt_tokens: int
    completion_tokens: int
    steps: list[StepCount]
    failures: list[RowFailure]
    process: str | None
    provenance: dict[str, Any] | None = None  # only where one job is asked for

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))


class Staff(msgspec.Struct, frozen=True, kw_only=True):
    """Which of the roles that a job needs are running."""

    runner: bool
    aggregator: bool
    worker: bool
    loading: Sequence[roster.LoadingWorker] = ()

    @classmethod
    def read(cls, link: Link) -> "Staff":
        return cls(
            runner=bool(roster.live_runners(link)),
            aggregator=bool(roster.live_aggregators(link)),
            worker=bool(roster.live_workers(link)),
            loading=roster.loading_workers(link),
        )

    def lack(self, record: JobRecord) -> str:
        """Why a job cannot go on, or else nothing."""
        if not (self.runner or record.is_attached):
            return "no job runner is running: start `blockq jobs`"
        if self.loading and not self.worker:
            return loading_words(self.loading)
        if not self.worker:
            return "no worker is running: start `blockq worker`"
        return "" if self.aggregator else "no aggregator is running: start `blockq aggregator`"


def job_store(link: Link) -> Jobs:
    """With the batches that were stored before there was a list, unless this user may only read."""
    with suppress(BlockqError):
        adopt_batches(link)
    return Jobs(link)


def list_jobs(link: Link, tenant: str | None = None) -> list[JobStatus]:
    """Of a tenant, or of all."""
    return job_statuses(job_store(link).newest(tenant), Staff.read(link), tenant)


def lately_ended(link: Link, tenant: str | None) -> list[JobRecord]:
    """The latest few. A large job, or one with failures, is not pushed out by small good ones."""
    ended = sorted_jobs(job for job in Jobs(link).newest(tenant, _SEARCHED) if job.ended)
    troubled = [job for job in ended if job.progress.failed or job.state == "failed"]
    largest = sorted(ended, key=lambda job: -job.progress.rows)
    chosen = (job for some in (ended, troubled, largest) for job in some[:_LATELY_ENDED])
    return list({job.id: job for job in chosen}.values())


def job_statuses(records: Iterable[JobRecord], staff: Staff, tenant: str | None) -> list[JobStatus]:
    own = {each.id: each for each in records if tenant in (None, each.heading.tenant)}
    return [job_status(record, staff) for record in sorted_jobs(own.values())]


def sorted_jobs(records: Iterable[JobRecord]) -> list[JobRecord]:
    """The unfinished come first, the newest on top, and then those that ended last."""
    return sorted(records, key=lambda r: (r.ended, -(r.seen_at if r.ended else r.created_at), r.id))


def find_job(link: Link, name: str, tenant: str | None = None) -> JobRecord:
    """By its name or its id. With no `tenant`, the default one's job comes before any other's."""
    found = job_store(link).named(mended(name), tenant)
    found = [each for each in found if each.heading.tenant == DEFAULT_TENANT] or found
    if not found:
        owner = "" if tenant is None else f" of tenant {shown(tenant)}"
        raise NoSuchJob(f"queue {link.keys.queue!r} has no job {shown(name)}{owner}")
    if found[1:]:
        tenants = listed(sorted(each.heading.tenant for each in found))
        raise SetupError(f"the tenants {tenants} each have a job {shown(name)}: name the tenant")
    return found[0]


def show_job(link: Link, record: JobRecord) -> JobStatus:
    """With what was run."""
    status = job_status(record, Staff.read(link))
    return msgspec.structs.replace(status, provenance=Jobs(link).provenance(record.id))


def job_status(record: JobRecord, staff: Staff) -> JobStatus:
    heading, progress, deadline = record.heading, record.progress, record.controls.deadline
    moving = _is_moving(record, staff)
    left = None
    if record.ended or record.state == "cancelled":
        left = 0.0
    elif moving and progress.rate and progress.rows:
        left = round((progress.rows_ahead + progress.rows_left) / progress.rate, 3)
    return JobStatus(
        name=heading.name,
        id=heading.id,
        kind=heading.kind,
        tenant=heading.tenant,
        state=record.state,
        why=_why(record, staff) or None,
        priority=record.priority,
        rows=progress.rows,
        done=progress.done,
        failed=progress.failed,
        rows_per_second=round(progress.rate, 3) if moving and not progress.rows_ahead else 0.0,
        seconds_left=left,
        deadline=deadline,
        meets_deadline=None if deadline is None else _meets(record, deadline, left),
        created_at=record.created_at,
        ended_at=record.seen_at if record.ended else None,
        prompt_tokens=progress.prompt_tokens,
        completion_tokens=progress.completion_tokens,
        steps=progress.steps,
        failures=progress.failures,
        process=heading.process or None,
    )


def _is_moving(record: JobRecord, staff: Staff) -> bool:
    is_driven = record.read_at - record.seen_at <= SILENT_SECONDS and not record.progress.stuck
    return record.state == "running" and is_driven and not staff.lack(record)


def _why(record: JobRecord, staff: Staff) -> str:
    progress = record.progress
    if record.outcome:
        all_failed = record.outcome == "failed" and 0 < progress.rows == progress.failed
        return progress.note or "every row failed" * all_failed
    if record.state == "cancelled":
        return ""
    if record.is_orphaned:
        return f"its process, {record.heading.process}, has gone or is frozen"
    if record.controls.paused:
        return record.controls.why_paused
    return progress.note if progress.stuck else staff.lack(record) or progress.note


def _meets(record: JobRecord, deadline: float, seconds_left: float | None) -> bool | None:
    """None while that cannot be told."""
    if record.ended or record.state == "cancelled":
        return record.state == "done" and record.seen_at <= deadline
    if record.read_at > deadline:
        return False
    return None if seconds_left is None else record.read_at + seconds_left <= deadline
