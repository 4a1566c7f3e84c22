"""Results: reading them, and ending a request from outside its worker."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from redis import ResponseError

from blockq.protocol import codec
from blockq.protocol.catalog import DEFAULT_PARTITION
from blockq.protocol.errors import Code
from blockq.protocol.fields import Priority
from blockq.protocol.request import Request
from blockq.protocol.result import Result, error_result
from blockq.store.keys import BEFORE_RESULT, RESULT_ENTRY, EntryId, entry_id
from blockq.store.link import Link
from blockq.store.queue.script import EntryFields, Id, script

Entries = list[tuple[EntryId, codec.Flat]]

_RESULT, _BEFORE_RESULT = b"%d-%d" % RESULT_ENTRY, b"%d-%d" % BEFORE_RESULT


class Ending(msgspec.Struct, gc=False):
    """A result, as the scripts write it."""

    id: Id
    status: str
    ttl_ms: int
    webhook: str
    tenant: str  # who pays for its webhook
    fields: EntryFields

    @classmethod
    def of(cls, request: Request, result: Result) -> "Ending":
        ttl_ms = math.ceil(request.ttl * 1000)
        fields = codec.encode_result(result, request.encoding_format or "bytes")
        return cls(result.id, result.status, ttl_ms, request.webhook or "", request.tenant, fields)

    @classmethod
    def failure(
        cls, request: Request, error_code: str, error: str, field: str | None = None
    ) -> "Ending":
        result = error_result(request.id or "", error_code, error, request.metadata, field)
        return cls.of(request, result)


def expiry(request: Request) -> tuple[str, str]:
    """The code and the message."""
    return Code.EXPIRED, f"not done within its timeout of {request.timeout:g} s"


def read_entries(
    link: Link, after: Mapping[str, EntryId], count: int, block_ms: int = 0
) -> dict[str, Entries]:
    """The pieces and results of these requests that follow the given places, in one call."""
    found, starts = {}, [b"%d-%d" % place for place in after.values()]
    for request_id, raw in _read(link, after, starts, count, block_ms):
        entries = [(entry_id(entry), flat) for entry, flat in raw]
        if entries := [entry for entry in entries if entry[0] <= RESULT_ENTRY]:
            found[request_id] = entries
        else:  # somebody else has written to it
            locate(link, [request_id])
    return found


def read_results(
    link: Link, ids: Sequence[str], decode: Callable[[codec.Flat], Result] = codec.decode_result
) -> dict[str, Result]:
    """Those that are there now."""
    found = {}
    for request_id, ((entry, flat),) in _read(link, ids, [_BEFORE_RESULT] * len(ids), 1):
        if entry == _RESULT:
            found[request_id] = decode(flat)
        elif entry_id(entry) > RESULT_ENTRY:
            locate(link, [request_id])
    return found


def _read(
    link: Link, ids: Collection[str], starts: list[bytes], count: int, block_ms: int = 0
) -> Iterable[tuple[str, list[Any]]]:
    """Each id that has entries, with those."""
    if not ids:
        return ()
    options = ("COUNT", count, "BLOCK", block_ms) if block_ms else ("COUNT", count)
    try:
        reply = link.call("XREAD", *options, "STREAMS", *link.keys.outs(ids), *starts)
    except ResponseError as error:
        if "WRONGTYPE" not in str(error):
            raise
        locate(link, list(ids))  # which clears such keys
        return _read(link, ids, starts, count, block_ms)
    prefix = len(link.keys.out(""))
    return ((key.decode()[prefix:], entries) for key, entries in reply or ())


class Whereabouts(NamedTuple):
    missing: list[str]
    now_ms: int
    oldest_unsealed_ms: int  # later than `now_ms` if the inboxes are empty
    workers: int
    aggregators: int
    all_taken: bool  # the workers have all the work there is
    partition: str  # whose `workers` these are
    waited_in: list[str]  # the partitions to ask; none while only the default one has work

    @property
    def absent_roles(self) -> list[str]:
        return ["worker"] * (not self.workers) + ["aggregator"] * (not self.aggregators)


class Found(NamedTuple):
    stage: Literal["arrived", "sealed", "finished", "unknown"]
    fields: list[Any]  # of its inbox entry, if it has arrived
    payload: bytes  # if it is sealed


def locate(link: Link, ids: list[str]) -> Whereabouts:
    """Which of these the queue does not know, and whether anybody is there to work on them.

    Of several partitions that they wait in, it names the one with the fewest workers.
    """
    found = _locate(link, DEFAULT_PARTITION, ids)
    each = [_locate(link, partition, []) for partition in set(found.waited_in)] or [found]
    fewest = min(each, key=lambda one: one.workers)
    all_taken = all(one.all_taken for one in each)
    return found._replace(workers=fewest.workers, all_taken=all_taken, partition=fewest.partition)


@script
def _locate(link: Link, partition: str, ids: list[Id]) -> Whereabouts:
    """It counts the workers of one partition."""


@script
def find(link: Link, id: Id) -> Found:
    """Where a request is, with its content if it is unfinished."""


Stage = Literal["waiting", "running", "finished", "unknown"]


class _Progress(NamedTuple):
    stage: Stage
    partition: str  # the one that can tell


def progress(link: Link, request_id: str) -> Stage:
    """A request is running once a worker holds its block."""
    stage, partition = _progress(link, DEFAULT_PARTITION, request_id)
    return stage if partition == DEFAULT_PARTITION else _progress(link, partition, request_id).stage


@script
def _progress(link: Link, partition: str, id: Id) -> _Progress:
    """It sees the claims of one partition."""


@script
def forget(link: Link, ids: list[Id]) -> None:
    """Delete results, so that their ids can be used again."""


class Unsealed(NamedTuple):
    fingerprint: str
    priority: Priority  # of its inbox
    entry: str


class _Withdrawn(NamedTuple):
    ended: list[str]
    elsewhere: list[str]  # the partitions that have the others


@script
def _withdraw(
    link: Link,
    partition: str,
    endings: list[Ending],
    hints: Sequence[Unsealed],
    only_lost: bool,
    callers: Sequence[str],
) -> _Withdrawn:
    """Those in the inboxes, and in the blocks of one partition."""


def withdraw(
    link: Link,
    endings: list[Ending],
    hints: Sequence[Unsealed] = (),
    only_lost: bool = False,
    callers: Sequence[str] = (),
) -> list[str]:
    """End requests from outside, wherever they are. Returns the ids that this call ended.

    A request that came by plain XADD and is still in an inbox must be pointed out in `hints`.
    With a caller at its place in `callers`, a request ends only if nobody else has sent it.
    """
    ended, elsewhere = _withdraw(link, DEFAULT_PARTITION, endings, hints, only_lost, callers)
    for partition in set(elsewhere):
        ended += _withdraw(link, partition, endings, hints, only_lost, callers).ended
    return ended


@script
def _recall(
    link: Link, partition: str, ids: list[Id], priorities: Sequence[Priority], running_too: bool
) -> _Withdrawn:
    """Those in the inboxes, and in the blocks of one partition."""


def recall(
    link: Link, ids: list[str], priorities: Sequence[Priority], running_too: bool
) -> set[str]:
    """Take requests of these priorities back with no result, as if they had never been sent.

    Returns those of `ids` that the queue does not have afterwards.
    """
    gone, elsewhere = _recall(link, DEFAULT_PARTITION, ids, priorities, running_too)
    for partition in set(elsewhere):
        gone += _recall(link, partition, ids, priorities, running_too).ended
    return set(gone)


class DueWebhook(NamedTuple):
    entry: str
    request_id: str
    url: str
    tenant: str  # empty in an entry of an earlier release


def due_webhooks(link: Link, block_ms: int) -> list[DueWebhook]:
    """Each comes again until `webhook_is_taken`."""
    reply = link.call("XREAD", "COUNT", 64, "BLOCK", block_ms, "STREAMS", link.keys["webhooks"], 0)
    due = []
    for entry, flat in reply[0][1] if reply else ():
        texts = [part.decode(errors="replace") for part in flat]
        fields = dict(zip(texts[::2], texts[1::2], strict=True))
        named = (fields.get(name, "") for name in ("id", "url", "tenant"))
        due.append(DueWebhook(entry.decode(), *named))
    return due


def webhook_is_taken(link: Link, webhook: DueWebhook) -> None:
    link.call("XDEL", link.keys["webhooks"], webhook.entry)
