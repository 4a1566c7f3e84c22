"""Reads the pieces of all running streams together."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from redis import RedisError

from blockq.errors import BlockqError
from blockq.producer.ticket import Reading, Ticket
from blockq.producer.watcher import Entries, Missing
from blockq.result import Piece
from blockq.store.keys import EntryId, entry_id
from blockq.store.link import Link

_BLOCK_MS = 50  # also how late a stream that has just joined may get its second piece
_QUIET_SECONDS = 2.0
_ENTRIES_PER_READ = 256


class _Wait(NamedTuple):
    key: bytes
    after: EntryId
    until: float
    future: asyncio.Future[Entries]


class Follower:
    """A step gives every stream a piece, which here costs one read and one switch of threads.

    The SDK's watcher pays both for each piece, but it knows what to do when something is wrong.
    So it waits for the first piece, and takes over again after any silence or error.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._waits: list[_Wait] = []
        self._reader: asyncio.Task[None] | None = None

    async def pieces(self, ticket: Ticket) -> AsyncIterator[list[Piece]]:
        """Afterwards `ticket.result` is set."""
        reading, key = Reading(ticket), self._link.keys.out(ticket.id).encode()
        while not reading.done:
            entries = await self._next(key, reading.after) if any(reading.after) else []
            try:
                entries = entries or await asyncio.wrap_future(ticket.watch(reading.after))
            except Missing:
                yield await asyncio.to_thread(reading.recover)
            else:
                yield reading.absorb(entries)

    def _next(self, key: bytes, after: EntryId) -> asyncio.Future[Entries]:
        future: asyncio.Future[Entries] = asyncio.Future()
        self._waits.append(_Wait(key, after, time.monotonic() + _QUIET_SECONDS, future))
        if self._reader is None or self._reader.done():
            self._reader = asyncio.create_task(self._read())
        return future

    async def _read(self) -> None:
        while waits := [wait for wait in self._waits if not wait.future.done()]:
            self._waits = []
            # Calls that share an id share a key, so it is read from the earliest of their places.
            starts = {wait.key: wait.after for wait in sorted(waits, key=_place, reverse=True)}
            try:
                reply = await asyncio.to_thread(
                    self._link.call,
                    *("XREAD", "COUNT", _ENTRIES_PER_READ, "BLOCK", _BLOCK_MS, "STREAMS", *starts),
                    *(f"{major}-{minor}" for major, minor in starts.values()),
                )
                found, now = dict(reply or ()), time.monotonic()
            except (BlockqError, RedisError):
                found, now = {}, float("inf")
            for key, after, until, future in waits:
                entries = [(entry_id(entry), flat) for entry, flat in found.get(key, ())]
                entries = [entry for entry in entries if entry[0] > after]
                if not future.done() and (entries or now >= until):
                    future.set_result(entries)
            self._waits += waits
            await asyncio.sleep(0)  # the streams that were just served ask again
        self._waits = []


def _place(wait: _Wait) -> EntryId:
    return wait.after
