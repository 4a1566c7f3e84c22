"""The requests that a job has in the queue."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress, filterfalse, islice
from typing import NamedTuple

from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import BATCH_REQUESTS, Outgoing
from blockq.producer.sdk.ticket import Ticket
from blockq.protocol import cost
from blockq.protocol.catalog import DEFAULT_PARTITION
from blockq.protocol.errors import Code, InvalidRequest, QueueFull
from blockq.protocol.fields import PRIORITIES, Priority
from blockq.protocol.request import Request
from blockq.protocol.result import Result
from blockq.store.queue.models import read_catalog

log = logging.getLogger(__name__)

_CHECK_SECONDS = 2.0
_CHECKED = 256  # the oldest requests: a Redis that has lost any has most likely lost one of them
_MOST_DESTINATIONS = 32
_PROBING = 64  # a full queue is asked with these few, until it takes them
_LARGE_BYTES, _COLLECTED_BYTES = 32 << 10, 8 << 20  # of a result; of such ones in one turn

_Destination = tuple[str | None, str]  # a request's model and kind, which choose its partition


class Steering(NamedTuple):
    """What holds for all of a job's requests, also for those that wait in the queue already."""

    paused: bool = False  # none is sent, and those that wait come back. Those that run finish
    stopped: bool = False  # the same, but those that run come back too
    priority: Priority | None = None  # in place of their own

    @property
    def holds_back(self) -> bool:
        return self.paused or self.stopped


