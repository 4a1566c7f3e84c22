"""The further requests of rows that are under way: their next steps, and their next tries."""

from collections import deque

from blockq.producer.job.plan import Departure
from blockq.producer.job.sorting.likeness import answer_key, copy_of
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol.request import Request
from blockq.protocol.result import Result

_REMEMBERED, _REMEMBERED_TOKENS = 1024, 1024  # results, and the most tokens of one

RowResult = tuple[int, Result]  # with its row's number


class Followers:
    """They are numbered downwards from -1, since a row's first request has the row's number.

    One that must have the answer of another, in flight or lately finished, is not sent.
    """

    def __init__(self) -> None:
        self.waiting = deque[Departure]()
        self.bytes = 0  # of those that wait
        self._last_number = 0
        self._sent_for: dict[int, tuple[int, str]] = {}  # its row, and its `answer_key`
        self._copies: dict[str, list[tuple[int, Request]]] = {}
        self._remembered: dict[str, Result] = {}

    def add(self, row: int, outgoing: Outgoing) -> list[RowResult]:
        """Returns its result, if that is known."""
        key = answer_key(outgoing.request)
        if known := self._remembered.pop(key, None):
            self._remembered[key] = known
            return [(row, copy_of(known, outgoing.request))]
        if key in self._copies:
            self._copies[key].append((row, outgoing.request))
            return []
        if key:
            self._copies[key] = []
        self._last_number -= 1
        self._sent_for[self._last_number] = row, key
        self.waiting.append(Departure(self._last_number, outgoing, False))
        self.bytes += len(outgoing.packed)
        return []

    def take(self, most: int, most_bytes: int) -> list[Departure]:
        taken, before = list[Departure](), self.bytes
        while self.waiting and len(taken) < most and before - self.bytes < most_bytes:
            taken.append(self.waiting.popleft())
            self.bytes -= len(taken[-1].outgoing.packed)
        return taken

    def land(self, number: int, result: Result) -> list[RowResult]:
        row, key = self._sent_for.pop(number)
        small = result.completion_tokens <= _REMEMBERED_TOKENS
        if key and result.status == "done" and small and not _has_logprobs(result):
            self._remembered[key] = result
            if len(self._remembered) > _REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
        copies = self._copies.pop(key, ())
        return [(row, result), *((other, copy_of(result, request)) for other, request in copies)]


def _has_logprobs(result: Result) -> bool:
    return bool(result.logprobs or result.prompt_logprobs)
