"""Reads the inboxes, and tells good requests from bad."""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent import futures

import msgspec

from blockq.aggregator.measure import PromptSizer
from blockq.aggregator.read_ahead import LARGE_BYTES, ReadAhead
from blockq.protocol import codec
from blockq.protocol.catalog import DEFAULT_PARTITION, Catalog
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.fields import Priority
from blockq.protocol.request import Request
from blockq.store import webhook_hosts
from blockq.store.link import Link
from blockq.store.queue import inbox
from blockq.store.queue.delivered import with_fields
from blockq.store.queue.models import catalog_of
from blockq.store.queue.named_prompts import NamedPrompts, Versions, unknown_prefix
from blockq.store.queue.roster import live_aggregators, published_tokenizer

# Small reads, so that an interactive request does not wait while a whole buffer is tokenized.
_READ_ENTRIES, _READ_BYTES = 256, 256 << 10
_SLOW_READ_SECONDS, _SLOW_ENTRY_SECONDS = 0.02, 0.005
_BEHIND_SECONDS = 0.25


class Arrival(msgspec.Struct):
    """An inbox entry. Each step of a read fills in its own fields, or gives it an error."""

    inbox: Priority
    entry: str
    request_id: str
    request: Request
    fingerprint: str
    error: InvalidRequest | None = None
    partition: str = DEFAULT_PARTITION
    prefix: str | None = None  # the text of its named prompt
    prefix_digest: str = ""
    length: int = 0
    head: bytes = b""
    payload: bytes = b""
    check_ms: int = 0  # if it was slow to check. Its tenant is charged a token for each

    @property
    def accepted_ms(self) -> int:
        return min(int(self.entry.partition("-")[0]), 2**53)


_Checked = tuple[list[Arrival], float]  # with the seconds that it took


