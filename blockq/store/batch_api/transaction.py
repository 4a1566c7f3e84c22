"""Changes a tenant's files and batches all at once, together with what they are charged.

A tenant's account has the bytes of each thing and their sum, so no check looks at all of them.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from blockq.protocol.errors import BlockqError, shown
from blockq.store.batch_api import catalog
from blockq.store.link import Command, Link
from blockq.store.queue.script import Key, script

LEAST_BYTES = 64 << 10  # what a file or an unfinished batch counts as, which bounds their number
LONGEST_SECONDS = 3 * catalog.KEEP_SECONDS  # nothing that is charged lasts as long


class FileKeys(NamedTuple):
    id: str
    record: Key
    content: Key
    readers: Key  # the batches that still need the content


class Charge(NamedTuple):
    """It replaces any earlier one of that id."""

    id: str
    size: int
    seconds: int


class Quota(NamedTuple):
    size: int
    source: str  # the setting that it comes from


class OverQuota(BlockqError):
    def __init__(self, tenant: str, quota: Quota) -> None:
        super().__init__(
            f"would take the files of tenant {shown(tenant)} over the quota of "
            f"{quota.size / 2**20:.6g} MiB ({quota.source}): delete files, or wait for batches "
            "to end"
        )


class _AccountKeys(NamedTuple):
    sizes: Key
    ends: Key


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
    account: _AccountKeys,
    charges: Sequence[Charge],
    limit: int,
    longest_ms: int,
) -> Literal["done", "unexpected", "over"]:
    """Run the commands if a first one has the expected reply, and the charges fit the limit."""


def transact(
    link: Link,
    tenant: str,
    check: Command,
    expected: int,
    commands: Sequence[Command] = (),
    *,
    files: Sequence[FileKeys] = (),
    charges: Sequence[Charge] = (),
    quota: Quota | None = None,
    even_when_full: bool = True,
) -> bool:
    """Run commands of one key each, all or none, and then settle the lifetime of some files.

    False if `check` has another reply than `expected`. Raises OverQuota.
    """
    first, *rest = (_RedisCall(name, key, more) for name, key, *more in (check, *commands))
    charging = account(link, tenant), charges, quota.size if quota else 0, LONGEST_SECONDS * 1000
    verdict = _transact(link, first, expected, rest, files, even_when_full, *charging)
    if quota and verdict == "over":
        raise OverQuota(tenant, quota)
    return verdict == "done"


def account(link: Link, tenant: str) -> _AccountKeys:
    return _AccountKeys(*(link.keys[f"stored:{name}:{tenant}"] for name in _AccountKeys._fields))
