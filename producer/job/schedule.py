"""A job's decisions: when to read, what to send, and what to give back. It knows no Redis."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple

from blockq.producer.job.plan import Departure, Item, NoteT, PlannedRows, StreamedRows
from blockq.producer.job.sorting.likeness import copy_of
from blockq.producer.job.sorting.reorder import TURN_BYTES, OutputT, ReorderBuffer
from blockq.producer.job.steps.followers import Followers, RowResult
from blockq.producer.sdk.sender import BATCH_REQUESTS, Outgoing
from blockq.protocol.result import Result

log = logging.getLogger(__name__)

# Several of the aggregator's buffers, so that it has plenty to sort and workers never run dry.
WINDOW, _WINDOW_BYTES = 4 * BATCH_REQUESTS, 64 << 20
_EARLY_WINDOW = 64  # few, as the planned rows will wait behind them
_TURN_SECONDS = 0.2  # of finishing rows, which a slow check can prolong
# Asking for results takes time from a model on the same cores: about 1 µs a request, each time.
_PAUSE_FOR_EACH, _USUAL_PAUSE, _LONGEST_PAUSE = 100e-6, 0.03, 0.25


class GoesOn(NamedTuple):
    """What `finish` returns for a row that has no output yet."""

    requests: Sequence[Outgoing]  # its next ones; none if it only waits for those that it has


class Schedule(Generic[NoteT, OutputT]):
    """A row is added, taken to be sent, landed with its result, finished, and given back.

    `finish` makes a row's output of its note and its result, in no certain order. If the row
    `GoesOn`, it is called for each further result too, with the very same note. A row's further
    requests are sent before any new row. `beside` gives those that start with its first.
    """

    def __init__(
        self,
        waiting: PlannedRows[NoteT] | StreamedRows[NoteT],
        finish: Callable[[NoteT, Result], OutputT | GoesOn],
        beside: Callable[[NoteT], Sequence[Outgoing]] | None = None,
    ) -> None:
        self.waiting = waiting
        self.window = WINDOW  # the most requests in flight
        self.open_rows = 0  # that have started, and not finished
        self.most_open: float = math.inf
        self.most_started: float = math.inf
        self.rows = self.unfinished = self.started = self.requests = 0
        self.all_read = False
        self.queue_is_full = False
        self.in_flight: dict[int, Departure] = {}
        self.just_landed = 0  # in the last turn
        self._finish, self._beside = finish, beside
        self._notes: dict[int, NoteT] = {}  # of the open rows that have several requests
        self._followers = Followers()
        self._bytes = 0
        self._sent_at = self._began_at = 0.0  # of the last requests, and of the first
        self._landed = deque[RowResult]()
        self._originals = deque[RowResult]()  # their copies have yet to finish
        self._copies: Iterator[RowResult] = iter(())
        self._more_to_finish = False
        self._outputs = ReorderBuffer[OutputT]()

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
        follow = bool(self._followers.waiting) and self._room_to_follow() > 0
        return follow or (coming and not self.waiting.is_open and self._room() > 0)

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
        """The requests to send now."""
        taken = self._fly(self._followers.take(self._room_to_follow(), _WINDOW_BYTES // 2), now)
        room = self._room() if len(self.waiting) else 0
        rows = self.waiting.take(room, _WINDOW_BYTES // 2, now) if room > 0 else []
        self.started, self.open_rows = self.started + len(rows), self.open_rows + len(rows)
        if not self._beside:
            return taken + self._fly(rows, now)
        for row in rows:
            self._start_others(row.number)
            taken += self._fly([row, *self._followers.take(WINDOW, _WINDOW_BYTES)], now)
        return taken

    def land(self, results: list[tuple[int, Result]]) -> None:
        """Take these results, and finish some rows: not all, as one may have a million copies."""
        self._bytes -= sum(len(self.in_flight.pop(number).outgoing.packed) for number, _ in results)
        self.just_landed = len(results)
        firsts = [each for each in results if each[0] >= 0]
        self._landed += firsts
        if self.waiting.has_copies:
            self._originals += firsts
        for number, result in results:
            if number < 0:  # first in line, so that rows end before others fan out
                self._landed.extendleft(self._followers.land(number, result))
        count = size = 0
        until, self._more_to_finish = time.monotonic() + _TURN_SECONDS, False
        while not self._more_to_finish and (row := self._next_to_finish()):
            count, size = count + 1, size + self._give(*row)
            self._more_to_finish = (
                count >= self.window or size >= TURN_BYTES or time.monotonic() >= until
            )

    def ready(self, most: int = WINDOW) -> list[OutputT]:
        """The outputs that are next in input order. Call it in each turn, if only with 0."""
        ready = self._outputs.pop(most)
        if self.waiting.planned:  # or else at most a window of them waits
            self._outputs.spill()
        return ready

    def pause(self, now: float) -> float:
        """The seconds to wait before the next turn."""
        busy = self.wants_rows or self.more_to_send or self._more_to_finish or self._outputs.more
        if not (busy or self.in_flight or self.just_landed) and self.started >= self.most_started:
            return _USUAL_PAUSE
        if busy or 8 * self.just_landed >= len(self.in_flight):
            return 0.0
        # A quick job ends soon, and a slow one can spare a hundredth of its time at the end.
        waited = now - self._sent_at
        least = max(min(waited / 8, _USUAL_PAUSE), waited / 100)
        # Where results come fast, the workers must not run dry meanwhile.
        each = (now - self._began_at) / max(self.requests - len(self.in_flight), 1)
        pause = min(_PAUSE_FOR_EACH, each / 8) * len(self.in_flight)
        return min(max(pause, least), _LONGEST_PAUSE)

    def close(self) -> None:
        self.waiting.close()
        self._outputs.close()

    def _room(self) -> int:
        """For a good number of rows or for none: the aggregator sorts what arrives together."""
        used = len(self.in_flight) + len(self._landed)
        if self.queue_is_full or self._bytes > _WINDOW_BYTES // 2:
            return 0
        allowed = min(self.most_open - self.open_rows, self.most_started - self.started)
        most = min(allowed, BATCH_REQUESTS)
        if self.waiting.is_open:
            return int(min(_EARLY_WINDOW - used, most))
        free = self.window - used - len(self._followers.waiting)
        return int(min(free, most)) if 4 * free >= self.window else 0

    def _room_to_follow(self) -> int:
        is_full = self.queue_is_full or self._bytes > _WINDOW_BYTES
        return 0 if is_full else self.window - len(self.in_flight)

    def _fly(self, requests: list[Departure], now: float) -> list[Departure]:
        if requests:
            self.in_flight.update((each.number, each) for each in requests)
            self._bytes += sum(len(each.outgoing.packed) for each in requests)
            self._began_at = self._began_at if self.requests else now
            self.requests, self._sent_at = self.requests + len(requests), now
        return requests

    def _start_others(self, number: int) -> None:
        if self._beside:
            self._notes[number] = note = self.waiting.note(number)[0]
            self._follow(number, self._beside(note))

    def _follow(self, number: int, requests: Sequence[Outgoing]) -> None:
        for outgoing in requests:
            self._landed.extendleft(self._followers.add(number, outgoing))

    def _give(self, number: int, result: Result) -> int:
        """Gives a row one of its results. Returns the bytes that this has read."""
        is_known = number in self._notes
        note, size = (self._notes.pop(number), 0) if is_known else self.waiting.note(number)
        output = self._finish(note, result)
        if isinstance(output, GoesOn):
            self._notes[number] = note
            self._follow(number, output.requests)
        else:
            self._outputs.put(number, output, None if is_known else _size_with(result, size))
            self.unfinished, self.open_rows = self.unfinished - 1, self.open_rows - 1
        return size

    def _next_to_finish(self) -> RowResult | None:
        followers = self._followers
        if len(followers.waiting) >= self.window or followers.bytes > _WINDOW_BYTES // 2:
            return None
        if self._landed:
            return self._landed.popleft()
        if self.open_rows >= min(self.most_open, 2 * WINDOW):  # a copy may go on too
            return None
        while not (copy := next(self._copies, None)):
            if self.waiting.is_open or not self._originals:
                return None
            self._copies = self._copies_of(*self._originals.popleft())
        self.started, self.open_rows = self.started + 1, self.open_rows + 1
        self._start_others(copy[0])
        return copy

    def _copies_of(self, original: int, result: Result) -> Iterator[RowResult]:
        for number, request in self.waiting.copies(original):
            yield number, copy_of(result, request)


def _size_with(result: Result, note_size: int) -> int | None:
    """Of a row's output, in bytes. None if it has parts that take long to measure."""
    lists = result.choices or result.logprobs or result.prompt_logprobs or result.tool_calls
    if lists or result.scores or result.metadata or result.reasoning:
        return None
    return note_size + len(result.text) + 4 * len(result.embedding or ())
