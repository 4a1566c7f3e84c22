"""Many rows on their way through the queue. `map`, `embed`, tables and batches all run as a Job."""

import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Generic

from blockq.producer.job.flight import Flight, Steering
from blockq.producer.job.plan import Item, NoteForm, NoteT, PlannedRows, StreamedRows
from blockq.producer.job.schedule import WINDOW, GoesOn, Schedule
from blockq.producer.job.sorting.reorder import TURN_BYTES, OutputT
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import BATCH_REQUESTS, Outgoing
from blockq.protocol.errors import BlockqError, QueueFull
from blockq.protocol.result import Result

_READ_SECONDS = 0.05  # rows that come slowly are not held back for a full turn


class Job(Generic[NoteT, OutputT]):
    """Call `read`, `advance` and `ready` in turn, with a `pause`, until it is `done`.

    A job's user gives it three things:

    - The rows. Each is an `Item` to send, or else its output, if it is bad or known already.
    - `finish`, which makes a row's output as soon as its result comes. This is where a journal
      learns of it. The result stays in Redis until its user has it forgotten. A row with several
      steps or tries `GoesOn` instead, with further requests.
    - A taker for the outputs, which `ready` gives in input order.

    After an error of Redis, a call can be made again.
    """

    def __init__(
        self,
        connect: Callable[[], Core],
        finish: Callable[[NoteT, Result], OutputT | GoesOn],
        *,
        beside: Callable[[NoteT], Sequence[Outgoing]] | None = None,
        note_form: NoteForm[NoteT] | None = None,
        planned: bool = True,
        resumed: bool = False,
        total: int | None = None,
        on_send: Callable[[Iterable[Outgoing]], None] | None = None,
    ) -> None:
        """`connect` is called at the first row that needs a model.

        Only rows that end can be `planned`. With their `total`, the queue's status counts those
        that are yet to be sent. `on_send` is told of all in flight, before new ones are sent.
        In a `resumed` job, a request whose id the queue has is taken to be that request.
        """
        waiting = PlannedRows(note_form) if planned else StreamedRows[NoteT]()
        self.schedule = Schedule(waiting, finish, beside)
        self.steering = Steering()  # its listing sets this
        self._connect, self._total, self._on_send = connect, total, on_send
        self._resumed = resumed
        self._flight: Flight | None = None
        self._cancelled = False
        self._turn_rows = self._turn_bytes = 0
        self._read_until = 0.0

    @property
    def done(self) -> bool:
        return self.schedule.done

    @property
    def all_finished(self) -> bool:
        """Whether every row has its output, given back or not."""
        return self.schedule.all_read and not self.schedule.unfinished

    @property
    def any_in_queue(self) -> bool:
        return bool(self._flight and self._flight.any_in_queue)

    @property
    def blocked(self) -> QueueFull | None:
        """Set while the queue is full, and no request of this job is in it to make room."""
        schedule = self.schedule
        stuck = not (self.any_in_queue or schedule.just_landed or schedule.waiting.is_open)
        return self._flight.full if self._flight and stuck else None

    def read(self, rows: Iterator[Item[NoteT] | OutputT]) -> None:
        """Take in some more rows, if it is time to."""
        if self.schedule.wants_rows and all(map(self._add, rows)):
            self.schedule.end_input()

    async def read_async(self, rows: AsyncIterator[Item[NoteT] | OutputT]) -> None:
        if self.schedule.wants_rows:
            async for row in rows:
                if not self._add(row):
                    return
            self.schedule.end_input()

    def advance(self) -> None:
        """Send what there is room for, and finish the rows whose results have come."""
        schedule, flight = self.schedule, self._flight
        self._turn_rows = self._turn_bytes = 0
        if flight is None:
            return
        flight.core.watcher.guard()
        if not schedule.waiting.planned:  # its rows may never end, so `close` must end it
            flight.core.watcher.check_open()
        rows = schedule.take(time.monotonic())
        for row in rows:
            if row.number < 0:
                flight.expect(row.outgoing.request)
            flight.add(row.number, row.outgoing)
        if rows and self._on_send:
            self._on_send(row.outgoing for row in schedule.in_flight.values())
        landed, flight.steering = [], self.steering
        if schedule.in_flight:
            landed = flight.cancel() if self._cancelled else flight.advance(schedule.more_to_send)
        schedule.queue_is_full = flight.full is not None
        schedule.land(landed)

    def unsent(self) -> dict[str, int]:
        """The requests that are yet to go into the queue, by partition."""
        schedule = self.schedule
        unread = 0 if schedule.all_read else max((self._total or 0) - schedule.rows, 0)
        rows = unread + len(schedule.waiting)
        for_each = max(schedule.requests / max(schedule.started, 1), 1)
        return self._flight.unsent(round(rows * for_each)) if self._flight else {}

    def ready(self, most: int = WINDOW) -> list[OutputT]:
        return self.schedule.ready(most)

    def pause(self) -> float:
        return self.schedule.pause(time.monotonic())

    def cancel(self) -> None:
        """From now on, each row finishes as cancelled, unless the queue has its result."""
        self._cancelled = True

    def abandon(self) -> None:
        """Take those requests out of the queue whose results nobody could fetch."""
        if self._flight:
            unnamed = [row.outgoing for row in self.schedule.in_flight.values() if not row.named]
            with suppress(BlockqError):
                self._flight.core.sender.cancel_sent(unnamed, seconds=0)

    def close(self) -> None:
        self.schedule.close()

    def _add(self, row: Item[NoteT] | OutputT) -> bool:
        """Returns whether to read another in this turn."""
        if not self._turn_rows:
            self._read_until = time.monotonic() + _READ_SECONDS
        if isinstance(row, Item):
            self._flight = self._flight or Flight(self._connect(), self._resumed)
            self._flight.expect(row.outgoing.request)
            self._turn_bytes += len(row.outgoing.packed)
        self.schedule.add(row)
        self._turn_rows += 1
        has_room = self._turn_rows < BATCH_REQUESTS and self._turn_bytes < TURN_BYTES
        return has_room and time.monotonic() < self._read_until
