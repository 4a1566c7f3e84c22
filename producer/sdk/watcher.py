"""Follows any number of result keys with a few threads, for sync and async callers alike."""

import asyncio
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self

from blockq.producer.sdk.sender import Sender
from blockq.protocol.errors import BlockqError
from blockq.store.keys import RESULT_ENTRY, EntryId
from blockq.store.queue.results import Entries, read_entries

_READERS = 16
_KEYS_PER_READ = 512
_ENTRIES_PER_READ = 1024
# A blocked read cannot take on new keys, so the last free reader blocks only briefly.
_SHORT_BLOCK_MS = 10
# The others all end on the same tick and pause, so that one takes over and the rest are free.
_TICK_SECONDS, _PAUSE_SECONDS = 0.5, 0.002
_FIRST_CHECK_SECONDS, _CHECK_SECONDS = 1.0, 5.0


class Missing(Exception):
    """The request has no result and is nowhere in the queue."""


class Watch:
    """A request's entries from some place on, up to its result. Leave it to stop watching."""

    def __init__(self, request_id: str, after: EntryId, sent_here: bool) -> None:
        self.id, self.after, self.sent_here = request_id, after, sent_here
        self.check_at = time.monotonic() + _FIRST_CHECK_SECONDS
        self.unknown_since_ms: int | None = None
        self.over = False
        self.sleeper: asyncio.Future[None] | None = None
        self._news: SimpleQueue[Entries | Exception] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.over = True

    def next(self, timeout: float | None) -> Entries:
        """Raises Missing, TimeoutError, or what has ended the watcher."""
        try:
            news = self._news.get(timeout=timeout)
        except Empty:
            raise TimeoutError from None
        if isinstance(news, Exception):
            raise news
        return news

    async def next_async(self, timeout: float | None) -> Entries:
        if timeout is not None:
            async with asyncio.timeout(timeout):
                return await self.next_async(None)
        while self._news.empty():
            self.sleeper = asyncio.Future()
            if self._news.empty():  # or else the reader may have missed this sleeper
                await self.sleeper
        return self.next(0)

    def tell(self, news: Entries | Exception) -> None:
        if isinstance(news, Exception) or news[-1][0] == RESULT_ENTRY:
            self.over = True
        else:
            self.after = news[-1][0]
        self._news.put(news)


class Watcher:
    def __init__(self, sender: Sender) -> None:
        self.guard: Callable[[], None] = lambda: None  # an error that it raises ends the watches
        self._sender = sender
        self._closed = threading.Event()
        self._start_afresh()

    def watch(self, request_id: str, after: EntryId, sent_here: bool) -> Watch:
        if self._pid != os.getpid():  # threads do not survive a fork
            self._start_afresh()
        watch = Watch(request_id, after, sent_here)
        with self._changed:
            self._watches.append(watch)
            if len(self._watches) == 1:  # whoever comes for the first takes the others too
                self._rouse()
        return watch

    def check_open(self) -> None:
        if self._closed.is_set():
            raise BlockqError("the client is closed")

    def close(self) -> None:
        self._closed.set()

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._watches: list[Watch] = []  # those that no reader has now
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
                found = self._changed.wait_for(lambda: self._watches, timeout=10)
                self._idle -= 1
                if not found:
                    self._readers -= 1
                    return
                own, self._watches = self._watches[:_KEYS_PER_READ], self._watches[_KEYS_PER_READ:]
                last = self._readers == _READERS and not self._idle
                if self._watches:
                    self._rouse()
            now = time.monotonic()
            tick = now - now % _TICK_SECONDS + _TICK_SECONDS
            self._serve(own, _SHORT_BLOCK_MS if last else int((tick - now) * 1000) + 1)
            with self._changed:
                self._watches += [watch for watch in own if not watch.over]
                self._idle += 1
            if time.monotonic() >= tick:
                time.sleep(_PAUSE_SECONDS)

    def _serve(self, watches: list[Watch], block_ms: int) -> None:
        def attempt() -> None:
            self.check_open()
            self.guard()
            _tell(self._read([watch for watch in watches if not watch.over], block_ms))
            _tell(self._check([watch for watch in watches if not watch.over]))

        try:
            self._sender.link.retry(attempt, float("inf"))
        except Exception as error:
            _tell((watch, error) for watch in watches)

    def _read(self, watches: list[Watch], block_ms: int) -> Iterable[tuple[Watch, Entries]]:
        starts: dict[str, EntryId] = {}
        for watch in watches:
            starts[watch.id] = min(watch.after, starts.get(watch.id, watch.after))
        found = read_entries(self._sender.link, starts, _ENTRIES_PER_READ, block_ms)
        for watch in watches if found else ():
            if entries := [each for each in found.get(watch.id, ()) if each[0] > watch.after]:
                yield watch, entries

    def _check(self, watches: list[Watch]) -> Iterable[tuple[Watch, Missing]]:
        now = time.monotonic()
        if not (due := [watch for watch in watches if now >= watch.check_at]):
            return
        found = self._sender.locate([watch.id for watch in due])
        missing = set(found.missing)
        for watch in due:
            watch.check_at = now + (_FIRST_CHECK_SECONDS if watch.id in missing else _CHECK_SECONDS)
            if watch.id not in missing:
                watch.unknown_since_ms = None
            # What came by plain XADD is known by its id only once an aggregator has read it.
            elif watch.unknown_since_ms is None and not watch.sent_here:
                watch.unknown_since_ms = found.now_ms
            elif found.oldest_unsealed_ms > (watch.unknown_since_ms or -1):
                yield watch, Missing()


def _tell(news: Iterable[tuple[Watch, Entries | Exception]]) -> None:
    """A step gives every stream a piece, which costs an event loop one switch of threads."""
    sleepers = defaultdict(list)
    for watch, told in list(news):
        watch.tell(told)
        if sleeper := watch.sleeper:
            sleepers[sleeper.get_loop()].append(sleeper)
    for loop, futures in sleepers.items():
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(_wake, futures)


def _wake(sleepers: list[asyncio.Future[None]]) -> None:
    for sleeper in sleepers:
        if not sleeper.done():
            sleeper.set_result(None)
