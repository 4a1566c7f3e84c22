"""What people ask of a job, from a shell, a program or the dashboard, and when that is refused."""

import time
from collections.abc import Callable

from blockq.protocol.errors import SetupError, shown
from blockq.protocol.fields import PRIORITIES, Priority
from blockq.store.jobs.record import JobRecord
from blockq.store.jobs.records import Jobs
from blockq.store.link import Link
from blockq.store.queue import results

_RECALLED = 1024  # requests in one call
_UNDRIVEN_SECONDS = 1.0  # of silence, where a driver reports several times a second


class JobHasEnded(SetupError):
    """It takes no controls."""


def pause(link: Link, job: JobRecord) -> None:
    _ask(link, job, "be paused", lambda jobs: job.controls.paused or jobs.pause(job.id))
    if _goes_unheard(link, job):
        recall(link, job.id)


def resume(link: Link, job: JobRecord) -> None:
    _ask(link, job, "be resumed", lambda jobs: jobs.resume(job.id))


def cancel(link: Link, job: JobRecord) -> None:
    """An orphan takes it too: its process may be asleep, and must stop when it wakes."""
    if job.state != "cancelled" and not Jobs(link).cancel(job.id):
        raise _refusal(link, job, "be cancelled")
    if _goes_unheard(link, job):
        recall(link, job.id, running_too=True)


def recall(link: Link, job_id: str, running_too: bool = False) -> None:
    """Take a job's rows out of the queue, in place of a driver that has gone."""
    ids = Jobs(link).requests(job_id)
    for start in range(0, len(ids), _RECALLED):
        results.recall(link, ids[start : start + _RECALLED], PRIORITIES, running_too)


def set_priority(link: Link, job: JobRecord, priority: Priority) -> None:
    if priority not in PRIORITIES:
        raise SetupError(
            f"the priority must be one of {', '.join(PRIORITIES)}, not {shown(priority)}"
        )
    _ask(link, job, "get a priority", lambda jobs: jobs.set_priority(job.id, priority))


def set_deadline(link: Link, job: JobRecord, deadline: float | None) -> None:
    _ask(link, job, "get a deadline", lambda jobs: jobs.set_deadline(job.id, deadline))


def unlist(link: Link, job: JobRecord) -> None:
    """Of a job that is not kept, the list has nothing but the record."""
    if not job.ended:
        raise SetupError(f"job {shown(job.heading.name)} has not ended: cancel it first")
    Jobs(link).remove(job.id)


def _goes_unheard(link: Link, job: JobRecord) -> bool:
    """Whether it has rows in the queue, and no driver, whose next report would read the control."""
    jobs = Jobs(link)
    asked = now = jobs.get(job.id) if jobs.requests(job.id) else None
    while asked and now and now.seen_at == asked.seen_at:
        if now.read_at - now.seen_at > _UNDRIVEN_SECONDS:
            return True
        time.sleep(0.05)
        now = jobs.get(job.id)
    return False


def _ask(link: Link, job: JobRecord, wish: str, write: Callable[[Jobs], bool]) -> None:
    if job.state not in ("running", "paused") or not write(Jobs(link)):
        raise _refusal(link, job, wish)


def _refusal(link: Link, job: JobRecord, wish: str) -> JobHasEnded:
    now = Jobs(link).get(job.id)
    state = (
        "has failed" if now and now.state == "failed" else f"is {now.state if now else 'removed'}"
    )
    return JobHasEnded(f"job {shown(job.heading.name)} {state}, and cannot {wish}")
