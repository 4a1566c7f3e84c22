"""Encodes pieces and results, and commits them in few calls of bounded size."""

import logging
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from redis import ResponseError

from blockq.protocol import codec, limits
from blockq.protocol.errors import Code, Unavailable
from blockq.protocol.fields import Priority
from blockq.protocol.result import Piece, Result
from blockq.store.link import Link
from blockq.store.queue import claims
from blockq.store.queue.results import Ending
from blockq.store.queue.usage import count_results, counts
from blockq.worker.engine.contract import Embedded, Event, Failed, Finished, Scored, Streamed
from blockq.worker.engine.subprocesses import pickle_by_fields
from blockq.worker.holdings import Held

log = logging.getLogger(__name__)

_CALL_BYTES = 512 << 10  # every Redis takes this much: none of its limits can be under 1 MiB
_ENTRY_BYTES = 200  # what a call needs for a piece or a result, besides its id and its fields
_BYTES_A_TOKEN = 64 << 10  # of a result; they take about a millisecond to publish
_LARGE_TRIES = 3
_REFUSED = "which Redis refuses (see its proto-max-bulk-len and client-query-buffer-limit)"

pickle_by_fields(Streamed)
pickle_by_fields(Finished)


class Dropped(NamedTuple):
    """A request that the worker gives up with no result: it is no longer its own."""

    key: int


@dataclass(slots=True)
class _Commit:
    pieces: list[claims.NewPiece] = field(default_factory=list)
    streaming: list[int] = field(default_factory=list)  # the key of each piece's task
    results: list[claims.NewResult] = field(default_factory=list)
    ended: list[claims.Hold] = field(default_factory=list)
    done: dict[Priority, list[Result]] = field(default_factory=lambda: defaultdict(list))
    size: int = 0


class Committer:
    """Encodes events and commits them. It needs only its arguments, so a child can run it."""

    def __init__(self, link: Link, partition: str, stop: threading.Event | None = None) -> None:
        """It waits for a Redis that is away, until `stop` is set."""
        self._link, self._partition, self._stop = link, partition, stop
        self._held: dict[int, Held] = {}
        self._commit = _Commit()  # the next one
        self._aborts: set[int] = set()

    def __call__(
        self, new: list[Held], events: list[Event | Dropped], ended: list[claims.Hold]
    ) -> set[int]:
        """`ended` are the claims that these events end. Returns the keys of the tasks to abort."""
        self._held.update((held.key, held) for held in new)
        for event in events:
            self._add(event)
        self._commit.ended = ended
        self._flush()
        aborts, self._aborts = self._aborts, set()
        return aborts

    def _add(self, event: Event | Dropped) -> None:
        if isinstance(event, Streamed):
            self._stream(self._held[event.key], event.piece)
            return
        held = self._held.pop(event.key)
        if isinstance(event, Finished):
            log.debug("finished a request", extra={"request_id": held.id})
            self._finish(held, _result(held, event))
        elif isinstance(event, Embedded | Scored):
            self._finish(held, _pooled_result(held, event))
        elif isinstance(event, Failed):
            self._fail(held, event.error_code, event.error, event.field)

    def _stream(self, held: Held, piece: Piece) -> None:
        if held.streamed > limits.RESULT_BYTES:
            return  # it has its error
        held.pieces += 1
        fields = codec.encode_piece(piece)
        new = claims.NewPiece(held.id, held.hold.claim, held.pieces, fields)
        size = sum(map(len, fields))
        held.streamed += size
        if held.streamed > limits.RESULT_BYTES:
            self._too_large(held, f"its stream is over the limit of {limits.RESULT_BYTES} bytes")
        elif size <= _CALL_BYTES:
            commit = self._make_room(held, size)
            commit.pieces.append(new)
            commit.streaming.append(held.key)
        elif not self._send_large(_Commit([new], [held.key])):
            self._too_large(held, f"a piece of its stream has {size} bytes, {_REFUSED}")

    def _finish(self, held: Held, result: Result) -> None:
        # Encoding holds the GIL, so a hopeless result would keep the leases from being renewed.
        if result.choices and sum(len(c["text"]) for c in result.choices) > limits.RESULT_BYTES:
            self._too_large(held, f"its text is over the limit of {limits.RESULT_BYTES} bytes")
            return
        request, ending = held.request, Ending.of(held.request, result)
        size = sum(map(len, ending.fields))
        unused = request.charged_output - result.completion_tokens - size // _BYTES_A_TOKEN
        new = claims.NewResult(held.hold.claim, False, unused, ending)
        if size > limits.RESULT_BYTES:
            self._too_large(held, f"it has {size} bytes, and the limit is {limits.RESULT_BYTES}")
            return
        commit = self._make_room(held, size) if size <= _CALL_BYTES else _Commit()
        commit.results.append(new)
        commit.done[request.priority].append(result)
        if size > _CALL_BYTES and not self._send_large(commit):
            self._too_large(held, f"it has {size} bytes, {_REFUSED}")

    def _fail(self, held: Held, code: str, error: str, field: str | None = None) -> None:
        log.info("a request failed: %s", code, extra={"request_id": held.id})
        ending = Ending.failure(held.request, code, error, field)
        dead, unused = code == Code.WORKER_CRASHED, held.request.charged_output
        commit = self._make_room(held, sum(map(len, ending.fields)))
        commit.results.append(claims.NewResult(held.hold.claim, dead, unused, ending))

    def _too_large(self, held: Held, why: str) -> None:
        advice = "lower 'n', 'max_tokens', 'logprobs' or 'prompt_logprobs'"
        self._fail(held, Code.TOO_LARGE, f"the result is too large: {why}; {advice}")
        held.streamed = limits.RESULT_BYTES + 1
        self._aborts.add(held.key)

    def _make_room(self, held: Held, size: int) -> _Commit:
        size += 2 * len(held.id) + _ENTRY_BYTES
        if self._commit.size + size > _CALL_BYTES:
            self._flush()
        self._commit.size += size
        return self._commit

    def _flush(self) -> None:
        commit, self._commit = self._commit, _Commit()
        if commit.pieces or commit.results or commit.ended:
            self._link.retry_until_back(lambda: self._send(commit), stop=self._stop)

    def _send_large(self, commit: _Commit) -> bool:
        """False if Redis does not take so much.

        It then hangs up, as in an outage. An empty call tells the two apart.
        """
        self._flush()
        refusals = 0
        while refusals < _LARGE_TRIES:
            try:
                self._send(commit)
            except (Unavailable, ResponseError):
                refusals += 1
            else:
                return True
            try:
                self._send(_Commit())
            except Unavailable:
                refusals = 0
                self._link.retry_until_back(lambda: self._send(_Commit()), stop=self._stop)
        return False

    def _send(self, commit: _Commit) -> None:
        counters = Counter[str]()
        for priority, results in commit.done.items():
            count_results(counters, results, priority)
        given = commit.pieces, commit.results, commit.ended, counts(counters)
        refused = claims.commit(self._link, self._partition, *given)
        self._aborts.update(commit.streaming[position] for position in refused)


