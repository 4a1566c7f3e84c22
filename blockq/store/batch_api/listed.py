"""A batch as the list of jobs shows it."""

from blockq.store.batch_api.record import Batch
from blockq.store.jobs.record import Heading, Outcome, Progress, clipped
from blockq.store.jobs.records import Jobs
from blockq.store.link import Link


def enlist(link: Link, batch: Batch) -> None:
    """Put it into the list, and tell the list of a cancel or of its end. It is safe to repeat."""
    jobs, heading = Jobs(link), heading_of(batch)
    jobs.add(heading, progress_of(batch), batch.provenance)
    if batch.ended:
        jobs.report(heading, progress_of(batch), batch.provenance, _outcome(batch))
    elif batch.status == "cancelling":
        jobs.cancel(batch.id)


def heading_of(batch: Batch) -> Heading:
    priority = batch.defaults.get("priority", "bulk")
    return Heading(id=batch.id, kind="batch", tenant=batch.tenant, name=batch.id, priority=priority)


def progress_of(batch: Batch) -> Progress:
    return Progress(
        rows=batch.total,
        done=batch.completed,
        failed=batch.failed - batch.cancelled,
        failures=batch.failures,
        prompt_tokens=batch.prompt_tokens,
        completion_tokens=batch.completion_tokens,
        note=clipped(_note(batch)),
    )


def _outcome(batch: Batch) -> Outcome:
    if batch.status == "completed":
        return progress_of(batch).outcome
    return "cancelled" if batch.status == "cancelled" else "failed"


def _note(batch: Batch) -> str:
    if batch.errors:
        first, *others = batch.errors
        line = f"line {first['line']}: " if first.get("line") else ""
        more = f" (and {len(others)} more)" if others else ""
        return f"{line}{first['message']}{more}"
    notes = {"validating": "validating its input", "expired": "its completion window has ended"}
    return notes.get(batch.status, "")
