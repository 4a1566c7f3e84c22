"""What a runner is asked to do with its job store: put parts in, give them out, and delete them."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from blockq.store.kept.parts import KeptKeys, Parts
from blockq.store.link import Link
from blockq.store.queue.script import Key, script

_MOVE_MS = 5000  # after which another runner may move the same part
_RETRY_MS = 500
_PASSING_MS = 60_000  # for which a wish or its answer stays, if nobody takes it
_PART, _TROUBLE = b"+", b"-"


class Move(NamedTuple):
    job_id: str
    name: str
    part: bytes


class Wish(NamedTuple):
    """A client's, for a part."""

    token: str  # of the key for the answer
    job_id: str
    name: str

    @classmethod
    def new(cls, job_id: str, name: str) -> "Wish":
        return cls(os.urandom(12).hex(), job_id, name)


class Answer(NamedTuple):
    part: bytes | None = None
    trouble: str = ""


@script
def _take_kept(
    link: Link, job: KeptKeys, stores: list[str], store_name: str, ms: int
) -> list[bytes]:
    """The name and content of a part to move, if the job is for one of these stores, or for any."""


@script
def _settle_kept(link: Link, job: KeptKeys, store: str, name: str, trouble: str, ms: int) -> None:
    """The part lies in the store, or else `trouble` says why not."""


@script
def _pass_on(link: Link, key: Key, command: str, arguments: list[Any], ms: int) -> None:
    """Write to a key that expires. It works on a full server, so that results can be fetched."""


def announce(link: Link, stores: Sequence[str]) -> None:
    """That a runner has these stores. Call it every second."""
    for store in stores:
        _pass_on(link, link.keys[f"kept:served:{store}"], "SET", [1], _MOVE_MS)


def is_served(link: Link, store: str) -> bool:
    return bool(link.call("EXISTS", link.keys[f"kept:served:{store}"]))


def next_move(link: Link, stores: Sequence[str], store_name: str) -> Move | None:
    """Jobs take turns, a part each. One with no store yet gets the first of `stores`."""
    due = link.call("ZRANGEBYSCORE", link.keys["kept:unmoved"], 0, link.now_ms())
    for job_id in map(bytes.decode, due):
        if found := _take_kept(link, KeptKeys.of(link, job_id), [*stores], store_name, _MOVE_MS):
            return Move(job_id, found[0].decode(), found[1])
    return None


def settle_move(link: Link, move: Move, store: str, trouble: str = "") -> None:
    pause = _RETRY_MS if trouble else 0
    _settle_kept(link, KeptKeys.of(link, move.job_id), store, move.name, trouble, pause)


def removed_jobs(link: Link, stores: Sequence[str]) -> list[str]:
    """Those whose parts are still to be deleted from these stores."""
    flat = link.call("HGETALL", link.keys["kept:removed"])
    pairs = zip(flat[::2], flat[1::2], strict=True)
    return [job_id.decode() for job_id, store in pairs if store.decode() in stores]


def is_deleted(parts: Parts) -> bool:
    return not parts.link.call("HEXISTS", parts.keys.removed, parts.id)


def note_deleted(link: Link, job_id: str) -> None:
    link.call("HDEL", link.keys["kept:removed"], job_id)


def ask(link: Link, store: str, wish: Wish) -> None:
    """Safe to repeat, for the case that a runner was killed with the wish in hand."""
    entry = ["NX", link.now_ms(), " ".join(wish)]
    _pass_on(link, link.keys[f"kept:wishes:{store}"], "ZADD", entry, _PASSING_MS)


def next_wish(link: Link, stores: Sequence[str], seconds: float) -> Wish | None:
    found = link.call("BZPOPMIN", *(link.keys[f"kept:wishes:{each}"] for each in stores), seconds)
    return Wish(*found[1].decode().split(" ")) if found else None


def grant(link: Link, wish: Wish, answer: Answer) -> None:
    message = _TROUBLE + answer.trouble.encode() if answer.part is None else _PART + answer.part
    _pass_on(link, link.keys[f"kept:answer:{wish.token}"], "RPUSH", [message], _PASSING_MS)


def await_answer(link: Link, wish: Wish, seconds: float) -> Answer:
    """Empty if none has come."""
    if not (found := link.call("BLPOP", link.keys[f"kept:answer:{wish.token}"], seconds)):
        return Answer()
    mark, rest = found[1][:1], found[1][1:]
    return Answer(rest) if mark == _PART else Answer(trouble=rest.decode())
