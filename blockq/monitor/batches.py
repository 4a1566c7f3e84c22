"""The batches of the Batch API, as a status shows them."""

from collections.abc import Iterable

import msgspec

from blockq.monitor.words import counted
from blockq.store.batch_api.batches import Batches
from blockq.store.batch_api.record import Batch
from blockq.store.jobs.record import JobRecord
from blockq.store.jobs.records import Jobs
from blockq.store.link import Link

_MOST = 20


class BatchProgress(msgspec.Struct, frozen=True):
    id: str
    tenant: str
    status: str
    total: int
    completed: int
    failed: int
    reason: str | None  # why it has failed, or else why its first failed row has

    @classmethod
    def of(cls, batch: Batch) -> "BatchProgress":
        counts = batch.total, batch.completed, batch.failed
        return cls(batch.id, batch.tenant, batch.status, *counts, _reason(batch))


def latest_batches(link: Link, unfinished: Iterable[JobRecord], tenant: str | None) -> list[Batch]:
    """The first few of these jobs that are batches, and the batches that ended last."""
    ids = [job.id for job in unfinished if job.heading.kind == "batch"][:_MOST]
    ids += [job.id for job in Jobs(link).newest(tenant, _MOST, ["batch"]) if job.ended]
    return Batches(link).load(ids) if ids else []


def _reason(batch: Batch) -> str | None:
    if not batch.errors:
        return next((f"{each.row}: {each.error}" for each in batch.failures), None)
    first, *others = batch.errors
    line = f"line {first['line']}: " if first.get("line") else ""
    more = f" (and {counted(len(others), 'more error')})" if others else ""
    return f"{line}{first['message']}{more}"
