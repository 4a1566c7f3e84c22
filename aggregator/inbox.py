"""Reads the inboxes, and tells good requests from bad."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from blockq.aggregator.measure import PromptSize, PromptSizer
from blockq.protocol import codec
from blockq.protocol.catalog import DEFAULT_PARTITION, Catalog
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.fields import Priority
from blockq.protocol.request import Request
from blockq.store import webhook_hosts
from blockq.store.keys import entry_id
from blockq.store.link import Link
from blockq.store.queue import inbox
from blockq.store.queue.models import catalog_of
from blockq.store.queue.named_prompts import NamedPrompts, Versions, unknown_prefix
from blockq.store.queue.roster import published_tokenizer

# Small reads, so that an interactive request does not wait while a whole buffer is tokenized.
_READ_ENTRIES, _READ_BYTES = 256, 256 << 10


class InboxEntry(NamedTuple):
    inbox: Priority
    id: str
    request_id: str
    request: Request
    fingerprint: str
    partition: str = DEFAULT_PARTITION


@dataclass(frozen=True, slots=True)
class Arrival:
    entry: InboxEntry
    accepted_ms: int
    prefix_digest: str
    length: int
    head: bytes
    payload: bytes


class Rejection(NamedTuple):
    entry: InboxEntry
    error: InvalidRequest


class Inbox:
    def __init__(self, link: Link, consumer: str) -> None:
        self.partitions: Sequence[str] = []  # those that a read asks about
        self.has_more, self.idle_partitions = False, set[str]()  # as of the last read
        self._link, self._consumer = link, consumer
        self._named = NamedPrompts(link)
        self._sizers = defaultdict[str, PromptSizer](PromptSizer)  # by partition
        self._tails: list[str] = []

    @property
    def tokenizers(self) -> dict[str, str]:
        """The digests of those in use, by partition."""
        return {at: sizer.digest for at, sizer in self._sizers.items() if sizer.digest}

    def read(self, most: int, holding_nothing: bool) -> tuple[list[Arrival], list[Rejection]]:
        bounds = min(most, _READ_ENTRIES), _READ_BYTES
        found = inbox.collect(self._link, self._consumer, *bounds, holding_nothing, self.partitions)
        self._tails, self.has_more = found.tails, found.more
        states = dict(zip(self.partitions, found.partitions, strict=True))
        self.idle_partitions = {at for at, state in states.items() if state.worker_is_idle}
        for partition, state in states.items():
            self._use_tokenizer(partition, state.tokenizer)
        catalog = catalog_of(found.models)
        if found.entries:  # they may be for a model that has only just come
            self.partitions = catalog.partitions
        entries: list[InboxEntry] = []
        rejections: list[Rejection] = []
        for decoded in map(_decode, found.entries):
            routed = decoded if isinstance(decoded, Rejection) else _routed(decoded, catalog)
            if isinstance(routed, Rejection):
                rejections.append(routed)
            else:
                entries.append(routed)
        entries = self._deliverable(entries, rejections)
        return self._measure(entries, rejections) if entries else [], rejections

    def wait(self, milliseconds: int) -> None:
        """After a read that found nothing: block until there may be more."""
        inbox.wait(self._link, self._tails, milliseconds)

    def _use_tokenizer(self, partition: str, digest: str) -> None:
        if digest != self._sizers[partition].digest:
            packed = published_tokenizer(self._link, partition)
            if digest == (codec.digest(packed) if packed else ""):
                self._sizers[partition] = PromptSizer(digest, packed)

    def _deliverable(
        self, entries: Sequence[InboxEntry], rejections: list[Rejection]
    ) -> list[InboxEntry]:
        refused = webhook_hosts.refusals(self._link, [entry.request for entry in entries])
        for at, error in refused.items():
            request = msgspec.structs.replace(entries[at].request, webhook=None)  # nor is its error
            rejections.append(Rejection(entries[at]._replace(request=request), error))
        return [entry for at, entry in enumerate(entries) if at not in refused]

    def _measure(self, entries: Sequence[InboxEntry], rejections: list[Rejection]) -> list[Arrival]:
        names = {entry.request.prefix for entry in entries if entry.request.prefix}
        versions = Versions(self._link, names) if names else None
        good, digests, prefixes = [], [], []
        for entry in entries:
            digest, prefix = "", None
            if versions and (name := entry.request.prefix):
                try:
                    if not (digest := versions.digest(name, entry.inbox, entry.id)):
                        raise unknown_prefix(name)
                    prefix = self._named.text(digest)
                except InvalidRequest as error:
                    rejections.append(Rejection(entry, error))
                    continue
            good.append(entry)
            digests.append(digest)
            prefixes.append(prefix)
        arrivals = []
        sizes = self._sizes(good, prefixes)
        for entry, digest, (length, head, tokens) in zip(good, digests, sizes, strict=True):
            accepted_ms = min(entry_id(entry.id)[0], 2**53)
            tokenizer = self._sizers[entry.partition].digest if tokens else ""
            sealed = codec.Sealed(
                codec.FORMAT, entry.request, accepted_ms, digest, tokenizer, tokens
            )
            payload = codec.encode_sealed(sealed)
            arrivals.append(Arrival(entry, accepted_ms, digest, length, head, payload))
        return arrivals

    def _sizes(
        self, entries: Sequence[InboxEntry], prefixes: Sequence[str | None]
    ) -> list[PromptSize]:
        sizes: dict[int, PromptSize] = {}
        for partition in {entry.partition for entry in entries}:
            own = [at for at, entry in enumerate(entries) if entry.partition == partition]
            given = [entries[at].request for at in own], [prefixes[at] for at in own]
            sizes.update(zip(own, self._sizers[partition].measure(*given), strict=True))
        return [sizes[at] for at in range(len(entries))]


def _routed(entry: InboxEntry, catalog: Catalog) -> InboxEntry | Rejection:
    try:
        partition = catalog.partition_for(entry.request)
    except InvalidRequest as error:
        return Rejection(entry, error)
    return entry if partition == entry.partition else entry._replace(partition=partition)


def _decode(raw: inbox.Delivered) -> InboxEntry | Rejection:
    try:
        if raw.cut:
            raise codec.too_large(raw.size, raw.largest_field.decode(errors="replace"))
        request = codec.decode_entry(raw.fields)
    except InvalidRequest as error:
        fingerprint = codec.digest(msgspec.msgpack.encode([raw.size, raw.fields]))
        entry = _entry(raw, codec.salvage_entry(raw.fields), fingerprint)
        return Rejection(entry, error)
    return _entry(raw, request, codec.fingerprint(request))


def _entry(raw: inbox.Delivered, request: Request, fingerprint: str) -> InboxEntry:
    if request.id is None:
        request = msgspec.structs.replace(request, id=raw.entry)
    return InboxEntry(raw.priority, raw.entry, request.id or "", request, fingerprint)
