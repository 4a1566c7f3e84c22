"""`map`: a result for each row, in input order. A collection is planned, and a stream is not."""

import asyncio
import sys
import time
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
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from blockq.producer.job.job import Job
from blockq.producer.job.listed.attached import AttachedListing, attached_heading
from blockq.producer.job.map.options import MapOptions, TextOrFields
from blockq.producer.job.plan import Item
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.image_files import with_image_data
from blockq.producer.sdk.sender import Outgoing
from blockq.producer.tables.prompts.chats import with_chat
from blockq.protocol import codec
from blockq.protocol.errors import InvalidRequest, Unavailable, shown
from blockq.protocol.fields import over_defaults
from blockq.protocol.request import parse_request
from blockq.protocol.result import Result, refusal_result
from blockq.store.jobs.record import MOST_FAILURES, Progress, RowFailure

if TYPE_CHECKING:
    from blockq.producer.job.map.ledger import MapLedger

_Note = tuple[int, Any]  # the row's number, and what a ledger has noted of it
_Checked = Item[_Note] | Result


def map_rows(core: Core, options: MapOptions) -> Generator[Result]:
    rows = options.rows
    if not isinstance(rows, Iterable):
        raise InvalidRequest(f"give a list or an iterator of rows, not {shown(rows)}")
    run = _MapRun(core, options, planned=isinstance(rows, Sized))
    try:
        unread = map(run.checked, rows)
        run.open()
        while not run.job.done:
            yield from run.turn(unread)
            time.sleep(run.job.pause())
    finally:
        run.end(sys.exception())


async def map_rows_async(core: Core, options: MapOptions) -> AsyncGenerator[Result]:
    rows = options.rows
    planned = isinstance(rows, Sized) and not isinstance(rows, AsyncIterable)
    run = _MapRun(core, options, planned)
    unread = map(run.checked, rows) if planned and isinstance(rows, Iterable) else None
    # A generator may belong to the event loop's thread, as a database's cursor does.
    stream = (run.checked(row) async for row in _each(rows))
    turn: asyncio.Future[Any] = asyncio.ensure_future(asyncio.to_thread(run.open))
    try:
        await asyncio.shield(turn)
        while not run.job.done:
            if not planned:
                await run.job.read_async(stream)
            turn = asyncio.ensure_future(asyncio.to_thread(run.turn, unread))
            for result in await asyncio.shield(turn):
                yield result
            await asyncio.sleep(run.job.pause())
    finally:
        await asyncio.wait([turn])  # a thread goes on when its task is cancelled
        await asyncio.to_thread(run.end, sys.exception())


class _MapRun:
    """What the two loops share. That of a collection is in the list of jobs while it lasts."""

    def __init__(self, core: Core, options: MapOptions, planned: bool) -> None:
        self._core, self._options, self._cleanup = core, options, ExitStack()
        self._total = len(options.rows) if planned and isinstance(options.rows, Sized) else None
        self._progress = Progress(rows=self._total or 0)
        self._listing: AttachedListing | None = None
        self._ledger: MapLedger | None = None
        if self._total:
            heading = attached_heading("map", None, options.defaults, "normal")
            self._listing = AttachedListing(core.link, heading, lambda: self._progress)

    def open(self) -> None:
        if self._options.resume is not None:
            from blockq.producer.job.map.ledger import MapLedger

            self._ledger = MapLedger(self._core, self._options.resume, self._cleanup)
        ledger = self._ledger
        self.job = Job[_Note, Result](
            lambda: self._core,
            self._finish,
            planned=self._total is not None,
            total=self._total,
            resumed=bool(ledger and ledger.left_in_queue),
            on_send=ledger.in_flight.note if ledger and ledger.in_flight else None,
        )
        self._cleanup.callback(self.job.close)
        if not ledger:  # or else the next call collects what is under way
            self._cleanup.callback(self.job.abandon)

    def end(self, cause: BaseException | None) -> None:
        if self._listing:
            self._listing.close(cause)
        self._cleanup.__exit__(type(cause) if cause else None, cause, None)

    def checked(self, row: TextOrFields) -> _Checked:
        defaults, number = self._options.defaults, self.job.schedule.rows
        fields = dict(defaults)
        try:
            if isinstance(row, str):
                fields = over_defaults({"prompt": row}, defaults)
            elif isinstance(row, Mapping):
                fields = over_defaults({k: v for k, v in row.items() if v is not None}, defaults)
            else:
                raise InvalidRequest(f"a row must be text or a dict of fields, not {shown(row)}")
            whole = with_image_data(with_chat(fields, self._options.chat))
            if not self._ledger:
                return Item((number, None), Outgoing.of(whole), "id" in fields)
            found = self._ledger.item(parse_request(whole))
        except InvalidRequest as error:
            kept = codec.salvage(fields)
            found = refusal_result(kept.id or "", error, kept.metadata)
        if isinstance(found, Item):
            return Item((number, found.note), found.outgoing)
        self._progress.resumed += 1
        return self._count(number, found)

    def turn(self, rows: Iterator[_Checked] | None) -> list[Result]:
        job, ledger = self.job, self._ledger
        if rows:
            job.read(rows)
        try:
            if ledger:
                ledger.tidy(job.schedule.all_read)
            if self._listing:
                self._listing.obey(job)
            job.advance()
            if ledger:
                ledger.settle(job.all_finished)
        except Unavailable:
            if ledger and not ledger.is_settled:
                return []
            # Or else it waits as a Handle does, through any outage.
            if not (job.any_in_queue or job.steering.paused):
                raise
        ready = job.ready()
        if job.blocked and not ready:
            raise job.blocked
        if self._listing and job.all_finished:  # its caller may never ask past the last result
            self._listing.close()
        return ready

    def _finish(self, note: _Note, result: Result) -> Result:
        number, for_ledger = note
        self._progress.prompt_tokens += result.prompt_tokens
        self._progress.completion_tokens += result.completion_tokens
        self._count(number, result)
        return self._ledger.finish(for_ledger, result) if self._ledger else result

    def _count(self, number: int, result: Result) -> Result:
        progress, is_done = self._progress, result.status == "done"
        progress.done += is_done
        progress.failed += not is_done
        if not is_done and len(progress.failures) < MOST_FAILURES:
            failure = RowFailure.of(f"row {number}", result.error_code, result.error)
            progress.failures.append(failure)
        return result


async def _each(
    rows: Iterable[TextOrFields] | AsyncIterable[TextOrFields],
) -> AsyncIterator[TextOrFields]:
    if isinstance(rows, AsyncIterable):
        async for row in rows:
            yield row
    else:
        for row in rows:
            yield row
