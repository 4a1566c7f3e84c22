"""Gets a kept job's parts with nothing but Redis: a runner passes on those in its store."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from blockq.protocol.errors import SetupError
from blockq.store.kept import transfer
from blockq.store.kept.parts import Ledger, Parts
from blockq.store.kept.transfer import Wish

log = logging.getLogger(__name__)

_AHEAD = 4  # parts that are on their way at a time
_WAIT_SECONDS, _QUIET_SECONDS, _ASK_SECONDS = 0.25, 1.5, 4.0
_PATIENCE_SECONDS = 20.0

# Is told again and again why a part has not come, and for how many seconds. It may raise.
Waiting = Callable[[str, float], None]


def fetch(parts: Parts, names: Iterable[str], waiting: Waiting) -> Iterator[bytes]:
    """In their order."""
    coming = deque[bytes | Wish]()
    for name in names:
        staged = parts.link.retry(partial(parts.staged, name))
        coming.append(staged or _ask(parts, Wish.new(parts.id, name)))
        if len(coming) >= _AHEAD:
            yield _arrived(parts, coming.popleft(), waiting)
    yield from (_arrived(parts, each, waiting) for each in coming)


def for_a_while() -> Waiting:
    """For a person, who is told once, and is not kept waiting for ever."""
    told = set[str]()

    def waiting(problem: str, seconds: float) -> None:
        if seconds >= _PATIENCE_SECONDS:
            raise SetupError(f"cannot get the job: {problem}")
        if not told:
            told.add(problem)
            log.warning("waiting: %s", problem)

    return waiting


def why_no_part_moves(parts: Parts, ledger: Ledger) -> str:
    if not ledger.store:
        return ledger.trouble or "no runner has a job store: start `blockq jobs --job-store FOLDER`"
    if not transfer.is_served(parts.link, ledger.store):
        absent = f"no runner has its job store, {ledger.store_name}"
        return f"{absent}: start `blockq jobs` with that as --job-store"
    return ledger.trouble or f"the job store {ledger.store_name} is slow to answer"


def _ask(parts: Parts, wish: Wish) -> Wish:
    parts.link.retry(lambda: transfer.ask(parts.link, _ledger(parts).store, wish))
    return wish


def _arrived(parts: Parts, wish: bytes | Wish, waiting: Waiting) -> bytes:
    if isinstance(wish, bytes):
        return wish
    link, trouble = parts.link, ""
    began = asked_at = time.monotonic()
    while True:
        answer = link.retry(lambda: transfer.await_answer(link, wish, _WAIT_SECONDS))
        if answer.part is not None:
            return answer.part
        now, trouble = time.monotonic(), answer.trouble or trouble
        if trouble or now - began >= _QUIET_SECONDS:
            problem = trouble or link.retry(lambda: why_no_part_moves(parts, _ledger(parts)))
            waiting(problem, now - began)
        if now - asked_at >= (2 * _WAIT_SECONDS if trouble else _ASK_SECONDS):
            asked_at = now
            _ask(parts, wish)


def _ledger(parts: Parts) -> Ledger:
    if not (ledger := parts.ledger()):
        raise SetupError("the job has been removed")
    return ledger
