"""The rows of a job that wait to be sent: in a planned order, or else as they came."""

import math
import pickle
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import msgspec

from blockq.producer.job.scratch import Scratch
from blockq.producer.job.sorting.order import Entry, Order, PlannedRow, best_cut
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol.request import Request

NoteT = TypeVar("NoteT")

# A row that runs before the rest of its group costs the group's start a second time. So nothing
# runs early unless the reading is long, and then only a small share.
_AFTER_SECONDS = 2.0
_ROWS_READ_FOR_EACH = 128
_MOST = 16_384
_CANDIDATES = 128


class Item(msgspec.Struct, Generic[NoteT], frozen=True):
    """A row that needs a model."""

    note: NoteT  # whatever the caller wants back with the result; it must pickle
    outgoing: Outgoing
    named: bool = False  # whether somebody may ask the queue for it by its id, so it is no copy


class NoteForm(msgspec.Struct, Generic[NoteT], frozen=True):
    """What is pickled in the place of a note, and how the note is made of that again."""

    flat: Callable[[NoteT], Any] = lambda note: note
    of_flat: Callable[[Any], NoteT] = lambda flat: flat


class Departure(msgspec.Struct, frozen=True):
    """A row that is to be sent."""

    number: int
    outgoing: Outgoing
    named: bool


class StreamedRows(Generic[NoteT]):
    """Rows that may never end go out as they came. Nothing is known of their copies."""

    planned = is_open = has_copies = False

    def __init__(self) -> None:
        self._waiting: deque[Departure] = deque()
        self._notes: dict[int, NoteT] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, number: int, item: Item[NoteT]) -> None:
        self._waiting.append(Departure(number, item.outgoing, item.named))
        self._notes[number] = item.note

    def end_input(self) -> None:
        """It changes no order."""

    def take(self, most: int, most_bytes: int, now: float) -> list[Departure]:
        return [self._waiting.popleft() for _ in range(min(most, len(self._waiting)))]

    def note(self, number: int) -> tuple[NoteT, int]:
        return self._notes.pop(number), 0

    def copies(self, original: int) -> Iterator[tuple[int, Request]]:
        return iter(())

    def close(self) -> None:
        """It holds nothing but memory."""


class PlannedRows(Generic[NoteT]):
    """All rows wait on disk, and go out in their `Order`. Its length counts those that wait."""

    planned = True

    def __init__(self, form: NoteForm[NoteT] | None = None) -> None:
        self._order, self._form = Order(), form or NoteForm()
        self._head_start: HeadStart | None = HeadStart()
        self._ids = Scratch("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID;")
        self._waiting = 0
        self._notes: dict[int, bytes] = {}  # small ones, of the rows that have been taken

    def __len__(self) -> int:
        return self._waiting

    @property
    def is_open(self) -> bool:
        """Whether more rows may still change the order."""
        return self._head_start is not None

    @property
    def has_copies(self) -> bool:
        return self.is_open or self._order.copy_count > 0

    def add(self, number: int, item: Item[NoteT]) -> None:
        assert self._head_start
        outgoing = item.outgoing
        entry = Entry.of(number, outgoing.request)
        if item.named:
            entry = msgspec.structs.replace(entry, answer="")
        if item.named and not self._ids.run("INSERT OR IGNORE INTO ids VALUES (?)", outgoing.id):
            entry = entry.last()  # an id belongs to the first row that has it
        else:
            self._head_start.offer(entry)
        note = pickle.dumps(self._form.flat(item.note))
        self._order.add(entry, bytes([item.named]) + outgoing.packed, note)
        self._waiting += 1

    def end_input(self) -> None:
        self._order.sort()
        self._head_start, self._waiting = None, self._order.length

    def take(self, most: int, most_bytes: int, now: float) -> list[Departure]:
        """The rows to send next. They end with a group, if they can."""
        if self._head_start:
            rows = [(n, self._order.take(n)) for n in self._head_start.pick(most, now)]
        else:
            planned = self._next_rows(most, most_bytes)
            self._notes |= {row.number: row.note for row in planned if row.note}
            rows = [(row.number, row.content) for row in planned]
        self._waiting -= len(rows)
        return [_departure(number, content) for number, content in rows]

    def note(self, number: int) -> tuple[NoteT, int]:
        """With its size in bytes."""
        stored = self._notes.pop(number, None) or self._order.note(number)
        return self._form.of_flat(pickle.loads(stored)), len(stored)

    def copies(self, original: int) -> Iterator[tuple[int, Request]]:
        """The rows that this one answers. They are known once the input has ended."""
        return ((number, unpack(content[1:])) for number, content in self._order.copies(original))

    def close(self) -> None:
        self._order.close()
        self._ids.close()

    def _next_rows(self, most: int, most_bytes: int) -> list[PlannedRow]:
        rows: list[PlannedRow] = []
        size = 0
        for row in self._order.rows(self._order.length - self._waiting):
            rows.append(row)
            if len(rows) > most or size >= most_bytes:
                return rows[: best_cut([row.shared for row in rows])]
            size += len(row.content)
        return rows


class HeadStart:
    """Which rows go to the workers while a large job is still being read.

    It picks the alphabetically first of the rows so far, since those belong to few groups.
    """

    def __init__(self) -> None:
        self._opens_at = math.inf
        self._read = self._picked = 0
        self._candidates: list[Entry] = []
        self._answers: set[str] = set()

    def offer(self, entry: Entry) -> None:
        self._read += 1
        if len(self._candidates) < _CANDIDATES or entry < self._candidates[-1]:
            insort(self._candidates, entry)
            del self._candidates[_CANDIDATES:]

    def pick(self, most: int, now: float) -> list[int]:
        """The numbers of the rows to send now. Time counts from the first call."""
        self._opens_at = min(self._opens_at, now + _AFTER_SECONDS)
        allowed = min(self._read // _ROWS_READ_FOR_EACH, _MOST) if now >= self._opens_at else 0
        numbers: list[int] = []
        while self._candidates and len(numbers) < min(most, allowed - self._picked):
            entry = self._candidates.pop(0)
            if not (entry.answer and entry.answer in self._answers):
                self._answers.add(entry.answer)
                numbers.append(entry.number)
        self._picked += len(numbers)
        return numbers


def unpack(packed: bytes) -> Request:
    """The request of an `Outgoing.packed`, which needs no second check."""
    fields: dict[str, Any] = msgspec.msgpack.decode(packed)
    del fields["v"]
    return msgspec.convert(fields, Request)


def _departure(number: int, content: bytes) -> Departure:
    named, packed = bool(content[0]), content[1:]
    request = unpack(packed)
    assert request.id
    return Departure(number, Outgoing(request.id, request, packed), named)
