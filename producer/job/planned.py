"""A flight for a whole job: it takes any number of rows, and sends them in the plan's order."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from blockq.producer.job.flight import Flight
from blockq.producer.job.head_start import HeadStart
from blockq.producer.job.likeness import copy_of
from blockq.producer.job.order import Entry, Order, Step, best_cut
from blockq.producer.job.scratch import Scratch
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import BATCH_REQUESTS, Outgoing
from blockq.producer.sdk.ticket import Ticket
from blockq.protocol.errors import BlockqError, QueueFull
from blockq.protocol.request import Request
from blockq.protocol.result import Result

log = logging.getLogger(__name__)

# Several of the aggregator's buffers, so that it has plenty to sort and workers never run dry.
_IN_FLIGHT, _IN_FLIGHT_BYTES = 4 * BATCH_REQUESTS, 64 << 20
_IN_FLIGHT_EARLY = 64  # few, as the planned rows will wait behind them
# Asking for results takes time from a model on the same cores: about 1 µs a request, each time.
_PAUSE_FOR_EACH, _USUAL_PAUSE, _LONGEST_PAUSE = 100e-6, 0.03, 0.25

# Is told of all requests in flight, each time before new ones among them are sent.
OnSend = Callable[[Iterable[Request]], None]


class _Sent(NamedTuple):
    number: int
    size: int
    named: bool


class Planned:
    """Add the rows, call `close_input`, and then `advance` until its length is zero.

    Call `advance` now and then while adding too, so that workers can start. After an error, a call
    can be made again.
    """

    def __init__(self, core: Core, total: int, on_send: OnSend | None = None) -> None:
        """`total` is the number of rows in the job, for the queue's status."""
        self._core, self._flight, self._on_send = core, Flight(core), on_send
        self._order = Order()
        self._names = Scratch("CREATE TABLE names (id TEXT PRIMARY KEY) WITHOUT ROWID;")
        self._any_named = False
        self._head_start: HeadStart | None = HeadStart(time.monotonic())
        self._total, self._unread = total, total
        self._unanswered = self._place = self._bytes = self._found = 0
        self._sent: dict[Ticket, _Sent] = {}
        self._sent_at = 0.0
        self._originals: deque[tuple[int, Result]] = deque()  # their copies have yet to be given
        self._copies: Iterator[tuple[int, Result]] = iter(())
        self._more_copies = False
        self._spent: list[str] = []

    def __len__(self) -> int:
        return self._unanswered

    @property
    def blocked(self) -> QueueFull | None:
        """Set while the queue is full, and no request of this job is in it to make room."""
        stuck = not self._head_start and all(map(self._flight.is_unsent, self._sent))
        return self._flight.full if stuck else None

    def add(self, number: int, outgoing: Outgoing, named: bool = False) -> None:
        """Rows count from 0. Somebody may ask the queue for a `named` one, so it is no copy."""
        assert self._head_start
        entry, repeated = Entry.of(number, outgoing.request), False
        if named:
            entry, self._any_named = entry._replace(answer=""), True
            repeated = not self._names.run("INSERT OR IGNORE INTO names VALUES (?)", outgoing.id)
        if repeated:  # an id belongs to the first row that has it
            entry = entry.last()
        else:
            self._head_start.offer(entry)
        self._order.add(entry, outgoing.packed)
        self._unanswered += 1
        self._unread = max(self._total - number - 1, 0)

    def close_input(self) -> None:
        if self._head_start:
            self._order.sort()
            self._head_start = None
            if self._originals:
                log.info("the plan is made; %d rows have finished meanwhile", len(self._originals))

    def advance(self) -> list[tuple[int, Result]]:
        """Send what there is room for. Returns the rows that have finished, by their numbers."""
        self._core.watcher.guard()
        before = len(self._sent)
        if self._head_start:
            room = _IN_FLIGHT_EARLY - len(self._sent)
            for number in self._head_start.pick(room, time.monotonic()):
                self._board(number, self._order.take(number))
            unsent = self._unread + self._unanswered - len(self._sent)
        else:
            for step in self._next_steps() if self._has_room() else ():
                self._board(step.number, step.content)
                self._place += 1
            unsent = self._order.length - self._place
        if self._on_send and len(self._sent) > before:
            self._on_send(ticket.outgoing.request for ticket in self._sent if ticket.outgoing)
        tickets = self._flight.advance(more_to_come=self._has_room()) if self._sent else []
        self._flight.announce(unsent)
        finished = list(map(self._land, tickets))
        if not self._head_start:
            finished += self._next_copies()
        self._found = len(finished)
        self._unanswered -= len(finished)
        return finished

    def stored(self) -> None:
        """The results so far are safe elsewhere, so Redis can drop them."""
        self._core.sender.forget(self._spent)
        self._spent = []

    def kept(self) -> None:
        """In place of `stored`: the results so far stay in Redis for their `ttl`."""
        self._spent = []

    def pause(self) -> float:
        """The seconds to wait before the next `advance`."""
        busy = self._head_start or self._has_room() or self._more_copies
        if busy or 8 * self._found >= len(self._sent):
            return 0.0
        # A quick job ends soon, and a slow one can spare a hundredth of its time at the end.
        waited = time.monotonic() - self._sent_at
        least = max(min(waited / 8, _USUAL_PAUSE), waited / 100)
        return min(max(_PAUSE_FOR_EACH * len(self._sent), least), _LONGEST_PAUSE)

    def cancel(self) -> None:
        """Those in the queue that are not `named`, since nobody could fetch their results."""
        with suppress(BlockqError):
            unnamed = {ticket for ticket, sent in self._sent.items() if not sent.named}
            self._flight.cancel(unnamed, seconds=0)

    def close(self) -> None:
        self._flight.leave()
        self._order.close()
        self._names.close()

    def _has_room(self) -> bool:
        """For a good number of rows, since the aggregator sorts only what arrives together."""
        return (
            self._place < self._order.length
            and not self._flight.full
            and len(self._sent) <= _IN_FLIGHT - BATCH_REQUESTS
            and self._bytes <= _IN_FLIGHT_BYTES // 2
        )

    def _next_steps(self) -> list[Step]:
        steps: list[Step] = []
        size = 0
        for step in self._order.steps(self._place):
            steps.append(step)
            if len(steps) > BATCH_REQUESTS or size >= _IN_FLIGHT_BYTES // 2:
                return steps[: best_cut([step.shared for step in steps])]
            size += len(step.content)
        return steps

    def _board(self, number: int, packed: bytes) -> None:
        request = unpack(packed)
        assert request.id
        query = "SELECT 1 FROM names WHERE id = ?"
        named = self._any_named and any(self._names.select(query, request.id))
        ticket = self._flight.add(Outgoing(request.id, request, packed))
        self._sent[ticket] = _Sent(number, len(packed), named)
        self._bytes += len(packed)
        self._sent_at = time.monotonic()

    def _land(self, ticket: Ticket) -> tuple[int, Result]:
        sent, result = self._sent.pop(ticket), ticket.wait()
        self._bytes -= sent.size
        if self._head_start or self._order.copy_count:
            self._originals.append((sent.number, result))
        if not (ticket.outgoing and ticket.outgoing.request.webhook):  # which has yet to read it
            self._spent.append(ticket.id)
        return sent.number, result

    def _next_copies(self) -> list[tuple[int, Result]]:
        """A bounded number, as one row may have a million."""
        copies: list[tuple[int, Result]] = []
        while len(copies) < _IN_FLIGHT:
            if copy := next(self._copies, None):
                copies.append(copy)
            elif self._originals:
                self._copies = self._copies_of(*self._originals.popleft())
            else:
                break
        self._more_copies = len(copies) == _IN_FLIGHT
        return copies

    def _copies_of(self, original: int, result: Result) -> Iterator[tuple[int, Result]]:
        for number, packed in self._order.copies(original):
            yield number, copy_of(result, unpack(packed))


def unpack(packed: bytes) -> Request:
    """The request of an `Outgoing.packed`, which needs no second check."""
    fields: dict[str, Any] = msgspec.msgpack.decode(packed)
    del fields["v"]
    return msgspec.convert(fields, Request)
