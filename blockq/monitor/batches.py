"""The batches of the Batch API, as a status shows them."""

from collections.abc import Iterable
from itertools import islice

import msgspec

from blockq.monitor.words import counted
from blockq.store.batch_api.batches import Batch, Batches
from blockq.store.link import Link

_NEWEST = 20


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


def longest_first(batches: Iterable[Batch]) -> list[Batch]:
    """By their size, which keeps each in its place while it runs."""
    return sorted(batches, key=lambda batch: (-batch.total, batch.id))


def ended_batches(link: Link, tenant: str | None) -> list[Batch]:
    """Those that are among the newest batches of `tenant`, or of all. The newest is first."""
    store = Batches(link)
    newest = store.recent(_NEWEST) if tenant is None else islice(store.of(tenant, None), _NEWEST)
    return [batch for batch in newest if batch.ended]


def _reason(batch: Batch) -> str | None:
    if not batch.errors:
        return batch.first_failure
    first, *others = batch.errors
    line = f"line {first['line']}: " if first.get("line") else ""
    more = f" (and {counted(len(others), 'more error')})" if others else ""
    return f"{line}{first['message']}{more}"
