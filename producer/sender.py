"""A producer's calls that return at once: send, look up, cancel."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
from redis import ResponseError

from blockq import codec
from blockq.errors import BlockqError, Code, InvalidRequest, QueueFull, Unavailable, id_conflict
from blockq.request import PRIORITIES, Request, parse_request
from blockq.result import Result
from blockq.settings.queue import AggregatorSettings
from blockq.store.endings import Withdrawal, failure, withdraw
from blockq.store.link import Link
from blockq.store.prompts import unknown_prefix
from blockq.store.script import Script

_SUBMIT, _FIND, _FLUSH, _FORGET = map(Script, ("submit", "find", "flush", "forget"))
_LOCATE = Script("locate")

# One call to Redis carries at most this much, so that it holds up nobody else for long.
BATCH_REQUESTS = 1024
BATCH_BYTES = 4 << 20


class Outgoing(msgspec.Struct, frozen=True):
    """A valid request with its id, in the form in which it is sent."""

    id: str
    request: Request
    packed: bytes

    @classmethod
    def of(cls, fields: Mapping[Any, Any]) -> "Outgoing":
        """Raises InvalidRequest."""
        request = parse_request(fields)
        request_id = request.id or os.urandom(16).hex()
        request = msgspec.structs.replace(request, id=request_id)
        return cls(request_id, request, codec.encode_entry(request))


class Whereabouts(msgspec.Struct, frozen=True):
    exists: list[bool]
    now_ms: int
    oldest_unsealed_ms: int  # later than `now_ms` if the inboxes are empty
    absent_roles: list[str]


class Sender:
    """Every call is safe to repeat, and rides out a restart of Redis."""

    def __init__(self, link: Link, replicas: int = 0) -> None:
        self.link = link
        self._replicas = replicas

    def send(self, requests: Sequence[Outgoing]) -> list[BlockqError | None]:
        """For each request, None if it is accepted, else an InvalidRequest or a QueueFull."""
        refusals: list[BlockqError | None] = []
        for batch in _batches(requests):
            try:
                refusals += self._send(batch)
            except QueueFull as error:
                refusals += [error] * len(batch)
        return refusals

    def results(self, ids: Sequence[str]) -> list[Result | None]:
        """The results that are there now."""
        keys = [self.link.keys.out(request_id) for request_id in ids]
        if not keys:
            return []
        command = ("XREAD", "COUNT", 1, "STREAMS", *keys, *["999"] * len(keys))
        try:
            reply = self.link.insist(lambda: self.link.call(*command))
        except ResponseError:  # a key of the wrong type, which `locate` clears
            self.link.insist(lambda: self.locate(ids))
            reply = self.link.insist(lambda: self.link.call(*command))
        found = {
            key.decode(): codec.decode_result(fields)
            for key, ((entry, fields),) in reply or ()
            if entry == b"1000-0"
        }
        return [found.get(key) for key in keys]

    def locate(self, ids: Sequence[str]) -> Whereabouts:
        """One try only, unlike the other calls."""
        keys = [self.link.keys.out(request_id) for request_id in ids]
        exists, now, oldest, *live = self.link.run(_LOCATE, [len(ids), *ids], keys)
        absent = [
            role for role, count in zip(("worker", "aggregator"), live, strict=True) if not count
        ]
        return Whereabouts([bool(flag) for flag in exists], now, oldest, absent)

    def cancel(self, request_id: str) -> bool:
        """Whether this call ended the request."""

        def attempt() -> bool:
            # It may be sealed while the inbox is searched, hence the second look.
            for search in (True, False):
                stage, content = self.link.run(
                    _FIND, [request_id], [self.link.keys.out(request_id)]
                )
                if stage == b"finished":
                    return False
                if stage == b"sealed":
                    found = _cancellation(codec.decode_sealed(content).request)
                elif stage == b"arrived":
                    found = _cancellation(codec.salvage_entry(content))
                elif search and (unsealed := self._search_inboxes(request_id)):
                    found = unsealed
                else:
                    continue
                return withdraw(self.link, [found])[0]
            return False

        return self.link.insist(attempt)

    def cancel_sent(self, requests: Sequence[Outgoing], seconds: float = 30.0) -> None:
        """Cancel many requests that are at hand, with no look-up."""
        for batch in _batches(requests):
            withdrawals = [_cancellation(outgoing.request) for outgoing in batch]
            self.link.insist(partial(withdraw, self.link, withdrawals), seconds)

    def forget(self, ids: Sequence[str]) -> None:
        """Delete the results of these ids. Unfinished requests are left alone."""
        keys = [self.link.keys.out(request_id) for request_id in ids]
        self.link.insist(lambda: self.link.run(_FORGET, [], keys))

    def flush(self) -> None:
        self.link.insist(lambda: self.link.run(_FLUSH))

    def _send(self, batch: Sequence[Outgoing]) -> list[BlockqError | None]:
        args: list[Any] = [AggregatorSettings.max_backlog, codec.PACKED_FIELD, len(batch)]
        for outgoing in batch:
            request = outgoing.request
            args += outgoing.id, codec.fingerprint(request), PRIORITIES.index(request.priority) + 1
            args += request.prefix or "", outgoing.packed
        keys = [self.link.keys.out(outgoing.id) for outgoing in batch]

        def attempt() -> list[bytes]:
            replies: list[bytes] = self.link.run(_SUBMIT, args, keys)
            if self._replicas:
                self._wait_for_replicas()
            return replies

        replies = self.link.insist(attempt)
        return [_refusal(*pair) for pair in zip(batch, replies, strict=True)]

    def _wait_for_replicas(self) -> None:
        # WAIT covers its own connection's writes, so it follows one; replication keeps the order.
        write = ("HINCRBY", self.link.keys["meta"], "replica_waits", 1)
        _, count = self.link.pipeline([write, ("WAIT", self._replicas, 2000)])
        if count < self._replicas:
            raise Unavailable(f"{count} of {self._replicas} replicas confirmed the request")

    def _search_inboxes(self, request_id: str) -> Withdrawal | None:
        """Nothing but the entry itself tells of a request that came by plain XADD."""
        wanted = request_id.encode()
        for number, inbox in enumerate(self.link.keys.inboxes, 1):
            for entry, flat in self._entries(inbox):
                if entry != wanted and not any(wanted in value for value in flat):
                    continue
                try:
                    request = codec.decode_entry(flat)
                except InvalidRequest:
                    continue
                if (request.id or entry.decode()) == request_id:
                    found = _cancellation(msgspec.structs.replace(request, id=request_id))
                    return found._replace(unsealed=(codec.fingerprint(request), number, entry))
        return None

    def _entries(self, stream: bytes) -> Iterator[tuple[bytes, codec.Flat]]:
        start = b"-"
        while page := self.link.call("XRANGE", stream, start, "+", "COUNT", 500):
            yield from page
            start = b"(" + page[-1][0]


def _cancellation(request: Request) -> Withdrawal:
    return Withdrawal(request, failure(request, Code.CANCELLED, "the request was cancelled"))


def _refusal(outgoing: Outgoing, reply: bytes) -> BlockqError | None:
    if reply == b"ok":
        return None
    if reply == b"id_conflict":
        return id_conflict(outgoing.id)
    if reply == b"unknown_prefix":
        return unknown_prefix(outgoing.request.prefix)
    return QueueFull("the queue is at its --max-backlog; send this again later")


def _batches(requests: Sequence[Outgoing]) -> Iterator[Sequence[Outgoing]]:
    start = size = 0
    for end, outgoing in enumerate(requests, 1):
        size += len(outgoing.packed)
        if end - start >= BATCH_REQUESTS or size >= BATCH_BYTES or end == len(requests):
            yield requests[start:end]
            start, size = end, 0
