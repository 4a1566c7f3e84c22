"""A worker's side of the queue: it claims blocks, keeps a lease on them, and commits results."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from blockq.protocol import codec
from blockq.protocol.fields import Priority
from blockq.store.link import Link
from blockq.store.queue.results import Ending
from blockq.store.queue.script import EntryFields, Id, script
from blockq.store.queue.usage import Count

# How many workers have died holding a block: few, two, three (its last try), and too many.
Standing = Literal["ordinary", "suspect", "alone", "dead"]
Holding = Literal["nothing", "work", "suspect", "alone"]


class Wanted(NamedTuple):
    requests: int
    tokens: int
    spare_tokens: int = 0  # beyond that room, for tenants other than the heavy ones
    heavy: Sequence[str] = ()
    barred: Sequence[str] = ()  # tenants who have all that they may in this worker
    charges: Sequence[Count] = ()  # by tenant, in tokens: its time in the worker beside those


class ClaimedBlock(NamedTuple):
    name: str
    standing: Standing
    size: int  # the --block-size
    tokens: int
    ids: list[str]
    payloads: list[bytes]


class Claimed(NamedTuple):
    blocks: list[ClaimedBlock]
    backlogged: list[Priority]  # where more blocks wait
    suspects_wait: bool
    ask_soon: bool  # a block is left, for a moment, to a worker that has its start
    now_us: int
    flushed_ms: int
    models: list[Any]  # for `catalog_of`, if there are blocks


@script
def claim(
    link: Link,
    partition: str,
    token: str,
    lease_ms: int,
    identity: str,
    holding: Holding,
    rooms: list[Wanted],
) -> Claimed:
    """Take blocks for the room at each priority. `token` is the worker's name, `/` and a number."""


@script
def flush(link: Link, partition: str) -> None:
    """Tell static workers not to wait for a full batch with what has been accepted so far."""


class Hold(NamedTuple):
    block: str
    claim: str


class NewPiece(msgspec.Struct, gc=False):
    id: Id
    claim: str
    number: int  # from 1
    fields: EntryFields


class NewResult(msgspec.Struct, gc=False):
    claim: str
    dead: bool  # whether to keep the request as a dead letter
    unused_tokens: int  # of those that its tenant was charged
    ending: Ending


@script
def commit(
    link: Link,
    partition: str,
    pieces: list[NewPiece],
    results: list[NewResult],
    ended: list[Hold],
    counters: list[Count],
) -> list[int]:
    """Publish what is still this worker's, and end claims. Returns the refused pieces' indexes."""


class Served(NamedTuple):
    identity: str
    model: str
    replace: bool  # whether it may take over the backlog of another model
    tokenizer: bytes  # empty once the partition has it
    tokenizer_digest: str
    offer: bytes  # its `ServedModel`, for the catalog


class Renewed(NamedTuple):
    format: int
    refusal: Literal["", "workers", "backlog"]  # what another model still has in the partition
    model: str  # that other one
    has_tokenizer: bool
    lost: list[int]  # positions in `holds`


@script
def renew(
    link: Link,
    partition: str,
    worker: str,
    lease_ms: int,
    served: Served,
    report: bytes,
    totals: list[Count],
    holds: list[Hold],
    format: int = codec.FORMAT,
) -> Renewed:
    """A worker's heartbeat: check its model, renew its lease, and compare what it holds."""


@script
def retire(link: Link, partition: str, worker: str, died: bool) -> None:
    """A worker leaves, and its blocks go back at once. One that hung or failed counts as dead."""


class Signals(NamedTuple):
    last: str = "0-0"
    new_blocks: bool = False
    dropped: frozenset[str] = frozenset()  # requests that were ended while a worker held them


def read_signals(link: Link, partition: str, after: Signals, block_ms: int) -> Signals:
    blocking = ("BLOCK", block_ms) if block_ms > 0 else ()
    key = link.keys.of(partition, "signals")
    reply = link.call("XREAD", *blocking, "STREAMS", key, after.last)
    if not reply:
        return Signals(after.last)
    entries = reply[0][1]
    drops = [value.decode().split("\n") for _, (kind, value) in entries if kind == b"drop"]
    return Signals(entries[-1][0].decode(), len(drops) < len(entries), frozenset().union(*drops))
