"""Reads the inboxes, and tells good requests from bad."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from blockq import codec, limits
from blockq.aggregator.measure import Ruler
from blockq.errors import InvalidRequest
from blockq.request import Request
from blockq.store.keys import entry_id
from blockq.store.link import Link
from blockq.store.prompts import Prompts, Versions, unknown_prefix
from blockq.store.script import Script

_COLLECT = Script("collect")

# Small reads, so that an interactive request does not wait while a whole buffer is tokenized.
_READ_ENTRIES, _READ_BYTES = 256, 256 << 10


class Entry(NamedTuple):
    inbox: int  # 1 to 3, as the scripts count
    id: bytes
    request_id: str
    request: Request
    fingerprint: str


@dataclass(frozen=True, slots=True)
class Arrival:
    entry: Entry
    accepted_ms: int
    prefix_digest: str
    length: int
    head: bytes
    payload: bytes


class Rejection(NamedTuple):
    entry: Entry
    error_code: str
    error: str


class Inbox:
    def __init__(self, link: Link, consumer: str) -> None:
        self.has_more = self.worker_is_idle = False  # as of the last read
        self._link, self._consumer = link, consumer
        self._prompts = Prompts(link)
        self._ruler = Ruler()
        self._tails = [b"0-0"] * len(link.keys.inboxes)

    @property
    def tokenizer_digest(self) -> str:
        return self._ruler.digest

    def read(self, most: int, holding_nothing: bool) -> tuple[list[Arrival], list[Rejection]]:
        args = [self._consumer, min(most, _READ_ENTRIES), _READ_BYTES, limits.REQUEST_BYTES]
        found, self._tails, more, idle, tokenizer = self._link.run(
            _COLLECT, [*args, int(holding_nothing)]
        )
        self.has_more, self.worker_is_idle = bool(more), bool(idle)
        self.use_tokenizer(tokenizer.decode())
        entries: list[Entry] = []
        rejections: list[Rejection] = []
        for raw in found:
            decoded = _decode(*raw)
            if isinstance(decoded, Rejection):
                rejections.append(decoded)
            else:
                entries.append(decoded)
        return self._measure(entries, rejections) if entries else [], rejections

    def wait(self, milliseconds: int) -> None:
        """After a read that found nothing: block until there may be more."""
        streams = self._link.keys.inboxes
        self._link.call(
            "XREAD", "COUNT", 1, "BLOCK", milliseconds, "STREAMS", *streams, *self._tails
        )

    def use_tokenizer(self, digest: str) -> None:
        if digest != self._ruler.digest:
            packed = self._link.call("GET", self._link.keys["tokenizer"])
            if digest == (codec.digest(packed) if packed else ""):
                self._ruler = Ruler(digest, packed)

    def _measure(self, entries: Sequence[Entry], rejections: list[Rejection]) -> list[Arrival]:
        names = {entry.request.prefix for entry in entries if entry.request.prefix}
        versions = Versions(self._link, names) if names else None
        good, digests, prefixes = [], [], []
        for entry in entries:
            digest, prefix = "", None
            if versions and (name := entry.request.prefix):
                try:
                    if not (digest := versions.digest(name, entry.inbox, entry_id(entry.id))):
                        raise unknown_prefix(name)
                    prefix = self._prompts.text(digest)
                except InvalidRequest as error:
                    rejections.append(Rejection(entry, error.error_code, str(error)))
                    continue
            good.append(entry)
            digests.append(digest)
            prefixes.append(prefix)
        arrivals = []
        sizes = self._ruler.measure([entry.request for entry in good], prefixes)
        for entry, digest, (length, head, tokens) in zip(good, digests, sizes, strict=True):
            accepted_ms = min(entry_id(entry.id)[0], 2**53)
            tokenizer = self._ruler.digest if tokens else ""
            sealed = codec.Sealed(
                codec.FORMAT, entry.request, accepted_ms, digest, tokenizer, tokens
            )
            payload = codec.encode_sealed(sealed)
            arrivals.append(Arrival(entry, accepted_ms, digest, length, head, payload))
        return arrivals


def _decode(
    inbox: int, id: bytes, flat: Any, size: int, largest_field: bytes | None = None
) -> Entry | Rejection:
    try:
        if largest_field is not None:
            raise codec.too_large(size, largest_field.decode(errors="replace"))
        request = codec.decode_entry(flat)
    except InvalidRequest as error:
        fingerprint = codec.digest(msgspec.msgpack.encode([size, flat]))
        entry = _entry(inbox, id, codec.salvage_entry(flat), fingerprint)
        return Rejection(entry, error.error_code, str(error))
    return _entry(inbox, id, request, codec.fingerprint(request))


def _entry(inbox: int, id: bytes, request: Request, fingerprint: str) -> Entry:
    request_id = request.id or id.decode()
    if request.id is None:
        request = msgspec.structs.replace(request, id=request_id)
    return Entry(inbox, id, request_id, request, fingerprint)