class Inbox:
    def __init__(self, link: Link, consumer: str) -> None:
        self.partitions: Sequence[str] = []  # those that a read asks about
        self.idle_partitions = set[str]()  # as of the last read
        self._link, self._consumer = link, consumer
        self._named = NamedPrompts(link)
        self._sizers = defaultdict[str, PromptSizer](PromptSizer)  # by partition
        self._tails: list[str] = []
        self._catalog = catalog_of([])
        self._ahead = ReadAhead()
        self._thread = futures.ThreadPoolExecutor(1, "check")
        self._aside: futures.Future[_Checked] | None = None  # a large entry, which others overtake
        self._took_none = False
        self._more_since = 0.0  # when reads began to leave entries behind, if the last one did
        self._alone, self._count_at = True, 0.0
        self._was_slow = False  # the last read
        self._slow_seconds = 0.0  # of the reads since the caller held nothing

    @property
    def tokenizers(self) -> dict[str, str]:
        """The digests of those in use, by partition."""
        return {at: sizer.digest for at, sizer in self._sizers.items() if sizer.digest}

    def read(self, most: int, holding_nothing: bool) -> list[Arrival]:
        if holding_nothing:
            self._slow_seconds = 0.0
        entries = self._next_entries(min(most, _READ_ENTRIES), holding_nothing)
        if entries and entries[0].size > LARGE_BYTES:
            self._aside = self._thread.submit(_checked, entries, self._catalog)
            entries = []
        if not entries and self._aside and futures.wait([self._aside], _SLOW_READ_SECONDS).done:
            (arrivals, seconds), self._aside = self._aside.result(), None
        else:
            arrivals, seconds = _checked(entries, self._catalog)
        self._took_none, began = not arrivals, time.monotonic()
        for step in (self._check_webhooks, self._find_prefixes, self._measure):
            step([arrival for arrival in arrivals if not arrival.error])
        seconds += time.monotonic() - began
        self._was_slow = seconds > max(_SLOW_READ_SECONDS, _SLOW_ENTRY_SECONDS * len(arrivals))
        if self._was_slow:
            self._slow_seconds += seconds
            total = sum(len(arrival.payload) for arrival in arrivals) or 1
            for arrival in arrivals:
                arrival.check_ms = round(1000 * seconds * len(arrival.payload) / total)
        return arrivals

    @property
    def has_more(self) -> bool:
        """Whether a buffer should wait for what is yet to be read. Not long, if that is slow."""
        coming = self._more_since or (self._ahead and not self._took_none)
        return bool(coming) and self._slow_seconds < _BEHIND_SECONDS

    @property
    def has_read_ahead(self) -> bool:
        return bool(self._ahead or self._aside)

    def forget(self) -> None:
        """What was read ahead."""
        self._ahead, self._aside = ReadAhead(), None

    def wait(self, milliseconds: int) -> None:
        """After a read that found nothing: block until there may be more."""
        inbox.wait(self._link, self._tails, milliseconds)

    def _next_entries(self, most: int, holding_nothing: bool) -> list[inbox.Delivered]:
        """In the order of the inboxes, unless this process has fallen behind them."""
        if not (self.has_read_ahead or self._is_behind()):
            entries = self._collect(most, holding_nothing)
            if all(each.size <= LARGE_BYTES for each in entries):
                return entries
            self._ahead.add(entries)
        elif self._aside and self._aside.done():
            return []
        else:
            self._read_ahead(holding_nothing)
        most_bytes = LARGE_BYTES if self._was_slow else _READ_BYTES
        entries = self._ahead.take(most, most_bytes, not self._was_slow, bool(self._aside))
        return with_fields(self._link, entries)

    def _read_ahead(self, holding_nothing: bool) -> None:
        """As far as it is behind, or else once, for the tenants who have come meanwhile."""
        until = time.monotonic() + _BEHIND_SECONDS
        while not self._ahead.is_full:
            unheld = holding_nothing and not self.has_read_ahead
            self._ahead.add(self._collect(_READ_ENTRIES, unheld))
            if time.monotonic() > until or not self._is_behind():
                return

    def _is_behind(self) -> bool:
        """Several aggregators share a flood of ordinary requests, and so keep its order."""
        if not self._more_since or self._was_slow or self._aside:
            return bool(self._more_since)
        if (now := time.monotonic()) - self._more_since < 2 * _BEHIND_SECONDS:
            return False
        if now >= self._count_at:
            self._alone, self._count_at = len(live_aggregators(self._link)) == 1, now + 1
        return self._alone

    def _collect(self, most: int, holding_nothing: bool) -> list[inbox.Delivered]:
        bounds = most, _READ_BYTES
        found = inbox.collect(self._link, self._consumer, *bounds, holding_nothing, self.partitions)
        self._tails = found.tails
        self._more_since = (self._more_since or time.monotonic()) if found.more else 0.0
        states = dict(zip(self.partitions, found.partitions, strict=True))
        self.idle_partitions = {at for at, state in states.items() if state.worker_is_idle}
        for partition, state in states.items():
            self._use_tokenizer(partition, state.tokenizer)
        if found.entries:  # they may be for a model that has only just come
            self._catalog = catalog_of(found.models)
            self.partitions = self._catalog.partitions
        return found.entries

    def _use_tokenizer(self, partition: str, digest: str) -> None:
        if digest != self._sizers[partition].digest:
            packed = published_tokenizer(self._link, partition)
            if digest == (codec.digest(packed) if packed else ""):
                self._sizers[partition] = PromptSizer(digest, packed)

    def _check_webhooks(self, arrivals: Sequence[Arrival]) -> None:
        refused = webhook_hosts.refusals(self._link, [arrival.request for arrival in arrivals])
        for at, error in refused.items():
            arrivals[at].error = error
            # The error must not go to that host either.
            arrivals[at].request = msgspec.structs.replace(arrivals[at].request, webhook=None)

    def _find_prefixes(self, arrivals: Sequence[Arrival]) -> None:
        named = [(each, each.request.prefix) for each in arrivals if each.request.prefix]
        if not named:
            return
        versions = Versions(self._link, {name for _, name in named})
        for arrival, name in named:
            try:
                if not (digest := versions.digest(name, arrival.inbox, arrival.entry)):
                    raise unknown_prefix(name)
                arrival.prefix, arrival.prefix_digest = self._named.text(digest), digest
            except InvalidRequest as error:
                arrival.error = error

    def _measure(self, arrivals: Sequence[Arrival]) -> None:
        for partition in {arrival.partition for arrival in arrivals}:
            sizer = self._sizers[partition]
            own = [arrival for arrival in arrivals if arrival.partition == partition]
            sizes = sizer.measure([each.request for each in own], [each.prefix for each in own])
            for arrival, size in zip(own, sizes, strict=True):
                arrival.length, arrival.head, tokens = size.length, size.head, size.tokens
                digests = arrival.prefix_digest, sizer.digest if tokens else ""
                sealed = codec.Sealed(
                    codec.FORMAT, arrival.request, arrival.accepted_ms, *digests, tokens
                )
                arrival.payload = codec.encode_sealed(sealed)


def _checked(entries: list[inbox.Delivered], catalog: Catalog) -> _Checked:
    began = time.monotonic()
    return [_arrival(raw, catalog) for raw in entries], time.monotonic() - began


def _arrival(raw: inbox.Delivered, catalog: Catalog) -> Arrival:
    try:
        if raw.cut:
            raise codec.too_large(raw.size, raw.largest_field.decode(errors="replace"))
        request = codec.decode_entry(raw.fields)
    except InvalidRequest as error:
        fingerprint = codec.digest(msgspec.msgpack.encode([raw.size, raw.fields]))
        return _with_id(raw, codec.salvage_entry(raw.fields), fingerprint, error)
    arrival = _with_id(raw, request, codec.fingerprint(request))
    try:
        arrival.partition = catalog.partition_for(request)
    except InvalidRequest as error:
        arrival.error = error
    return arrival


def _with_id(
    raw: inbox.Delivered, request: Request, fingerprint: str, error: InvalidRequest | None = None
) -> Arrival:
    if request.id is None:
        request = msgspec.structs.replace(request, id=raw.entry)
    return Arrival(raw.priority, raw.entry, request.id or "", request, fingerprint, error)
