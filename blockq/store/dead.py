"""Dead letters: requests that killed their workers, kept until they are retried or dropped."""

from collections.abc import Iterator

from blockq import codec
from blockq.request import PRIORITIES
from blockq.store.link import Link
from blockq.store.script import Script

_REVIVE = Script("revive")


def dead_letters(link: Link) -> Iterator[codec.Sealed]:
    cursor = b"0"
    while True:
        cursor, flat = link.call("HSCAN", link.keys["dead"], cursor, "COUNT", 100)
        yield from map(codec.decode_sealed, flat[1::2])
        if cursor == b"0":
            return


def retry(link: Link, request_id: str) -> bool:
    """Run it again under the same id. False if it is no dead letter, or the id is in use again."""
    payload = link.call("HGET", link.keys["dead"], request_id)
    if payload is None:
        return False
    request = codec.decode_sealed(payload).request
    args = [request_id, codec.fingerprint(request), PRIORITIES.index(request.priority) + 1]
    args += codec.PACKED_FIELD, codec.encode_entry(request)
    return bool(link.run(_REVIVE, args, [link.keys.out(request_id)]))


def drop(link: Link, request_id: str) -> bool:
    return bool(link.call("HDEL", link.keys["dead"], request_id))
