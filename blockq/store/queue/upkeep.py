"""What an aggregator does besides sealing: reclaim blocks, expire requests, notice losses."""

from collections.abc import Mapping
from typing import NamedTuple

from blockq.protocol import codec
from blockq.protocol.errors import Code, InvalidRequest
from blockq.protocol.request import Request
from blockq.store.link import Link
from blockq.store.model_link import link_at
from blockq.store.queue.results import Ending, expiry, withdraw
from blockq.store.queue.script import script

_LOST = "the request was removed from Redis before an aggregator had read it"


class _Overdue(NamedTuple):
    id: str
    payload: bytes


class _Tended(NamedTuple):
    format: int
    tokenizer: str
    overdue: list[_Overdue]
    lost: list[str]  # trimmed off an inbox
    sampled: bool
    places: list[str]  # of all models


class Tended(NamedTuple):
    tokenizers: dict[str, str]  # the digest of each model's, by its place
    ended_any: bool


@script
def _tend(
    link: Link, name: str, format: int, max_backlog: int, tokenizer: str, sample: bool
) -> _Tended:
    """It also points out the requests that must be ended."""


@script
def leave(link: Link, aggregator: str) -> None:
    """So that another takes over its entries at once."""


def tend(link: Link, name: str, max_backlog: int, tokenizers_in_use: Mapping[str, str]) -> Tended:
    """The queue of every model."""

    def one(place: str, sample: bool) -> _Tended:
        own, in_use = link_at(link, place), tokenizers_in_use.get(place, "")
        found = _tend(own, name, codec.FORMAT, max_backlog, in_use, sample)
        codec.check_format(found.format)
        if found.overdue:
            withdraw(own, [_expired(*each) for each in found.overdue])
        if found.lost:
            endings = [Ending.failure(Request(id=each), Code.LOST, _LOST) for each in found.lost]
            withdraw(own, endings, only_lost=True)
        return found

    first = one("", False)
    found = {"": first} | {place: one(place, first.sampled) for place in first.places if place}
    tokenizers = {place: each.tokenizer for place, each in found.items()}
    return Tended(tokenizers, any(each.overdue or each.lost for each in found.values()))


def _expired(request_id: str, payload: bytes) -> Ending:
    try:
        request = codec.decode_sealed(payload).request
    except InvalidRequest as error:
        request = codec.salvage_sealed(request_id, payload)
        return Ending.failure(request, error.error_code, str(error), error.field)
    return Ending.failure(request, *expiry(request))
