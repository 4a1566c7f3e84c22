"""Which batches no runner works on."""

from blockq.store import leases
from blockq.store.batch_api.batches import ACTIVE
from blockq.store.link import Link


def unheld(link: Link, limit: int) -> list[str]:
    ids = [found.decode() for found in link.call("ZRANGE", link.keys[ACTIVE], 0, limit - 1)]
    return [each for each, holder in zip(ids, leases.holders(link, ids), strict=True) if not holder]
