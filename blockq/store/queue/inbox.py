"""Into an inbox, and out of it: into a block, or to an error result."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from blockq.protocol import codec, limits
from blockq.protocol.cost import growth_bytes
from blockq.protocol.errors import shown
from blockq.protocol.fields import PRIORITIES, Priority
from blockq.protocol.request import Request
from blockq.settings.queue import AggregatorSettings
from blockq.store.link import Link
from blockq.store.queue.results import Ending
from blockq.store.queue.script import Id, Key, script

Verdict = Literal["ok", "id_conflict", "unknown_prefix", "queue_full", "over_share"]


def over_share(tenant: str) -> str:
    """The words for that verdict."""
    return (
        f"tenant {shown(tenant)} is at its share of Redis's memory, four fifths of what the others "
        "leave: wait for its requests, delete its results, or give them a shorter `ttl`"
    )


class Submission(msgspec.Struct, gc=False):
    id: Id
    fingerprint: str
    priority: Priority
    prefix: str  # the name of its named prompt, or empty
    packed: bytes
    caller: str = ""  # see `Outgoing`
    tenant: str = "default"
    growth_bytes: int = 0

    @classmethod
    def of(cls, request: Request, packed: bytes, caller: str = "") -> "Submission":
        fingerprint, prefix = codec.fingerprint(request), request.prefix or ""
        tenant, growth = request.tenant, growth_bytes(request, len(packed))
        return cls(
            request.id or "", fingerprint, request.priority, prefix, packed, caller, tenant, growth
        )


@script
def submit(
    link: Link, requests: list[Submission], default_limit: int = AggregatorSettings.max_backlog
) -> list[Verdict]:
    """Add requests to the inboxes. The default holds until an aggregator has set the limit."""


class Delivered(msgspec.Struct, gc=False):
    priority: Priority  # of its inbox
    entry: str
    fields: list[Any]
    size: int
    cut: bool = False  # it is over the limit, and `fields` holds only its id
    largest_field: bytes = b""


class _Cut(NamedTuple):
    priority: Priority
    position: int  # among the entries of that inbox
    size: int
    largest_field: bytes


class _PartitionKeys(NamedTuple):
    lanes: Key
    loads: Key
    meta: Key


class PartitionState(NamedTuple):
    worker_is_idle: bool  # one has nothing to do, and no block waits for it
    tokenizer: str  # its digest


class Collected(NamedTuple):
    entries: list[Delivered]
    tails: list[str]  # for `wait`
    more: bool
    partitions: list[PartitionState]
    models: list[Any]  # for `catalog_of`, if there are entries


class _Found(NamedTuple):
    entries: list[list[Any]]  # of each inbox, as Redis gives them
    cuts: list[_Cut]
    tails: list[str]
    more: bool
    partitions: list[PartitionState]
    models: list[Any]


@script
def _collect(
    link: Link,
    consumer: str,
    wanted: int,
    budget: int,
    entry_bytes: int,
    holds_nothing: bool,
    partitions: list[_PartitionKeys],
) -> _Found:
    """An entry of more than `entry_bytes` is cut."""


def collect(
    link: Link,
    consumer: str,
    wanted: int,
    budget: int,
    holds_nothing: bool,
    partitions: Sequence[str],
) -> Collected:
    """Deliver up to `wanted` entries to an aggregator, or as many as reach `budget` bytes.

    The same call tells the state of these partitions.
    """
    keys = [
        _PartitionKeys._make(link.keys.of(partition, name) for name in _PartitionKeys._fields)
        for partition in partitions
    ]
    found = _collect(link, consumer, wanted, budget, limits.REQUEST_BYTES, holds_nothing, keys)
    delivered = {
        priority: [Delivered(priority, at.decode(), flat, sum(map(len, flat))) for at, flat in own]
        for priority, own in zip(PRIORITIES, found.entries, strict=True)
    }
    for cut in found.cuts:
        entry = delivered[cut.priority][cut.position]
        entry.size, entry.cut, entry.largest_field = cut.size, True, cut.largest_field
    entries = [entry for own in delivered.values() for entry in own]
    return Collected(entries, found.tails, found.more, found.partitions, found.models)


def wait(link: Link, tails: Sequence[str], milliseconds: int) -> None:
    """After `collect` has found nothing: block until there may be more."""
    link.call("XREAD", "COUNT", 1, "BLOCK", milliseconds, "STREAMS", *link.keys.inboxes, *tails)


def entries(link: Link) -> Iterator[tuple[Priority, str, codec.Flat]]:
    """All that the inboxes hold, delivered or not."""
    for priority, inbox in zip(PRIORITIES, link.keys.inboxes, strict=True):
        start = b"-"
        while page := link.call("XRANGE", inbox, start, "+", "COUNT", 500):
            yield from ((priority, entry.decode(), flat) for entry, flat in page)
            start = b"(" + page[-1][0]


class Sealing(msgspec.Struct, gc=False):
    priority: Priority  # of its inbox
    entry: str
    id: Id
    fingerprint: str
    prefix: str  # the digest of its named prompt, or empty
    deadline_ms: int  # 0 for none
    tokens: int
    cost: int
    payload: bytes


class Block(NamedTuple):
    priority: Priority
    tenant: str
    requests: list[Sealing]
    first_starts: str = ""  # see `starts` in aggregator/packing.py
    last_starts: str = ""


class Refused(NamedTuple):
    position: int  # among the requests of all the blocks
    code: Verdict


@script
def seal(
    link: Link, partition: str, blocks: list[Block], block_size: int, max_backlog: int
) -> list[Refused]:
    """Move inbox entries into blocks. Returns those that must be rejected instead."""


class BadEntry(NamedTuple):
    priority: Priority  # of its inbox
    entry: Id
    fingerprint: str
    ending: Ending


@script
def reject(link: Link, entries: list[BadEntry]) -> None:
    """Give inbox entries an error result."""
