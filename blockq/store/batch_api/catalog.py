"""What stored files and batches share: versions, ids in order of time, and listings."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import msgspec

from blockq.protocol.errors import SetupError
from blockq.store.link import Command, Link

T = TypeVar("T")

FORMAT = 1
DAY = 86_400
KEEP_SECONDS = 30 * DAY

_PAGE = 256


class _Versioned(msgspec.Struct):
    format: int


def format_of(record: bytes) -> int:
    return msgspec.json.decode(record, type=_Versioned).format


def decode(record: bytes, kind: type[T], newest: int = FORMAT) -> T:
    if (found := format_of(record)) > newest:
        raise SetupError(f"a stored record has format {found}, newer than {newest}: upgrade blockq")
    return msgspec.json.decode(record, type=kind)


def new_id(prefix: str) -> str:
    return _first_id(prefix, time.time()) + os.urandom(8).hex()


def listing(index: str, prefix: str, item_id: str) -> list[Command]:
    """Add an id to an index, and drop the ids that are too old to have a record."""
    oldest = _first_id(prefix, time.time() - 3 * KEEP_SECONDS)
    return [
        ("ZADD", index, 0, item_id),
        ("ZREMRANGEBYLEX", index, "-", f"({oldest}"),
        ("EXPIRE", index, 3 * KEEP_SECONDS),
    ]


def walk(
    link: Link,
    index: str,
    load: Callable[[list[str]], Sequence[T | None]],
    after: str | None = None,
    newest_first: bool = True,
    page: int = _PAGE,
) -> Iterator[T]:
    """The records of an index. `after` may have been deleted since it was listed."""
    command, start, end = (
        ("ZREVRANGEBYLEX", "+", "-") if newest_first else ("ZRANGEBYLEX", "-", "+")
    )
    while True:
        found = link.call(command, index, f"({after}" if after else start, end, "LIMIT", 0, page)
        if not found:
            return
        ids = [item_id.decode() for item_id in found]
        records = load(ids)
        if gone := [item_id for item_id, record in zip(ids, records, strict=True) if not record]:
            link.call("ZREM", index, *gone)
        yield from filter(None, records)
        after = ids[-1]


def _first_id(prefix: str, moment: float) -> str:
    return f"{prefix}{int(moment * 1e6):014x}"
