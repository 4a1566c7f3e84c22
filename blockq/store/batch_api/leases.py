"""Which runner works on which batch.

A lease only spares work: `Batches.save` is what keeps two runners apart.
"""

from collections.abc import Sequence
from typing import NamedTuple

from blockq.store.batch_api.batches import ACTIVE
from blockq.store.link import Link
from blockq.store.queue.script import Key, script

LEASE_MS = 5000  # how long a batch stands still after its runner is killed


class _LeaseKey(NamedTuple):
    batch_id: str
    key: Key


@script
def _hold_leases(
    link: Link, active: Key, leases: list[_LeaseKey], holder: str, ms: int
) -> list[str]:
    """It works on a full server, where a batch must be able to end: only that frees its input."""


def unheld(link: Link, limit: int) -> list[str]:
    """Unfinished batches that no runner works on, those that have waited longest first."""
    ids = [found.decode() for found in link.call("ZRANGE", link.keys[ACTIVE], 0, limit - 1)]
    holders = link.call("MGET", *(_lease(link, each).key for each in ids)) if ids else []
    return [batch_id for batch_id, holder in zip(ids, holders, strict=True) if not holder]


def hold(link: Link, batch_ids: Sequence[str], holder: str) -> list[str]:
    """Take or renew leases. Returns the batches that nobody else holds."""
    return _hold_for(link, batch_ids, holder, LEASE_MS)


def release(link: Link, batch_ids: Sequence[str], holder: str) -> None:
    _hold_for(link, batch_ids, holder, 0)


def retire(link: Link, batch_id: str) -> None:
    """Offer a batch to no runner again. Its last `save` does this too, but a record can be lost."""
    link.call("ZREM", link.keys[ACTIVE], batch_id)


def _hold_for(link: Link, batch_ids: Sequence[str], holder: str, ms: int) -> list[str]:
    leases = [_lease(link, batch_id) for batch_id in batch_ids]
    return _hold_leases(link, link.keys[ACTIVE], leases, holder, ms) if leases else []


def _lease(link: Link, batch_id: str) -> _LeaseKey:
    return _LeaseKey(batch_id, link.keys[f"batch:lease:{batch_id}"])
