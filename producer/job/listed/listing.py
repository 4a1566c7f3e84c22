"""A job's place in the queue's list: it reports the progress, and has the job obey its controls."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from blockq.producer.job.flight import Steering
from blockq.producer.job.job import Job
from blockq.producer.job.listed.precedence import Precedence
from blockq.producer.job.listed.rate import RowRate
from blockq.protocol.errors import BlockqError
from blockq.store.jobs import controls, urgency
from blockq.store.jobs.record import (
    Controls,
    Heading,
    JobRecord,
    Outcome,
    Progress,
    clipped,
)
from blockq.store.jobs.records import Fence, Jobs
from blockq.store.link import Link
from blockq.store.queue import roster

_REPORT_SECONDS = 0.25

AnyJob = Job[Any, Any]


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
            self._put_off_report()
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

    def _put_off_report(self) -> None:
        self._report_at = time.monotonic() + _REPORT_SECONDS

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


def _planning(job: AnyJob | None) -> str:
    is_open = job and job.schedule.waiting.is_open
    return f"it makes its plan, and has read {job.schedule.rows:,} rows" if job and is_open else ""
