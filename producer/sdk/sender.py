"""A producer's calls that return at once: send, look up, cancel."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from blockq.monitor.words import loading_words, start_command
from blockq.protocol import codec
from blockq.protocol.errors import BlockqError, Code, InvalidRequest, QueueFull, id_conflict
from blockq.protocol.fields import PRIORITIES, Priority
from blockq.protocol.request import Request, parse_request
from blockq.protocol.result import Result
from blockq.store import webhook_hosts
from blockq.store.keys import Keys
from blockq.store.link import Link
from blockq.store.queue import claims, inbox, results
from blockq.store.queue.models import read_catalog
from blockq.store.queue.named_prompts import unknown_prefix
from blockq.store.queue.results import Ending, Unsealed, Whereabouts
from blockq.store.queue.roster import LoadingWorker, loading_workers

log = logging.getLogger(__name__)

# One call to Redis carries at most this much, so that it holds up nobody else for long.
BATCH_REQUESTS = 1024
BATCH_BYTES = 4 << 20

_WARN_SECONDS = 60.0


class Outgoing(msgspec.Struct, frozen=True):
    """A valid request with its id, in the form in which it is sent.

    `caller` is a word of its own for a sender who may give up, and whose id others may use too.
    `cancel_sent` then ends the request only once all who have sent it have given up.
    """

    id: str
    request: Request
    packed: bytes
    caller: str = ""

    @classmethod
    def of(cls, fields: Mapping[Any, Any], caller: str = "") -> "Outgoing":
        """Raises InvalidRequest."""
        request = parse_request(fields)
        request_id = request.id or os.urandom(16).hex()
        request = msgspec.structs.replace(request, id=request_id)
        return cls(request_id, request, codec.encode_entry(request), caller)

    def with_priority(self, priority: Priority | None) -> "Outgoing":
        if priority is None or priority == self.request.priority:
            return self
        # msgspec knows a default by its identity, and the aggregator must get the same fingerprint.
        declared = PRIORITIES[PRIORITIES.index(priority)]
        request = msgspec.structs.replace(self.request, priority=declared)
        return Outgoing(self.id, request, codec.encode_entry(request), self.caller)


class Sender:
    """Every call is safe to repeat, and rides out a restart of Redis."""

    def __init__(self, link: Link, replicas: int = 0) -> None:
        self.link = link
        self.decode = codec.decode_result  # a server may leave parts of a large result encoded
        self.replicas = replicas
        self._warn_at = 0.0

    def send(self, requests: Sequence[Outgoing], seconds: float = 30.0) -> list[BlockqError | None]:
        """For each request, None if it is accepted, else an InvalidRequest or a QueueFull."""
        refusals: list[BlockqError | None] = []
        for batch in _batches(requests):
            try:
                refusals += self.link.retry(partial(self._submit, batch), seconds)
            except QueueFull as error:
                refusals += [error] * len(batch)
        return refusals

    def results(self, ids: Sequence[str]) -> list[Result | None]:
        """The results that are there now."""
        found = self.link.retry(lambda: results.read_results(self.link, ids, self.decode))
        return list(map(found.get, ids))

    def locate(self, ids: list[str]) -> Whereabouts:
        """It also warns if these wait in vain."""
        found = self.link.retry(lambda: results.locate(self.link, ids))
        if ids and found.absent_roles:
            self.warn(f"still waiting: {self.link.retry(partial(self.why_waiting, found))}")
        return found

    def why_waiting(self, found: Whereabouts) -> str:
        loading = loading_workers(self.link, found.partition)
        return absence(self.link.keys, found.partition, found.absent_roles, loading)

    def cancel(self, request_id: str) -> bool:
        """Whether this call ended the request."""
        return self.link.retry(lambda: self._cancel(request_id))

    def cancel_sent(self, requests: Sequence[Outgoing], seconds: float = 30.0) -> None:
        """Cancel many requests that are at hand, with no look-up."""
        for batch in _batches(requests):
            endings = [_cancellation(outgoing.request) for outgoing in batch]
            callers = [outgoing.caller for outgoing in batch]
            self.link.retry(partial(results.withdraw, self.link, endings, callers=callers), seconds)

    def recall(self, ids: list[str], priorities: Sequence[Priority], running_too: bool) -> set[str]:
        """Take back those of these priorities. Returns all that would have to be sent again."""
        gone = set[str]()
        for start in range(0, len(ids), BATCH_REQUESTS):
            some = ids[start : start + BATCH_REQUESTS]
            gone |= self.link.retry(
                partial(results.recall, self.link, some, priorities, running_too)
            )
        return gone

    def forget(self, ids: list[str], seconds: float = 30.0) -> None:
        """Delete the results of these ids. Unfinished requests are left alone."""
        for start in range(0, len(ids), BATCH_REQUESTS):
            some = ids[start : start + BATCH_REQUESTS]
            self.link.retry(partial(results.forget, self.link, some), seconds)

    def flush(self) -> None:
        def flush_all() -> None:
            for partition in read_catalog(self.link).partitions:
                claims.flush(self.link, partition)

        self.link.retry(flush_all)

    def warn(self, message: str) -> None:
        """Of a wait, at most once a minute."""
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARN_SECONDS
            log.warning("%s", message)

    def _submit(self, batch: Sequence[Outgoing]) -> list[BlockqError | None]:
        refused = webhook_hosts.refusals(self.link, [one.request for one in batch])
        sent = [one for at, one in enumerate(batch) if at not in refused]
        submissions = [inbox.Submission.of(one.request, one.packed, one.caller) for one in sent]
        with self.link.replicated(self.replicas):
            verdicts = map(_refusal, sent, inbox.submit(self.link, submissions))
        return [refused.get(at) or next(verdicts) for at in range(len(batch))]

    def _cancel(self, request_id: str) -> bool:
        found = results.find(self.link, request_id)
        if found.stage == "unknown":
            if unsealed := self._search_inboxes(request_id):
                return bool(results.withdraw(self.link, [unsealed[0]], [unsealed[1]]))
            found = results.find(self.link, request_id)  # it may have been sealed meanwhile
        if found.stage == "sealed":
            request = codec.salvage_sealed(request_id, found.payload)
        elif found.stage == "arrived":
            request = codec.salvage_entry(found.fields)
        else:
            return False
        return bool(results.withdraw(self.link, [_cancellation(request)]))

    def _search_inboxes(self, request_id: str) -> tuple[Ending, Unsealed] | None:
        """Nothing but the entry itself tells of a request that came by plain XADD."""
        wanted = request_id.encode()
        for priority, entry, flat in inbox.entries(self.link):
            if entry != request_id and not any(wanted in value for value in flat):
                continue
            try:
                request = codec.decode_entry(flat)
            except InvalidRequest:
                continue
            if (request.id or entry) == request_id:
                place = Unsealed(codec.fingerprint(request), priority, entry)
                return _cancellation(msgspec.structs.replace(request, id=request_id)), place
        return None


def absence(
    keys: Keys, partition: str, roles: list[str], loading: Sequence[LoadingWorker] = ()
) -> str:
    if loading and "worker" in roles:
        words = f"for queue {keys.label(partition)!r}, {loading_words(loading)}"
        others = [role for role in roles if role != "worker"]
        return f"{words}, and {absence(keys, partition, others)}" if others else words
    lacks = " and ".join(f"no {role}" for role in roles)
    commands = " and ".join(start_command(role, partition) for role in roles)
    return f"queue {keys.label(partition)!r} has {lacks}; start {commands}"


def _cancellation(request: Request) -> Ending:
    return Ending.failure(request, Code.CANCELLED, "the request was cancelled")


def _refusal(outgoing: Outgoing, verdict: inbox.Verdict) -> BlockqError | None:
    if verdict == "ok":
        return None
    if verdict == "id_conflict":
        return id_conflict(outgoing.id)
    if verdict == "unknown_prefix":
        return unknown_prefix(outgoing.request.prefix)
    if verdict == "over_share":
        return QueueFull(inbox.over_share(outgoing.request.tenant))
    return QueueFull("the queue is at its --max-backlog; send this again later")


def _batches(requests: Sequence[Outgoing]) -> Iterator[Sequence[Outgoing]]:
    start = size = 0
    for end, outgoing in enumerate(requests, 1):
        size += len(outgoing.packed)
        if end - start >= BATCH_REQUESTS or size >= BATCH_BYTES or end == len(requests):
            yield requests[start:end]
            start, size = end, 0
