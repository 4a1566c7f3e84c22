"""Dead letters: requests that killed their workers, kept until they are retried or dropped."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from blockq.protocol import codec
from blockq.protocol.errors import InvalidRequest
from blockq.store.link import Link
from blockq.store.queue.inbox import Submission
from blockq.store.queue.script import script


@script
def _revive(link: Link, request: Submission) -> bool:
    """Send a dead letter again, in place of its error result."""


def dead_letters(link: Link) -> Iterator[codec.Sealed]:
    cursor = b"0"
    while True:
        cursor, flat = link.call("HSCAN", link.keys["dead"], cursor, "COUNT", 100)
        yield from map(codec.decode_sealed, flat[1::2])
        if cursor == b"0":
            return


def count_of(link: Link, tenant: str) -> int:
    """A dead letter is often huge, so a process that asks each second reads each only once."""
    key = link.keys["dead"]
    ids = link.call("HKEYS", key)
    sizes = link.pipeline([("HSTRLEN", key, each) for each in ids]) if ids else []
    return sum(_tenant_of(link, *letter) == tenant for letter in zip(ids, sizes, strict=True))


@lru_cache(16_384)
def _tenant_of(link: Link, request_id: bytes, size: int) -> str | None:
    """The size tells a letter from an earlier one under the same id."""
    payload = link.call("HGET", link.keys["dead"], request_id)
    with suppress(InvalidRequest):
        return payload and codec.decode_sealed(payload).request.tenant
    return None


def retry(link: Link, request_id: str, tenant: str | None = None) -> bool:
    """Run it again. False if it is no dead letter (of `tenant`), or the id is in use again."""
    payload = link.call("HGET", link.keys["dead"], request_id)
    if payload is None:
        return False
    request = codec.decode_sealed(payload).request
    again = Submission.of(request, codec.encode_entry(request))
    return tenant in (None, request.tenant) and _revive(link, again)


def drop(link: Link, request_id: str) -> bool:
    return bool(link.call("HDEL", link.keys["dead"], request_id))
