"""Waits on any number of result keys with a few threads, for sync and async callers alike."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from redis import ResponseError

from blockq.codec import Flat
from blockq.errors import BlockqError
from blockq.producer.sender import Sender
from blockq.store.keys import EntryId, entry_id

log = logging.getLogger(__name__)

Entries = list[tuple[EntryId, Flat]]

_READERS = 16
_KEYS_PER_READ = 512
_ENTRIES_PER_READ = 1024
# A blocked read cannot take on new keys, so the last free reader blocks only briefly.
_SHORT_BLOCK_MS = 10
# The others all end on the same tick and pause, so that one takes over and the rest are free.
_TICK_SECONDS, _PAUSE_SECONDS = 0.5, 0.002
_FIRST_CHECK_SECONDS, _CHECK_SECONDS = 1.0, 5.0
_WARN_SECONDS = 60.0


class Missing(Exception):
    """The request has no result and is nowhere in the queue."""


@dataclass(slots=True)
class _Wait:
    id: str
    after: EntryId
    sent_here: bool
    check_at: float
    future: Future[Entries] = field(default_factory=Future)
    unknown_since_ms: int | None = None

    def settle(self, outcome: Entries | Exception) -> None:
        with suppress(InvalidStateError):  # the caller has given up
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class Watcher:
    def __init__(self, sender: Sender) -> None:
        self.guard: Callable[[], None] = lambda: None  # an error that it raises ends the waits
        self._sender = sender
        self._link = sender.link
        self._closed = threading.Event()
        self._warn_at = 0.0
        self._start_afresh()

    def watch(self, request_id: str, after: EntryId, sent_here: bool) -> Future[Entries]:
        """The next entries of a result key, or Missing. Cancel the future to stop waiting."""
        if self._pid != os.getpid():  # threads do not survive a fork
            self._start_afresh()
        wait = _Wait(request_id, after, sent_here, time.monotonic() + _FIRST_CHECK_SECONDS)
        with self._changed:
            self._waits.append(wait)
            self._rouse()
        return wait.future

    def close(self) -> None:
        self._closed.set()

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._waits: list[_Wait] = []
        self._readers = self._idle = 0

    def _rouse(self) -> None:
        if self._idle:
            self._changed.notify()
        elif self._readers < _READERS:
            self._readers += 1
            self._idle += 1
            threading.Thread(target=self._read_forever, name="blockq-wait", daemon=True).start()

    def _read_forever(self) -> None:
        while True:
            with self._changed:
                found = self._changed.wait_for(lambda: self._waits, timeout=10)
                self._idle -= 1
                if not found:
                    self._readers -= 1
                    return
                waits, self._waits = self._waits[:_KEYS_PER_READ], self._waits[_KEYS_PER_READ:]
                last = self._readers == _READERS and not self._idle
                if self._waits:
                    self._rouse()
            now = time.monotonic()
            tick = now - now % _TICK_SECONDS + _TICK_SECONDS
            self._serve(waits, _SHORT_BLOCK_MS if last else int((tick - now) * 1000) + 1)
            with self._changed:
                self._waits += [wait for wait in waits if not wait.future.done()]
                self._idle += 1
            if time.monotonic() >= tick:
                time.sleep(_PAUSE_SECONDS)

    def _serve(self, waits: list[_Wait], block_ms: int) -> None:
        def attempt() -> None:
            if self._closed.is_set():
                raise BlockqError("the client is closed")
            self.guard()
            if wanted := [wait for wait in waits if not wait.future.done()]:
                self._read(wanted, block_ms)
                self._check(wanted)

        try:
            self._link.insist(attempt, float("inf"))
        except Exception as error:
            for wait in waits:
                wait.settle(error)

    def _read(self, waits: list[_Wait], block_ms: int) -> None:
        starts: dict[str, EntryId] = {}
        for wait in waits:
            starts[wait.id] = min(wait.after, starts.get(wait.id, wait.after))
        out = self._link.keys.out
        try:
            reply = self._link.call(
                *("XREAD", "COUNT", _ENTRIES_PER_READ, "BLOCK", block_ms, "STREAMS"),
                *map(out, starts),
                *(f"{major}-{minor}" for major, minor in starts.values()),
            )
        except ResponseError as error:
            if "WRONGTYPE" not in str(error):
                raise
            self._sender.locate(list(starts))  # clears such keys
            return
        found = {key.decode(): entries for key, entries in reply or ()}
        for wait in waits if found else ():
            entries = [(entry_id(entry), flat) for entry, flat in found.get(out(wait.id), ())]
            if entries := [entry for entry in entries if entry[0] > wait.after]:
                wait.settle(entries)

    def _check(self, waits: list[_Wait]) -> None:
        now = time.monotonic()
        due = [wait for wait in waits if now >= wait.check_at and not wait.future.done()]
        if not due:
            return
        found = self._sender.locate([wait.id for wait in due])
        for wait, exists in zip(due, found.exists, strict=True):
            wait.check_at = now + (_CHECK_SECONDS if exists else _FIRST_CHECK_SECONDS)
            if exists:
                wait.unknown_since_ms = None
            elif wait.sent_here:
                wait.settle(Missing())
            # What came by plain XADD is known by its id only once an aggregator has read it.
            elif wait.unknown_since_ms is None:
                wait.unknown_since_ms = found.now_ms
            elif found.oldest_unsealed_ms > wait.unknown_since_ms:
                wait.settle(Missing())
        if found.absent_roles and now >= self._warn_at:
            self._warn_at = now + _WARN_SECONDS
            log.warning("still waiting: %s", absence(self._link.keys.queue, found.absent_roles))


def absence(queue: str, roles: list[str]) -> str:
    lacks = " and ".join(f"no {role}" for role in roles)
    commands = " and ".join(f"`blockq {role}`" for role in roles)
    return f"queue {queue!r} has {lacks}; start {commands}"
