"""Takes in the files and batches of releases that had no accounts and no list of jobs."""

import time

from blockq.store import leases
from blockq.store.batch_api.batches import Batches
from blockq.store.batch_api.files import Files
from blockq.store.batch_api.listed import enlist
from blockq.store.batch_api.transaction import LONGEST_SECONDS, account, transact
from blockq.store.link import Link

_EARLIER = ("batches:active", "batches:all")  # the ids of all tenants' unfinished batches; of all
_PAGE = 64


def open_account(link: Link, tenant: str) -> None:
    """Charge what a tenant with no account has stored. Call it before charging anything else."""
    has_one = ("EXISTS", account(link, tenant).sizes)
    if link.call(*has_one):
        return
    now, batches = int(time.time()), list(Batches(link).of(tenant, None))
    files = Files(link).of(tenant, None, newest_first=False)
    charges = [file.charge(file.expires_at - now) for file in files]
    charges += [batch.input.charge(LONGEST_SECONDS) for batch in batches if not batch.ended]
    charges += [batch.charge for batch in batches if not batch.ended]
    transact(link, tenant, has_one, 0, charges=charges)


def adopt_batches(link: Link) -> None:
    """List them as jobs, and offer the unfinished ones to the runners. It is safe to repeat."""
    keys, batches = [link.keys[name] for name in _EARLIER], Batches(link)
    while link.call("EXISTS", *keys):
        pages = link.pipeline([("ZRANGE", key, 0, _PAGE - 1) for key in keys])
        ids = [found.decode() for found in pages[0] or pages[1]]
        for batch in filter(None, map(batches.get, ids)):
            enlist(link, batch)
            if not batch.ended:
                open_account(link, batch.tenant)
                offering = leases.offering(link, batch.offer)
                transact(link, batch.tenant, ("EXISTS", batches.key(batch.id)), 1, offering)
        link.pipeline([("ZREM", key, *ids) for key in keys if ids])
