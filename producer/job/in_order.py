"""`map`: a result for each row, in input order. A collection is planned, and a stream is not."""

import asyncio
import time
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sized,
)
from contextlib import suppress
from typing import Any

from blockq.producer.job.flight import Flight
from blockq.producer.job.job import Item, Job
from blockq.producer.job.mapped import job_results, job_results_async
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.image_files import with_image_data
from blockq.producer.sdk.sender import BATCH_BYTES, BATCH_REQUESTS, Outgoing
from blockq.producer.sdk.ticket import Ticket
from blockq.producer.sdk.watcher import Missing
from blockq.protocol import codec
from blockq.protocol.errors import BlockqError, InvalidRequest
from blockq.protocol.kinds import INPUTS, applies, over_defaults, owner
from blockq.protocol.request import parse_request, shown
from blockq.protocol.result import Result, refusal_result

TextOrFields = str | Mapping[str, Any]

_REQUESTS = 4 * BATCH_REQUESTS
_BYTES = 16 * BATCH_BYTES
_GATHER_SECONDS = 0.05  # rows that come slowly are not held back for a full batch


def map_rows(
    core: Core, rows: Iterable[TextOrFields], defaults: Mapping[str, Any]
) -> Iterator[Result]:
    _check_defaults(defaults)
    if isinstance(rows, Sized):
        return job_results(Job((_checked(row, defaults) for row in rows), len(rows), lambda: core))
    return Stream(core, defaults).results(iter(rows))


def map_rows_async(
    core: Core,
    rows: Iterable[TextOrFields] | AsyncIterable[TextOrFields],
    defaults: Mapping[str, Any],
) -> AsyncIterator[Result]:
    _check_defaults(defaults)
    if isinstance(rows, AsyncIterable):
        return Stream(core, defaults).results_async(aiter(rows))
    if isinstance(rows, Sized):
        return job_results_async(
            Job((_checked(row, defaults) for row in rows), len(rows), lambda: core)
        )
    return Stream(core, defaults).results_async(each_async(rows))


async def each_async(rows: Iterable[TextOrFields]) -> AsyncIterator[TextOrFields]:
    for row in rows:
        yield row


def _check_defaults(defaults: Mapping[str, Any]) -> None:
    """A wrong default is the caller's mistake, and no row's."""
    if "messages" not in defaults and "prompt_token_ids" not in defaults:
        for kind in {owner(name) for name in defaults}:
            inputs = dict.fromkeys(("prompt",) if kind == "generate" else INPUTS[kind], "-")
            parse_request(inputs | {k: v for k, v in defaults.items() if applies(k, kind)})


def _checked(row: TextOrFields, defaults: Mapping[str, Any]) -> Item[None]:
    fields = dict(defaults)
    try:
        if isinstance(row, str):
            fields = over_defaults({"prompt": row}, defaults)
        elif isinstance(row, Mapping):
            fields = over_defaults({k: v for k, v in row.items() if v is not None}, defaults)
        else:
            raise InvalidRequest(f"a row must be text or a dict of fields, not {shown(row)}")
        return Item(None, Outgoing.of(with_image_data(fields)), "id" in fields)
    except InvalidRequest as error:
        kept = codec.salvage(fields)
        return Item(None, refusal_result(kept.id or "", error, kept.metadata))


class Stream:
    """Keeps a bounded number of rows in flight, so that the rows may be endless."""

    def __init__(self, core: Core, defaults: Mapping[str, Any]) -> None:
        self._defaults, self._flight = defaults, Flight(core)
        self._line: deque[Ticket | Result] = deque()  # a bad row has its result at once
        self._anonymous: set[Ticket] = set()  # nobody else could ask for their results
        self._bytes = self._gathered = 0
        self._gathering_since = 0.0
        self._exhausted = False
        self._look_ahead = 16

    def results(self, rows: Iterator[TextOrFields]) -> Generator[Result]:
        try:
            while self._line or not self._exhausted:
                if self._has_room():
                    self._exhausted = all(self._add(row) for row in rows)
                yield from self._advance()
                if first := self._blocker():
                    try:
                        with first.watch() as watch:
                            watch.next(None)
                    except Missing:
                        self._flight.recover()
        finally:
            self._abandon()

    async def results_async(self, rows: AsyncIterator[TextOrFields]) -> AsyncGenerator[Result]:
        try:
            while self._line or not self._exhausted:
                if self._has_room():
                    async for row in rows:
                        if not self._add(row):
                            break
                    else:
                        self._exhausted = True
                for result in await asyncio.to_thread(self._advance):
                    yield result
                if first := self._blocker():
                    try:
                        with first.watch() as watch:
                            await watch.next_async(None)
                    except Missing:
                        await asyncio.to_thread(self._flight.recover)
        finally:
            await asyncio.to_thread(self._abandon)

    def _has_room(self) -> bool:
        roomy = len(self._line) <= _REQUESTS - BATCH_REQUESTS and self._bytes < _BYTES
        return roomy and not self._exhausted and not self._flight.full

    def _add(self, row: TextOrFields) -> bool:
        """Returns whether to add another before `_advance`."""
        if not self._gathered:
            self._gathering_since = time.monotonic()
        self._gathered += 1
        _, checked, named = _checked(row, self._defaults)
        if isinstance(checked, Result):
            self._line.append(checked)
        else:
            self._line.append(ticket := self._flight.add(checked))
            self._bytes += len(checked.packed)
            if not named:
                self._anonymous.add(ticket)
        in_time = time.monotonic() - self._gathering_since < _GATHER_SECONDS
        return self._gathered < BATCH_REQUESTS and self._bytes < _BYTES and in_time

    def _advance(self) -> list[Result]:
        """Send what is new, and return the results that are next in order."""
        self._gathered = 0
        self._flight.advance(self._has_room(), self._look_ahead)
        ready = []
        while self._line:
            first = self._line[0]
            if isinstance(first, Ticket):
                if not (first.result and first.outgoing):
                    break
                self._bytes -= len(first.outgoing.packed)
                self._anonymous.discard(first)
                first = first.result
            ready.append(first)
            self._line.popleft()
        self._look_ahead = min(16 + 4 * len(ready), BATCH_REQUESTS)
        if not ready and self._flight.full and self._flight.is_unsent(self._line[0]):
            raise self._flight.full  # no result of ours will make room
        return ready

    def _blocker(self) -> Ticket | None:
        """The request to wait for, when nothing else can be done."""
        first = self._line[0] if self._line and not self._has_room() else None
        return first if isinstance(first, Ticket) and not self._flight.is_unsent(first) else None

    def _abandon(self) -> None:
        with suppress(BlockqError):
            self._flight.cancel(self._anonymous, seconds=0)
