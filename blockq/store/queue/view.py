"""What monitoring reads of a queue. The cost does not grow with the backlog."""

from collections import Counter
from typing import Any, NamedTuple

from blockq.protocol.errors import SetupError, Unavailable
from blockq.protocol.fields import Priority
from blockq.store.keys import entry_id
from blockq.store.link import Link
from blockq.store.queue.script import script


class LaneView(NamedTuple):
    priority: Priority
    tenant: str
    requests: int


class PriorityView(NamedTuple):
    unsealed: int
    first_entry: str  # of its inbox, or empty
    oldest_payloads: list[bytes]  # of its oldest block


class PartitionView(NamedTuple):
    now_ms: int
    format: int
    max_backlog: int
    priorities: list[PriorityView]
    lanes: list[LaneView]
    stats: list[Any]
    sealed: int
    waiting_blocks: int
    held_blocks: int
    dead_letters: int


class RecentBlock(NamedTuple):
    priority: Priority
    tenant: str
    size: int
    lengths: list[int]


@script
def snapshot(link: Link, partition: str, most: int) -> PartitionView:
    """One consistent view, of about `most` lanes at most. It works on a full server."""


@script
def recent(link: Link, partition: str, most: int) -> list[RecentBlock]:
    """The blocks that were sealed last, the newest first."""


def history(
    link: Link, partition: str, start_ms: int, end_ms: int
) -> list[tuple[int, Counter[str]]]:
    """Samples of the counters, with their times. If there is none, the last before stands in."""
    key = link.keys.of(partition, "history")
    entries = link.call("XRANGE", key, start_ms, end_ms)
    entries = entries or link.call("XREVRANGE", key, end_ms, "-", "COUNT", 1)
    return [(entry_id(entry)[0], counters(fields)) for entry, fields in entries]


def waiting_webhooks(link: Link) -> int:
    """Those that no job runner has taken."""
    return int(link.call("XLEN", link.keys["webhooks"]))


def disk_has_failed(link: Link) -> bool:
    """A Redis that cannot save still answers reads. It refuses writes, and PING."""
    try:
        link.call("PING")
    except SetupError:  # this user may not ask
        return False
    except Unavailable as error:
        if "MISCONF" not in str(error):
            raise
        return True
    return False


def counters(flat: list[bytes]) -> Counter[str]:
    return Counter(dict(zip(map(bytes.decode, flat[::2]), map(int, flat[1::2]), strict=True)))
