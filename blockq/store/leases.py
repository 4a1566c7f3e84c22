"""The jobs that need a runner, batches and kept jobs alike, and which runner holds each.

A lease only spares work. To keep two runners apart, a job's own writes must check something: a
batch checks its record's revision, and others can compare `lease_key` with their runner's name.
Every call makes one try, is safe to repeat, and works on a full server: only a job's end frees
its input.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from blockq.store.batch_api import catalog
from blockq.store.link import Command, Link
from blockq.store.queue.script import Key, script

LEASE_MS = 5000  # how long a job stands still after its runner is killed

_OFFERS, _TENANTS = "leases:offers", "leases:tenants"
_TENANTS_SEEN, _OFFERS_SEEN = 256, 16  # in one look; the second of each tenant


class Offer(msgspec.Struct, frozen=True):
    """A job that is offered to the runners."""

    kind: str
    id: str
    tenant: str
    size: int = 0  # the bytes of its rows and results, from which a runner guesses its memory
    longest: int = 0  # and those of the longest among them, if it is known
    stamp: str = msgspec.field(default_factory=lambda: catalog.new_id(""))  # new for each offering
    format: int = catalog.FORMAT


class _Lease(NamedTuple):
    id: str
    tenant: str
    holder: Key
    ends: Key  # the tenant's jobs, scored by the end of their lease


@script
def _hold_leases(
    link: Link, offers: Key, tenants: Key, leases: list[_Lease], holder: str, ms: int
) -> list[bytes]:
    """The offers of those that nobody else holds. `tenants` has the first end of each tenant."""


@script
def _retire_lease(link: Link, offers: Key, tenants: Key, lease: _Lease, offer: bytes) -> None:
    """Forget the job, if that is its latest offer."""


def offering(link: Link, offer: Offer) -> list[Command]:
    """The commands that offer a job, or change its size. They belong with those that store it."""
    return [
        ("HSET", link.keys[_OFFERS], offer.id, msgspec.json.encode(offer)),
        ("ZADD", _ends(link, offer.tenant), "NX", 0, offer.id),
        ("ZADD", link.keys[_TENANTS], 0, offer.tenant),
    ]


def retire(link: Link, offer: Offer) -> None:
    """Offer a job to no runner again, unless it has been offered anew since `offer` was read."""
    keys, record = link.keys, msgspec.json.encode(offer)
    _retire_lease(link, keys[_OFFERS], keys[_TENANTS], _lease(link, offer), record)


def unheld(link: Link) -> list[Offer]:
    """Some jobs of each tenant that no runner works on, those that have waited longest first."""
    now = link.now_ms()
    tenants = _ended(link, [link.keys[_TENANTS]], now, _TENANTS_SEEN)
    ids = _ended(link, [_ends(link, tenant.decode()) for tenant in tenants], now, _OFFERS_SEEN)
    return _decoded(link.call("HMGET", link.keys[_OFFERS], *ids)) if ids else []


def hold(link: Link, offers: Sequence[Offer], holder: str) -> list[Offer]:
    """Take or renew leases. Returns those that nobody else holds, as they are offered now."""
    return _hold_for(link, offers, holder, LEASE_MS)


def release(link: Link, offers: Sequence[Offer], holder: str) -> None:
    _hold_for(link, offers, holder, 0)


def offered(link: Link, tenant: str) -> int:
    """How many of a tenant's jobs are unfinished."""
    return int(link.call("ZCARD", _ends(link, tenant)))


def holders(link: Link, job_ids: Sequence[str]) -> list[str | None]:
    found = link.call("MGET", *(lease_key(link, each) for each in job_ids)) if job_ids else []
    return [holder and holder.decode() for holder in found]


def lease_key(link: Link, job_id: str) -> str:
    """It holds the name of the job's runner."""
    return link.keys[f"lease:{job_id}"]


def _hold_for(link: Link, offers: Sequence[Offer], holder: str, ms: int) -> list[Offer]:
    if not offers:
        return []
    leases, keys = [_lease(link, offer) for offer in offers], link.keys
    return _decoded(_hold_leases(link, keys[_OFFERS], keys[_TENANTS], leases, holder, ms))


def _ended(link: Link, keys: Sequence[str], now: int, count: int) -> list[bytes]:
    """The first of each key, and some by chance: those that no runner takes must hide no others."""
    commands: list[Command] = []
    for key in keys:
        commands.append(("ZRANGE", key, 0, count - 1, "WITHSCORES"))
        commands.append(("ZRANDMEMBER", key, count, "WITHSCORES"))
    flat = [each for reply in link.pipeline(commands) for each in reply or ()] if keys else []
    ends = dict(zip(flat[::2], flat[1::2], strict=True))
    return [member for member, end in ends.items() if float(end) <= now]


def _decoded(records: Sequence[bytes | None]) -> list[Offer]:
    return [catalog.decode(record, Offer) for record in records if record]


def _lease(link: Link, offer: Offer) -> _Lease:
    return _Lease(offer.id, offer.tenant, lease_key(link, offer.id), _ends(link, offer.tenant))


def _ends(link: Link, tenant: str) -> str:
    return link.keys[f"leases:of:{tenant}"]
