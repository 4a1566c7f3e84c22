"""The listing of a job that its caller drives: `run --redis`, `table` or `map`."""

import logging
import os
import re
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from blockq.producer.job.listed.listing import AnyJob, Listing
from blockq.protocol.errors import BlockqError, InvalidRequest, SetupError, shown
from blockq.protocol.fields import Priority
from blockq.protocol.request import Request, check_name, parse_request
from blockq.store.jobs.record import (
    SILENT_SECONDS,
    Heading,
    Kind,
    Outcome,
    Progress,
)
from blockq.store.jobs.records import new_id
from blockq.store.link import Link

log = logging.getLogger(__name__)


class JobCancelled(BlockqError):
    """Somebody has cancelled an attached job."""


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
        self._put_off_report()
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