def connect_committer(url: str, queue: str, partition: str) -> Committer:
    return Committer(Link(url, queue), partition)


def _since_accepted(held: Held, moment: float) -> float:
    """In milliseconds, to a tenth."""
    return round((moment - held.accepted_at) * 10_000) / 10 if moment > held.accepted_at else 0.0


def _pooled_result(held: Held, event: Embedded | Scored) -> Result:
    output: dict[str, Any]
    if isinstance(event, Embedded):
        output = {"embedding": event.vector}
    else:
        best = max(event.scores, key=event.scores.__getitem__) if event.scores else ""
        output = {"score": event.score, "scores": event.scores, "text": best}
    return Result(
        id=held.id,
        status="done",
        prompt_tokens=event.prompt_tokens,
        truncated=event.truncated,
        queue_ms=_since_accepted(held, event.started_at),
        total_ms=_since_accepted(held, time.monotonic()),
        metadata=held.request.metadata,
        identity=held.identity,
        **output,
    )


def _result(held: Held, event: Finished) -> Result:
    first, made, thought = event.choices[0], 0, 0
    for choice in event.choices:
        made += choice["completion_tokens"]
        thought += choice.get("reasoning_tokens", 0)
    return Result(
        id=held.id,
        status="done",
        text=first["text"],
        finish_reason=first["finish_reason"],
        prompt_tokens=event.prompt_tokens,
        cached_tokens=event.cached_tokens,
        completion_tokens=made,
        queue_ms=_since_accepted(held, event.started_at),
        first_token_ms=_since_accepted(held, event.first_token_at),
        total_ms=_since_accepted(held, time.monotonic()),
        metadata=held.request.metadata,
        choices=event.choices if held.request.n > 1 else None,
        logprobs=first.get("logprobs"),
        scores=event.scores,
        reasoning=first.get("reasoning"),
        reasoning_tokens=thought or None,
        tool_calls=first.get("tool_calls"),
        prompt_logprobs=event.prompt_logprobs,
        identity=held.identity,
    )
