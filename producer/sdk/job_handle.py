"""A handle on one job of the queue's list, for the SDK and for `blockq job`."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from blockq.monitor.jobs import JobStatus, NoSuchJob, find_job, job_store, show_job, sorted_jobs
from blockq.protocol.errors import BlockqError, SetupError, Unavailable, shown
from blockq.protocol.fields import Priority
from blockq.protocol.request import check_name
from blockq.settings.deadlines import Deadline, parse_deadline
from blockq.store.jobs import controls
from blockq.store.jobs.record import SILENT_SECONDS, JobRecord
from blockq.store.jobs.records import Jobs
from blockq.store.link import Link

log = logging.getLogger(__name__)

T = TypeVar("T")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_WIND_UP_SECONDS = 3  # a driver that is silent for longer is not about to end its cancelled job


class JobHandle:
    """One job. `Client.job(name)` gives it again, in any process.

    A control returns False if the job has ended.
    """

    def __init__(self, link: Link, record: JobRecord) -> None:
        self._link, self._heading = link, record.heading

    def __repr__(self) -> str:
        return f"JobHandle({self.name!r})"

    @property
    def name(self) -> str:
        return self._heading.name

    def status(self) -> JobStatus:
        return self._with_record(show_job)

    def pause(self) -> bool:
        """Rows that are running finish, and all others wait."""
        return self._control(controls.pause)

    def resume(self) -> bool:
        return self._control(controls.resume)

    def cancel(self) -> bool:
        """The rows that have finished stay."""
        return self._control(controls.cancel)

    def set(self, *, priority: Priority | None = None, deadline: Deadline | None = None) -> bool:
        """The deadline "none" takes a deadline away."""
        if priority is None and deadline is None:
            raise SetupError("give a priority, or a deadline")
        moment = None if deadline in (None, "none") else parse_deadline(deadline)
        if priority is not None and not self._control(controls.set_priority, priority):
            return False
        return deadline is None or self._control(controls.set_deadline, moment)

    def retry(self) -> None:
        """Run a kept job's failed rows again."""
        from blockq.producer.kept.upkeep import retry

        self._with_record(retry)

    def remove(self) -> None:
        """With its rows and results, if it is kept. Any other job must have ended."""
        if self._heading.kind == "kept":
            from blockq.producer.kept.upkeep import remove

            self._with_record(remove)
        else:
            self._with_record(controls.unlist)

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Until it has ended, or has paused itself. TimeoutError leaves it running."""
        waiting = _JobWait(self, timeout)
        while not (status := waiting.look()):
            time.sleep(waiting.pause())
        return status

    def table(self, partial: bool = False, timeout: float | None = None) -> Any:
        """What `Client.table` would give for a kept job. It waits, unless it may be `partial`."""
        self._check_is_kept()
        return self._table(None if partial else self.wait(timeout))

    def _check_is_kept(self) -> None:
        if self._heading.kind != "kept":
            raise SetupError(f"job {shown(self.name)} is not kept: only its caller has its results")

    def _table(self, awaited: JobStatus | None) -> Any:
        from blockq.producer.kept.results import job_table

        if awaited and awaited.state == "paused":
            raise BlockqError(f"job {shown(self.name)} has paused itself: {awaited.why}")
        return job_table(self._link, self._link.retry(self._record), awaited is None)

    def _record(self) -> JobRecord:
        if record := Jobs(self._link).get(self._heading.id):
            return record
        raise NoSuchJob(f"job {shown(self.name)} has been removed")

    def _control(self, action: Callable[..., None], *more: Any) -> bool:
        try:
            self._with_record(action, *more)
        except controls.JobHasEnded:
            return False
        return True

    def _with_record(self, action: Callable[..., T], *more: Any) -> T:
        record = self._link.retry(self._record)
        return self._link.retry(lambda: action(self._link, record, *more))


class AsyncJobHandle:
    """Like JobHandle."""

    def __init__(self, handle: JobHandle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"AsyncJobHandle({self.name!r})"

    @property
    def name(self) -> str:
        return self._handle.name

    async def status(self) -> JobStatus:
        return await asyncio.to_thread(self._handle.status)

    async def pause(self) -> bool:
        return await asyncio.to_thread(self._handle.pause)

    async def resume(self) -> bool:
        return await asyncio.to_thread(self._handle.resume)

    async def cancel(self) -> bool:
        return await asyncio.to_thread(self._handle.cancel)

    async def set(
        self, *, priority: Priority | None = None, deadline: Deadline | None = None
    ) -> bool:
        return await asyncio.to_thread(self._handle.set, priority=priority, deadline=deadline)

    async def retry(self) -> None:
        await asyncio.to_thread(self._handle.retry)

    async def remove(self) -> None:
        await asyncio.to_thread(self._handle.remove)

    async def wait(self, timeout: float | None = None) -> JobStatus:
        waiting = _JobWait(self._handle, timeout)
        while not (status := await asyncio.to_thread(waiting.look)):
            await asyncio.sleep(waiting.pause())
        return status

    async def table(self, partial: bool = False, timeout: float | None = None) -> Any:
        self._handle._check_is_kept()
        awaited = None if partial else await self.wait(timeout)
        return await asyncio.to_thread(self._handle._table, awaited)


class _JobWait:
    """A wait for a job's end, which outlasts any outage. It logs what holds the job up."""

    def __init__(self, handle: JobHandle, timeout: float | None) -> None:
        self._handle, self._timeout = handle, math.inf if timeout is None else timeout
        self._began = time.monotonic()
        self._trusts_silence_at = 0.0
        self._said = ""

    def look(self) -> JobStatus | None:
        """The status, once the wait is over."""
        handle = self._handle
        try:
            record = handle._record()
            status = show_job(handle._link, record)
        except Unavailable as error:
            self._trusts_silence_at = time.monotonic() + SILENT_SECONDS  # it could not report
            obstacle = str(error)
        else:
            if self._is_over(record):
                return status
            obstacle = "it is paused" if record.state == "paused" else status.why or ""
        if time.monotonic() - self._began >= self._timeout:
            late = f"job {shown(handle.name)} has not ended within {self._timeout:g} s"
            raise TimeoutError(f"{late}: {obstacle}" if obstacle else late)
        news = re.sub(r"[\d,]+", "", obstacle)  # a count that moves is none
        if news not in ("", self._said) and time.monotonic() - self._began > 1:
            log.warning("still waiting for job %s: %s", shown(handle.name), obstacle)
            self._said = news
        return None

    def pause(self) -> float:
        waited = time.monotonic() - self._began
        return min(max(waited / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _is_over(self, record: JobRecord) -> bool:
        if record.state == "cancelled":
            return record.ended or record.read_at - record.seen_at > _WIND_UP_SECONDS
        if record.is_orphaned:
            return time.monotonic() >= self._trusts_silence_at
        return record.ended or bool(record.controls.why_paused)


def job_handle(link: Link, name: str, tenant: str | None) -> JobHandle:
    if not isinstance(name, str):
        raise SetupError(f"a job's name must be text, not {shown(name)}")
    _check_tenant(tenant)
    return JobHandle(link, link.retry(lambda: find_job(link, name, tenant)))


def job_handles(link: Link, tenant: str | None) -> list[JobHandle]:
    _check_tenant(tenant)
    records = link.retry(lambda: job_store(link).newest(tenant))
    return [JobHandle(link, record) for record in sorted_jobs(records)]


def _check_tenant(tenant: str | None) -> None:
    if tenant is not None:
        check_name("tenant", tenant)
