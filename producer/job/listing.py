"""A job's place in the queue's list: it reports the progress, and has the job obey its controls."""

import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from blockq.producer.job.flight import Steering
from blockq.producer.job.job import Job
from blockq.producer.job.precedence import Precedence
from blockq.producer.job.rate import RowRate
from blockq.protocol.errors import BlockqError, InvalidRequest, SetupError, shown
from blockq.protocol.fields import Priority
from blockq.protocol.request import Request, check_name, parse_request
from blockq.store.jobs import controls, urgency
from blockq.store.jobs.record import (
    SILENT_SECONDS,
    Controls,
    Heading,
    JobRecord,
    Kind,
    Outcome,
    Progress,
    clipped,
)
from blockq.store.jobs.records import Fence, Jobs, new_id
from blockq.store.link import Link
from blockq.store.queue import roster

log = logging.getLogger(__name__)

_REPORT_SECONDS = 0.25

AnyJob = Job[Any, Any]


class JobCancelled(BlockqError):
    """Somebody has cancelled an attached job."""


class Listing:
    """Call `turn` before each `advance` of the job, and `end` at its end.

    `progress` gives the job's counts, and `provenance` says what was run. They are asked only
    when a report is due, which is a few times a second.
    """

    def __init__(
        self,
        link: Link,
        heading: Heading,
        progress: Callable[[], Progress],
        provenance: Callable[[], Mapping[str, Any]] = dict,
        fence: Fence | None = None,
    ) -> None:
        self.heading, self.controls = heading, Controls()
        self.lost = False  # whether the job has been removed or ended, or has another runner
        self._link, self._jobs, self._fence = link, Jobs(link), fence
        self._progress, self._provenance = progress, provenance
        self._told: Mapping[str, Any] = {}
        self._earlier = Progress()  # what the last driver had reported
        self._rate, self._precedence = RowRate(), Precedence(link, heading)
        self._report_at = 0.0
        self._noted: list[str] | None = None  # its requests, as the record has them
        self._has_recalled = False  # those of an earlier driver

    @classmethod
    def of(
        cls,
        link: Link,
        record: JobRecord,
        progress: Callable[[], Progress],
        provenance: Callable[[], Mapping[str, Any]] = dict,
        fence: Fence | None = None,
    ) -> "Listing":
        """For a runner that takes up a job. Its counts do not fall while it finds what is done."""
        listing = cls(link, record.heading, progress, provenance, fence)
        listing.controls, listing._earlier = record.controls, record.progress
        return listing

    def turn(self, job: AnyJob | None = None, waits_for: str = "") -> bool:
        """Returns True once the job is cancelled, and none of its rows is left in the queue.

        While it `waits_for` something, it is held as if it were paused. A job that is `lost` is
        left as it is, since its rows may be another runner's.
        """
        was_stopped = job is None or job.steering.stopped
        if time.monotonic() >= self._report_at:
            self._report_at = time.monotonic() + _REPORT_SECONDS
            with suppress(BlockqError):  # the job's own calls meet it too, and decide
                self._report(job, waits_for)
        asked = self.controls
        if job:
            held = asked.paused or bool(waits_for or self._precedence.waits_for)
            job.steering = Steering(held, asked.cancelled, asked.priority)
        return asked.cancelled and was_stopped and not (job and job.any_in_queue)

    def end(self, outcome: Outcome | None = None, why: str = "") -> None:
        """With no `outcome`, the counts decide. After an error of Redis, it can be called again."""
        progress = self._counts()
        progress = replace(progress, note=clipped(why), stuck=False)
        self._write(progress, outcome or progress.outcome)
        self._precedence.leave()

    def _report(self, job: AnyJob | None, waits_for: str) -> None:
        progress = self._counts()
        if self.controls.paused or waits_for or self._precedence.waits_for or self._is_early(job):
            self._rate.restart()
        self._rate.add(time.monotonic(), progress.done + progress.failed - progress.resumed)
        rate, ahead = (
            self._earlier_jobs() if self._precedence.waits_for else (self._rate.per_second, 0)
        )
        unsent = job.unsent() if job else None
        note = clipped(progress.note or waits_for or self._precedence.waits_for or _planning(job))
        self._write(replace(progress, note=note, unsent=unsent, rate=rate, rows_ahead=ahead))
        if job and not waits_for:
            self._precedence.look(self.controls, unsent or {}, job.schedule.waiting.is_open)
        if not self.lost:
            self._keep_requests(job)

    def _keep_requests(self, job: AnyJob | None) -> None:
        """Until it has its plan, those in the record are an earlier driver's."""
        if job and not job.schedule.waiting.is_open:
            ids = [each.outgoing.id for each in job.schedule.in_flight.values()]
            if ids != self._noted:
                self._jobs.note_requests(self.heading.id, ids)
                self._noted = ids
        elif self.controls.paused and not self._has_recalled:
            controls.recall(self._link, self.heading.id)
            self._has_recalled = True

    def _is_early(self, job: AnyJob | None) -> bool:
        """Whether the work has yet to begin. That time says nothing about the rate."""
        if job is None or job.schedule.waiting.is_open:  # only a few rows run before the plan
            return True
        return not self._rate.per_second and not (
            job.any_in_queue and roster.live_workers(self._link)
        )

    def _earlier_jobs(self) -> tuple[float, int]:
        """The rate of the tenant's jobs that go first, and the rows that they have left."""
        own, others = self.controls.deadline, urgency.declared(self._link, self.heading.tenant)
        earlier = self._jobs.load([job.id for job in others if own is None or job.deadline < own])
        rate = sum(job.progress.rate for job in earlier if not job.progress.rows_ahead)
        return rate, sum(job.progress.rows_left for job in earlier)

    def _counts(self) -> Progress:
        now, earlier = self._progress(), self._earlier
        finished = earlier.done + earlier.failed
        if now.done + now.failed >= finished:
            return now
        return replace(earlier, resumed=finished, note=now.note, stuck=now.stuck)

    def _write(self, progress: Progress, outcome: Outcome | None = None) -> None:
        provenance = self._provenance()
        news = provenance if outcome or provenance != self._told else None
        asked = self._jobs.report(self.heading, progress, news, outcome, self._fence)
        self._told, self.lost = provenance, asked is None
        self.controls = asked or self.controls


