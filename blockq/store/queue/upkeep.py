"""What an aggregator does besides sealing: reclaim blocks, expire requests, notice losses."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from blockq.protocol import codec
from blockq.protocol.errors import Code, InvalidRequest
from blockq.protocol.request import Request
from blockq.store.link import Link
from blockq.store.queue.models import catalog_of
from blockq.store.queue.results import Ending, expiry, withdraw
from blockq.store.queue.script import script

_LOST = "the request was removed from Redis before an aggregator had read it"


class _Overdue(NamedTuple):
    id: str
    payload: bytes


class _Chores(NamedTuple):
    format: int
    lost: list[str]  # trimmed off an inbox
    sample_is_due: bool
    models: list[Any]  # for `catalog_of`


class Tended(NamedTuple):
    partitions: list[str]
    ended_any: bool


@script
def _tend(link: Link, name: str, format: int) -> _Chores:
    """What all partitions share."""


@script
def _tend_partition(
    link: Link, partition: str, max_backlog: int, tokenizer: str, sample: bool
) -> list[_Overdue]:
    """Returns the requests that must be ended."""


@script
def leave(link: Link, aggregator: str) -> None:
    """So that another takes over its entries at once."""


def tend(link: Link, name: str, max_backlog: int, tokenizers_in_use: Mapping[str, str]) -> Tended:
    """The tokenizers are digests, by partition."""
    chores = _tend(link, name, codec.FORMAT)
    codec.check_format(chores.format)
    if chores.lost:
        endings = [Ending.failure(Request(id=each), Code.LOST, _LOST) for each in chores.lost]
        withdraw(link, endings, only_lost=True)
    partitions, ended_any = catalog_of(chores.models).partitions, bool(chores.lost)
    for partition in partitions:
        tokenizer = tokenizers_in_use.get(partition, "")
        if late := _tend_partition(link, partition, max_backlog, tokenizer, chores.sample_is_due):
            withdraw(link, [_expired(*each) for each in late])
            ended_any = True
    return Tended(partitions, ended_any)


def _expired(request_id: str, payload: bytes) -> Ending:
    try:
        request = codec.decode_sealed(payload).request
    except InvalidRequest as error:
        request = codec.salvage_sealed(request_id, payload)
        return Ending.failure(request, error.error_code, str(error), error.field)
    return Ending.failure(request, *expiry(request))
