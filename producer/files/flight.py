"""A run's requests in the queue. Unlike `Client.map`, it learns of each result as it comes."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from blockq.errors import BlockqError, InvalidRequest, QueueFull, Unavailable
from blockq.producer.sender import BATCH_REQUESTS, Outgoing, Sender
from blockq.producer.watcher import absence
from blockq.result import Result, error_result

log = logging.getLogger(__name__)

T = TypeVar("T")

_CHECK_SECONDS = 2.0
_WARN_SECONDS = 60.0


class Flight:
    """`check` raises if waiting has become pointless."""

    def __init__(self, sender: Sender, check: Callable[[], None]) -> None:
        self._sender, self._check = sender, check
        self._unsent: dict[str, Outgoing] = {}
        self._sent: dict[str, Outgoing] = {}
        self._flushed = True
        self._full = False
        self._check_at = time.monotonic() + _CHECK_SECONDS
        self._warn_at = 0.0

    @property
    def held_back(self) -> bool:
        """Whether the queue has refused requests for lack of room."""
        return self._full

    def add(self, outgoing: Outgoing) -> None:
        self._unsent[outgoing.id] = outgoing

    def advance(self, more_to_come: bool) -> list[Result]:
        """Send what is new, and return the results that are there, in any order."""
        self._check()
        results = self._send()
        if not self._flushed and (self._full or not more_to_come):
            self._persist(self._sender.flush)  # a static worker must not wait for a full batch
            self._flushed = True
        ids = list(self._sent)
        for result in filter(None, self._persist(lambda: self._sender.results(ids))):
            del self._sent[result.id]
            results.append(result)
        if self._sent and time.monotonic() >= self._check_at:
            self._look_for_lost()
        return results

    def forget(self, results: list[Result]) -> None:
        """Once they are safe elsewhere. A failed request can then be sent again, too."""
        for start in range(0, len(results), BATCH_REQUESTS):
            ids = [result.id for result in results[start : start + BATCH_REQUESTS]]
            self._persist(lambda: self._sender.forget(ids))  # noqa: B023

    def abandon(self) -> None:
        with suppress(BlockqError):
            self._sender.cancel_sent(list(self._sent.values()), seconds=0)

    def _send(self) -> list[Result]:
        # A full queue is asked with a few requests only, until it takes one again.
        batch = list(islice(self._unsent.values(), 64 if self._full else None))
        refusals = self._persist(lambda: self._sender.send(batch))
        self._full = False
        failures = []
        for outgoing, refusal in zip(batch, refusals, strict=True):
            if isinstance(refusal, QueueFull):
                self._full = True
                self._warn(f"waiting for room: {refusal}")
                continue
            del self._unsent[outgoing.id]
            if isinstance(refusal, InvalidRequest):
                metadata = outgoing.request.metadata
                failure = error_result(outgoing.id, refusal.error_code, str(refusal), metadata)
                failures.append(failure)
            else:
                self._sent[outgoing.id], self._flushed = outgoing, False
        return failures

    def _look_for_lost(self) -> None:
        oldest = list(islice(self._sent, 256))
        found = self._persist(lambda: self._sender.locate(oldest))
        self._check_at = time.monotonic() + _CHECK_SECONDS
        if not all(found.exists):
            log.warning("Redis has lost requests of this run; sending them again")
            self._unsent, self._sent = self._sent | self._unsent, {}
        elif found.absent_roles:
            self._warn(
                f"still waiting: {absence(self._sender.link.keys.queue, found.absent_roles)}"
            )

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARN_SECONDS
            log.warning("%s", message)

    def _persist(self, action: Callable[[], T]) -> T:
        """A run of a whole night outlasts an outage of any length."""
        while True:
            try:
                return self._sender.link.insist(action)
            except Unavailable:
                self._check()