class Flight:
    """Sends requests, sends again what Redis has lost, and collects results by row number.

    After an error, a call can be made again.
    """

    def __init__(self, core: Core, resumed: bool) -> None:
        self.core, self._resumed = core, resumed
        self.full: QueueFull | None = None  # why the queue has refused requests, which now wait
        self.steering = self._obeyed = Steering()
        self._expected = Counter[_Destination]()  # requests that may yet be added
        self._examples: dict[_Destination, Request] = {}
        self._sender = core.sender
        self._open: dict[int, Ticket] = {}  # in the order in which they were added
        self._unsent: dict[int, Outgoing] = {}
        self._looked_for = set[int]()  # of those, the ones that no earlier process has left
        self._large: dict[int, int] = {}  # the likely bytes of results, where they are many
        self._landed: list[tuple[int, Result]] = []
        self._flushed, self._recall_is_due, self._send_is_in_doubt = True, False, False
        self._check_at = time.monotonic() + _CHECK_SECONDS

    @property
    def any_in_queue(self) -> bool:
        return len(self._open) > len(self._unsent)

    def add(self, number: int, outgoing: Outgoing) -> None:
        self._open[number] = Ticket(self._sender, self.core.watcher, outgoing.id, outgoing)
        self._unsent[number] = outgoing
        self._expected[_destination(outgoing.request)] -= 1
        if (size := cost.result_bytes(outgoing.request, len(outgoing.packed))) > _LARGE_BYTES:
            self._large[number] = size

    def expect(self, request: Request) -> None:
        """It may be added later."""
        destination = _destination(request)
        self._expected[destination] += 1
        if len(self._examples) < _MOST_DESTINATIONS:
            self._examples.setdefault(destination, request)

    def unsent(self, to_come: int) -> dict[str, int]:
        """By partition. Those `to_come` are shared out as the expected ones are."""
        if not (to_come or self._unsent):
            return {}
        counts = Counter(_destination(each.request) for each in self._unsent.values())
        weights = +self._expected or Counter(dict.fromkeys(self._expected, 1))
        total = weights.total()
        counts.update({each: round(to_come * weight / total) for each, weight in weights.items()})
        catalog, unsent = read_catalog(self._sender.link), Counter[str]()
        for destination, count in counts.items():
            partition = DEFAULT_PARTITION
            with suppress(InvalidRequest, KeyError):
                partition = catalog.partition_for(self._examples[destination])
            unsent[partition] += count
        return dict(+unsent)

    def advance(self, more_to_come: bool) -> list[tuple[int, Result]]:
        """Send what is new. Returns the results that have come."""
        if self._resumed:
            self._adopt()
        if self._send_is_in_doubt:  # only a repeat of the same requests tells what became of them
            self._send()
        if self._recall_is_due or self.steering != self._obeyed:
            self._recall()
        if not self.steering.holds_back:
            self._send()
        if not self._flushed and (self.full or not more_to_come):
            self._sender.flush()  # a static worker must not wait for a full batch
            self._flushed = True
        self._collect(self._sent())
        if time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + _CHECK_SECONDS
            if self._missing(self._sent(_CHECKED)):
                self._recover()
            self._recall_is_due = self.steering != Steering()  # a dead worker's rows wait again
        return self._hand_over()

    def cancel(self) -> list[tuple[int, Result]]:
        """In place of `advance`: all end as cancelled, unless they have a result already.

        Even one that was never sent from here may be in the queue, from an earlier process.
        """
        tickets = self._open.values()
        self._sender.cancel_sent([ticket.outgoing for ticket in tickets if ticket.outgoing])
        for number in list(self._open) if self._collect(list(self._open)) else ():
            self._fail(number, Code.CANCELLED, "the request was cancelled")
        self.full = None
        return self._hand_over()

    def _adopt(self) -> None:
        """Those that the queue has from an earlier process count as sent.

        It would refuse them if it is full, or if another release made other requests of their rows.
        """
        new = [number for number in self._unsent if number not in self._looked_for]
        for number in set(new).difference(self._missing(new)):
            del self._unsent[number]
            self._flushed, self._recall_is_due = False, self.steering != Steering()
        self._looked_for = set(self._unsent)

    def _recall(self) -> None:
        """Have the requests in the queue obey. Those that come back count as unsent."""
        steering = self.steering
        others = [each for each in PRIORITIES if steering.priority not in (None, each)]
        ids = [self._open[number].id for number in self._sent()]
        gone = self._sender.recall(
            ids, PRIORITIES if steering.holds_back else others, steering.stopped
        )
        self._unsend([number for number, ticket in self._open.items() if ticket.id in gone])
        self._obeyed, self._recall_is_due, self.full = steering, False, None

    def _unsend(self, numbers: list[int]) -> None:
        again = {*numbers, *self._unsent}
        tickets = self._open.items()
        self._unsent = {
            n: ticket.outgoing for n, ticket in tickets if n in again and ticket.outgoing
        }

    def _send(self) -> None:
        while self._unsent:
            batch = dict(islice(self._unsent.items(), _PROBING if self.full else None))
            steered = [each.with_priority(self._obeyed.priority) for each in batch.values()]
            self._send_is_in_doubt = True
            refusals = self._sender.send(steered)
            self._send_is_in_doubt, self.full = False, None
            for number, refusal in zip(batch, refusals, strict=True):
                if isinstance(refusal, QueueFull):
                    self.full = refusal
                elif isinstance(refusal, InvalidRequest):
                    self._fail(number, refusal.error_code, str(refusal), refusal.field)
                else:
                    del self._unsent[number]
                    self._flushed = False
            if self.full:
                return self._sender.warn(f"waiting for room: {self.full}")
        self.full = None
        return None

    def _sent(self, most: int | None = None) -> list[int]:
        return list(filterfalse(self._unsent.__contains__, islice(self._open, most)))

    def _collect(self, numbers: list[int]) -> bool:
        """Returns whether it has looked for all. Large results come a few at a time."""
        taken = 0
        for part in self._parts(numbers) if self._large else [numbers]:
            if taken >= _COLLECTED_BYTES:
                return False
            results = self._sender.results([self._open[number].id for number in part])
            for number, result in zip(compress(part, results), filter(None, results), strict=True):
                taken += self._large.get(number, 0) if result.status == "done" else 0
                self._land(number, result)
        return True

    def _parts(self, numbers: list[int]) -> Iterator[list[int]]:
        start = size = 0
        for end, number in enumerate(numbers, 1):
            size += self._large.get(number, 0)
            if size >= _COLLECTED_BYTES or end == len(numbers):
                yield numbers[start:end]
                start, size = end, 0

    def _missing(self, numbers: list[int]) -> list[int]:
        ids = [self._open[number].id for number in numbers]
        missing = set[str]()
        for start in range(0, len(ids), BATCH_REQUESTS):
            missing.update(self._sender.locate(ids[start : start + BATCH_REQUESTS]).missing)
        return [number for number in numbers if self._open[number].id in missing]

    def _recover(self) -> None:
        """Look for every request, and have those sent again that Redis lacks."""
        missing = self._missing(self._sent())
        for number in missing:
            if not (ticket := self._open[number]).lost():
                self._land(number, ticket.wait())
        self._unsend(missing)
        if missing:
            log.warning("Redis has lost requests; sending them again")

    def _fail(self, number: int, code: str, error: str, field: str | None = None) -> None:
        ticket = self._open[number]
        ticket.end(code, error, field)
        self._land(number, ticket.wait())

    def _land(self, number: int, result: Result) -> None:
        del self._open[number]
        self._large.pop(number, None)
        self._unsent.pop(number, None)
        self._landed.append((number, result))

    def _hand_over(self) -> list[tuple[int, Result]]:
        landed, self._landed = self._landed, []
        return landed


def _destination(request: Request) -> _Destination:
    return request.model, request.kind