class AttachedListing(Listing):
    """Of a job that its caller drives. One that is over within a moment is written only once."""

    def __init__(
        self,
        link: Link,
        heading: Heading,
        progress: Callable[[], Progress],
        provenance: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        super().__init__(link, heading, progress, provenance)
        self._report_at = time.monotonic() + _REPORT_SECONDS
        self._is_listed, self._over = False, threading.Event()

    def claim_name(self, deadline: float | None) -> None:
        """List the job at once, in place of any earlier run of that name."""
        check_name("name", self.heading.name)
        add = partial(self._jobs.add, self.heading, self._progress(), self._provenance())
        if self._link.retry(add) != self.heading.id:
            raise SetupError(
                f"a kept job is named {shown(self.heading.name)}: choose another name, or remove "
                "it with `blockq job rm`"
            )
        if deadline is not None:
            self._link.retry(lambda: self._jobs.set_deadline(self.heading.id, deadline))
        self._stay_alive()

    def obey(self, job: AnyJob | None) -> None:
        """A `turn` that logs what it is asked to do, and raises JobCancelled."""
        if self._over.is_set():
            return
        before, name, waited = self.controls, self.heading.name, self._precedence.waits_for
        if self.turn(job):
            progress = self._progress()
            finished = f"{progress.done + progress.failed:,} of {progress.rows:,} rows"
            raise JobCancelled(f"job {shown(name)} was cancelled at {finished}")
        if self.controls.paused and not before.paused:
            log.warning("job %s is paused; `blockq job resume` lets it go on", shown(name))
        elif before.paused and not self.controls.paused:
            log.warning("job %s goes on", shown(name))
        if self._precedence.waits_for and not waited:
            log.warning("%s; a higher priority passes it", self._precedence.waits_for)
        if self.controls.priority != before.priority:
            log.info("job %s has the priority %s", shown(name), self.controls.priority)

    @contextmanager
    def lasting(self) -> Iterator[None]:
        """The job ends as the block does."""
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise
        self.close()

    def close(self, cause: BaseException | None = None) -> None:
        """An `end` that never fails. A `map` that was never listed leaves no record."""
        if self._over.is_set():
            return
        self._over.set()
        ending: tuple[Outcome | None, str] = None, ""
        if isinstance(cause, JobCancelled):
            ending = "cancelled", ""
        elif isinstance(cause, Exception) and not isinstance(cause, BrokenPipeError):
            ending = "failed", str(cause) or type(cause).__name__
        elif cause:
            ending = "cancelled", "its caller stopped it"
        if self._is_listed or self.heading.kind != "map":
            with suppress(BlockqError):
                self.end(*ending)

    def _report(self, job: AnyJob | None, waits_for: str) -> None:
        super()._report(job, waits_for)
        self._stay_alive()

    def _stay_alive(self) -> None:
        """A turn may last long, as when a plan is sorted, or the caller is busy with a result."""

        def give_signs_of_life() -> None:
            while not self._over.wait(SILENT_SECONDS / 5):
                with suppress(BlockqError):
                    self._jobs.report(self.heading)

        if not self._is_listed:
            self._is_listed = True
            threading.Thread(target=give_signs_of_life, daemon=True).start()


def _planning(job: AnyJob | None) -> str:
    is_open = job and job.schedule.waiting.is_open
    return f"it makes its plan, and has read {job.schedule.rows:,} rows" if job and is_open else ""


def attached_heading(
    kind: Kind, name: str | None, fields: Mapping[str, Any], priority: Priority = "bulk"
) -> Heading:
    """`fields` are those that all rows have. With no `name`, it is the kind and a few digits."""
    job_id, given = (
        new_id(),
        {key: fields[key] for key in ("tenant", "priority") if fields.get(key)},
    )
    try:
        request = parse_request({"prompt": "-", "priority": priority, **given})
    except InvalidRequest:  # which each row then fails with
        request = Request(priority=priority)
    return Heading(
        id=job_id,
        kind=kind,
        tenant=request.tenant,
        name=name or f"{kind}-{job_id[-8:]}",
        priority=request.priority,
        process=f"{socket.gethostname()}:{os.getpid()}",
    )


def name_after(source: str, suffix: str) -> str:
    """A job's name that tells of its file, and needs no quotes in a shell."""
    stem = re.sub(r"\W+", "-", os.path.basename(source.rstrip("/")).partition(".")[0], flags=re.A)
    return f"{stem[:40].strip('-') or 'run'}-{suffix}"
