"""What stored files and batches share: ids in order of time, listings, and atomic changes."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from blockq.protocol.errors import SetupError
from blockq.store.link import Command, Link
from blockq.store.queue.script import Key, script

T = TypeVar("T")

FORMAT = 1
DAY = 86_400
KEEP_SECONDS = 30 * DAY

_PAGE = 256


class FileKeys(NamedTuple):
    record: Key
    content: Key
    readers: Key  # the batches that still need the content


class _RedisCall(NamedTuple):
    name: str
    key: Key
    arguments: list[Any]


@script
def _transact(
    link: Link,
    check: _RedisCall,
    expected: int,
    commands: list[_RedisCall],
    files: Sequence[FileKeys],
    even_when_full: bool,
) -> bool:
    """Run the commands if a first one has the expected reply. Returns whether it had."""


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


def transact(
    link: Link,
    check: Command,
    expected: int,
    commands: Sequence[Command],
    file_keys: Sequence[FileKeys] = (),
    even_when_full: bool = False,
) -> bool:
    """Run commands of one key each, all or none, and then settle the lifetime of some files."""
    first, *rest = (_RedisCall(name, key, more) for name, key, *more in (check, *commands))
    return _transact(link, first, expected, rest, file_keys, even_when_full)


def _first_id(prefix: str, moment: float) -> str:
    return f"{prefix}{int(moment * 1e6):014x}"
