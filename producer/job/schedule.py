"""A job's decisions: when to read, what to send, and what to give back. It knows no Redis."""

import logging
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from blockq.producer.job.likeness import copy_of
from blockq.producer.job.plan import Departure, Item, NoteT, PlannedRows, StreamedRows
from blockq.producer.job.scratch import Scratch
from blockq.producer.sdk.sender import BATCH_REQUESTS
from blockq.protocol.result import Result

log = logging.getLogger(__name__)

OutputT = TypeVar("OutputT")

# Several of the aggregator's buffers, so that it has plenty to sort and workers never run dry.
WINDOW, _WINDOW_BYTES = 4 * BATCH_REQUESTS, 64 << 20
_EARLY_WINDOW = 64  # few, as the planned rows will wait behind them
TURN_BYTES = 16 << 20  # of the rows that one turn reads, finishes or gives back
# Asking for results takes time from a model on the same cores: about 1 µs a request, each time.
_PAUSE_FOR_EACH, _USUAL_PAUSE, _LONGEST_PAUSE = 100e-6, 0.03, 0.25


class Schedule(Generic[NoteT, OutputT]):
    """A row is added, taken to be sent, landed with its result, finished, and given back.

    `finish` makes a row's output of its note and its result, once, and in no certain order.
    """

    def __init__(
        self,
        waiting: PlannedRows[NoteT] | StreamedRows[NoteT],
        finish: Callable[[NoteT, Result], OutputT],
    ) -> None:
        self.waiting = waiting
        self.window = WINDOW  # the most requests in flight
        self.rows = self.unfinished = 0
        self.all_read = False
        self.queue_is_full = False
        self.in_flight: dict[int, Departure] = {}
        self.just_landed = 0  # in the last turn
        self._finish = finish
        self._bytes = 0
        self._sent_at = 0.0
        self._landed: deque[tuple[int, Result]] = deque()
        self._originals: deque[tuple[int, Result]] = deque()  # their copies have yet to finish
        self._copies: Iterator[tuple[int, Result]] = iter(())
        self._more_to_finish = False
        self._outputs = _ReorderBuffer[OutputT]()

    @property
    def done(self) -> bool:
        return self.all_read and self._outputs.next_number == self.rows

    @property
    def wants_rows(self) -> bool:
        """A plan needs all rows. Others are read only a window ahead of those given back."""
        ahead = self.rows - self._outputs.next_number
        has_room = not len(self.waiting) and ahead <= WINDOW - BATCH_REQUESTS
        return not self.all_read and (self.waiting.planned or has_room)

    @property
    def more_to_send(self) -> bool:
        """Whether the next turn will send more, so that workers need not start on part of it."""
        coming = len(self.waiting) > 0 or self.wants_rows
        return coming and not self.waiting.is_open and self._room() > 0

    def add(self, row: Item[NoteT] | OutputT) -> None:
        """A row that needs no model is its output already."""
        if isinstance(row, Item):
            self.waiting.add(self.rows, row)
            self.unfinished += 1
        else:
            self._outputs.put(self.rows, row)
        self.rows += 1

    def end_input(self) -> None:
        self.waiting.end_input()
        self.all_read = True
        if self._originals:
            log.info("the plan is made; %d rows have finished meanwhile", len(self._originals))

    def take(self, now: float) -> list[Departure]:
        """The rows to send now."""
        room = self._room() if len(self.waiting) else 0
        rows = self.waiting.take(room, _WINDOW_BYTES // 2, now) if room > 0 else []
        if rows:
            self.in_flight.update((row.number, row) for row in rows)
            self._bytes += sum(len(row.outgoing.packed) for row in rows)
            self._sent_at = now
        return rows

    def land(self, results: list[tuple[int, Result]]) -> None:
        """Take these results, and finish some rows: not all, as one may have a million copies."""
        self._bytes -= sum(len(self.in_flight.pop(number).outgoing.packed) for number, _ in results)
        self.just_landed = len(results)
        self._landed += results
        if self.waiting.has_copies:
            self._originals += results
        count = size = 0
        while count < self.window and size < TURN_BYTES and (row := self._next_to_finish()):
            number, result = row
            note, note_bytes = self.waiting.note(number)
            self._outputs.put(number, self._finish(note, result))
            count, size = count + 1, size + note_bytes
        self.unfinished -= count
        self._more_to_finish = count >= self.window or size >= TURN_BYTES

    def ready(self, most: int = WINDOW) -> list[OutputT]:
        """The outputs that are next in input order. Call it in each turn, if only with 0."""
        ready = self._outputs.pop(most)
        if self.waiting.planned:  # or else at most a window of them waits
            self._outputs.spill()
        return ready

    def pause(self, now: float) -> float:
        """The seconds to wait before the next turn."""
        busy = self.wants_rows or self.more_to_send or self._more_to_finish or self._outputs.more
        if busy or 8 * self.just_landed >= len(self.in_flight):
            return 0.0
        # A quick job ends soon, and a slow one can spare a hundredth of its time at the end.
        waited = now - self._sent_at
        least = max(min(waited / 8, _USUAL_PAUSE), waited / 100)
        return min(max(_PAUSE_FOR_EACH * len(self.in_flight), least), _LONGEST_PAUSE)

    def close(self) -> None:
        self.waiting.close()
        self._outputs.close()

    def _room(self) -> int:
        """For a good number of rows or for none: the aggregator sorts what arrives together."""
        used = len(self.in_flight) + len(self._landed)
        if self.queue_is_full or self._bytes > _WINDOW_BYTES // 2:
            return 0
        if self.waiting.is_open:
            return _EARLY_WINDOW - used
        free = self.window - used
        return min(free, BATCH_REQUESTS) if 4 * free >= self.window else 0

    def _next_to_finish(self) -> tuple[int, Result] | None:
        if self._landed:
            return self._landed.popleft()
        while not (copy := next(self._copies, None)):
            if self.waiting.is_open or not self._originals:
                return None
            self._copies = self._copies_of(*self._originals.popleft())
        return copy

    def _copies_of(self, original: int, result: Result) -> Iterator[tuple[int, Result]]:
        for number, request in self.waiting.copies(original):
            yield number, copy_of(result, request)


class _ReorderBuffer(Generic[OutputT]):
    """Takes outputs in any order, and gives them back by their numbers, from 0 on."""

    def __init__(self) -> None:
        self.next_number = 0
        self.more = False  # whether the last `pop` stopped only at its limit
        self._in_memory: dict[int, OutputT] = {}
        self._disk: Scratch | None = None

    def put(self, number: int, output: OutputT) -> None:
        self._in_memory[number] = output

    def pop(self, most: int) -> list[OutputT]:
        query = "SELECT number, output FROM outputs ORDER BY number"
        on_disk = self._disk.select(query) if self._disk else iter(())
        first_on_disk = next(on_disk, None)
        ready: list[OutputT] = []
        size = 0
        while len(ready) < most and size < TURN_BYTES:
            if self.next_number in self._in_memory:
                ready.append(self._in_memory.pop(self.next_number))
            elif first_on_disk and first_on_disk[0] == self.next_number:
                ready.append(pickle.loads(first_on_disk[1]))
                size += len(first_on_disk[1])
                first_on_disk = next(on_disk, None)
            else:
                break
            self.next_number += 1
        self.more = 0 < len(ready) == most or size >= TURN_BYTES
        if self._disk and size:
            self._disk.run("DELETE FROM outputs WHERE number < ?", self.next_number)
        return ready

    def spill(self) -> None:
        """Move those that must wait to disk."""
        if self._in_memory:
            schema = "CREATE TABLE outputs (number INTEGER PRIMARY KEY, output BLOB);"
            self._disk = self._disk or Scratch(schema)
            pickled = ((number, pickle.dumps(each)) for number, each in self._in_memory.items())
            self._disk.run_for_each("INSERT INTO outputs VALUES (?, ?)", pickled)
            self._in_memory.clear()

    def close(self) -> None:
        if self._disk:
            self._disk.close()
