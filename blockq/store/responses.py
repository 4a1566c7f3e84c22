"""The stored responses of the Responses API. Each tenant has two pools of a limited size.

Clients store every response by default and seldom delete one, so old ones make way for new ones.
A background response may be unread, so those have a pool that refuses new ones instead.
"""

import time
from typing import Any, NamedTuple

import msgspec

from blockq.protocol.result import Result
from blockq.store.batch_api import catalog
from blockq.store.link import Link
from blockq.store.queue.script import Key, script

FORMAT = 1


class StoredResponse(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str
    request_id: str
    created_at: int
    expires_at: int
    model: str
    settings: dict[str, Any]  # what it repeats of its call
    items: list[msgspec.Raw]  # its input, with all of the conversation before it
    result: Result | None = None  # a background response's stays in the queue
    result_bytes: int = 0  # a guess at the size of that one

    @property
    def background(self) -> bool:
        return bool(self.settings["background"])


class _Pool(NamedTuple):
    records: Key  # id -> record; and the empty name -> the size of them all
    expiries: Key


class ResponseWrite(NamedTuple):
    pool: _Pool
    id: str
    record: bytes  # empty to delete it
    expires_at: int
    most_bytes: int
    evict: bool


@script
def write_responses(link: Link, writes: list[ResponseWrite]) -> list[bool]:
    """Of any tenants. Returns for each whether there was room."""


class Responses:
    """Those of one tenant. Every call is safe to repeat."""

    def __init__(self, link: Link, tenant: str) -> None:
        self._link, self._tenant = link, tenant

    def keep(self, response: StoredResponse, most_bytes: int) -> bool:
        """False if there is no room."""
        return write_responses(self._link, [self.keeping(response, most_bytes)])[0]

    def keeping(self, response: StoredResponse, most_bytes: int) -> ResponseWrite:
        """The same, for a caller who writes several at once."""
        return self._write(response, msgspec.json.encode(response), most_bytes)

    def delete(self, response: StoredResponse) -> None:
        write_responses(self._link, [self._write(response, b"", 0)])

    def size(self, response_id: str) -> int:
        """Of its record in bytes, for a reader who must know that first. 0 if there is none."""
        reads = [("HSTRLEN", self._pool(kind).records, response_id) for kind in (False, True)]
        return int(max(self._link.pipeline(reads))) if response_id else 0

    def get(self, response_id: str) -> StoredResponse | None:
        reads = [("HGET", self._pool(kind).records, response_id) for kind in (False, True)]
        record = next(filter(None, self._link.pipeline(reads)), None)
        if not record or not response_id:
            return None
        response = catalog.decode(record, StoredResponse, FORMAT)
        return response if time.time() < response.expires_at else None

    def _write(self, response: StoredResponse, record: bytes, most_bytes: int) -> ResponseWrite:
        pool, evict = self._pool(response.background), not response.background
        return ResponseWrite(pool, response.id, record, response.expires_at, most_bytes, evict)

    def _pool(self, background: bool) -> _Pool:
        name = f"responses:{'background' if background else 'foreground'}"
        return _Pool(*(self._link.keys[f"{name}:{part}:{self._tenant}"] for part in _Pool._fields))
