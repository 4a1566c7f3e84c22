"""Puts the rows of a job, of any number, into the order in which they should run.

Sorting by prompt brings shared starts together. Neighbours that share clearly more than all rows
do form a group. Each group runs at the place of its first row, so a job with nothing to share
keeps its order, and its output grows from the beginning.
"""

from collections.abc import Iterator, Sequence
from itertools import starmap

import msgspec

from blockq.producer.job.scratch import Scratch
from blockq.producer.job.sorting.likeness import answer_key, shared_bytes, start_of
from blockq.protocol.fields import PRIORITIES
from blockq.protocol.request import Request

_GROUP_BYTES = 32  # about 8 tokens: a shorter start saves too little to disturb the order for

_TURN_ROWS = 256  # the tenants of one job take turns, with this many rows each
_BUFFERED_ROWS, _BUFFERED_BYTES = 256, 4 << 20
_SMALL_NOTE_BYTES = 2048
_SCHEMA = """
CREATE TABLE contents (number INTEGER PRIMARY KEY, content BLOB, note BLOB);
CREATE TABLE entries (lane TEXT, start BLOB, answer TEXT, number INTEGER);
CREATE TABLE taken (number INTEGER PRIMARY KEY);
CREATE TABLE sorted (number INTEGER, lane TEXT, leader INTEGER, shared INTEGER, original INTEGER);
CREATE TABLE firsts (leader INTEGER PRIMARY KEY, first INTEGER);
CREATE TABLE copies (original INTEGER, number INTEGER, PRIMARY KEY (original, number))
    WITHOUT ROWID;
CREATE TABLE plan (number INTEGER, shared INTEGER);
"""
# Of equal rows, the original comes first: one that has been taken, or else the earliest.
_ALPHABETICAL = """
SELECT lane, substr(start, ?) AS rest, answer, number FROM entries
ORDER BY lane, rest, answer, number NOT IN taken, number
"""
_COPIES = """
INSERT INTO copies SELECT original, number FROM sorted WHERE original != number ORDER BY 1, 2
"""
# A group is known by its leader, the alphabetically first. As a rule that is its earliest row too.
_FIRSTS = """
INSERT INTO firsts SELECT leader, min(number) FROM sorted WHERE number < leader GROUP BY leader
"""
# With no join, for which some versions of SQLite read all rows once for each group.
_TO_RUN = """(
    SELECT rowid AS at, *,
        coalesce((SELECT first FROM firsts WHERE firsts.leader = sorted.leader), leader) AS first
    FROM sorted WHERE original = number AND number NOT IN taken
)"""
_PLAN = f"INSERT INTO plan SELECT number, shared FROM {_TO_RUN} ORDER BY first, at"
_PLAN_OF_LANES = f"""
INSERT INTO plan SELECT number, shared FROM (
    SELECT *, row_number() OVER (PARTITION BY lane ORDER BY first, at) - 1 AS place FROM {_TO_RUN}
) ORDER BY substr(lane, 1, 1), place / {_TURN_ROWS}, lane, place
"""


class Entry(msgspec.Struct, frozen=True, order=True, gc=False):
    """All that the order needs to know of a row."""

    lane: str  # a digit for its priority, and then its tenant
    start: bytes
    answer: str  # empty if it can have no copy
    number: int

    @classmethod
    def of(cls, number: int, request: Request) -> "Entry":
        lane = f"{PRIORITIES.index(request.priority)}{request.tenant}"
        return cls(lane, start_of(request), answer_key(request), number)

    def last(self) -> "Entry":
        """To run after the rows of every priority."""
        return msgspec.structs.replace(self, lane=str(len(PRIORITIES)))


class PlannedRow(msgspec.Struct, frozen=True, gc=False):
    number: int
    shared: int  # bytes of its start that it has in common with the row before, beyond all rows'
    content: bytes
    note: bytes | None  # if it is small


def best_cut(shared: Sequence[int]) -> int:
    """How many of two or more rows to send, so that the next one most likely opens a group."""
    cuts = range(len(shared) - 1, (len(shared) - 1) // 2, -1)
    enough = min(shared[cut] for cut in cuts) + _GROUP_BYTES
    return next(cut for cut in cuts if shared[cut] < enough)


class Order:
    """Add every row, and `sort`. Then `rows` has each row that is no copy, and was not taken."""

    def __init__(self) -> None:
        self.length = self.copy_count = 0  # known after `sort`
        self._scratch = Scratch(_SCHEMA)
        self._buffer: list[tuple[Entry, bytes, bytes]] = []
        self._buffered_bytes = 0
        self._common: bytes | None = None  # how all rows start
        self._lane, self._has_lanes = "", False  # the first row's, and whether any has another

    def add(self, entry: Entry, content: bytes, note: bytes = b"") -> None:
        """Both are the caller's own. The note is read only on request, as it may be large."""
        if self._common is None:
            self._common, self._lane = entry.start, entry.lane
        elif not entry.start.startswith(self._common):
            self._common = self._common[: shared_bytes(self._common, entry.start)]
        self._has_lanes |= entry.lane != self._lane
        self._buffer.append((entry, content, note))
        self._buffered_bytes += len(entry.start) + len(content) + len(note)
        if len(self._buffer) >= _BUFFERED_ROWS or self._buffered_bytes >= _BUFFERED_BYTES:
            self._flush()

    def take(self, number: int) -> bytes:
        """The content of a row that is to run before `sort`. Take at most one of equal rows."""
        self._flush()
        self._scratch.run("INSERT INTO taken VALUES (?)", number)
        return bytes(self._scratch.value("SELECT content FROM contents WHERE number = ?", number))

    def note(self, number: int) -> bytes:
        """Of a row that has been taken, or of any after `sort`."""
        return bytes(self._scratch.value("SELECT note FROM contents WHERE number = ?", number))

    def sort(self) -> None:
        self._flush()
        self._scratch.run_for_each("INSERT INTO sorted VALUES (?, ?, ?, ?, ?)", self._grouped())
        self.copy_count = self._scratch.run(_COPIES)
        self._scratch.run(_FIRSTS)
        self.length = self._scratch.run(_PLAN_OF_LANES if self._has_lanes else _PLAN)

    def rows(self, start: int = 0) -> Iterator[PlannedRow]:
        query = (
            "SELECT number, shared, content, CASE WHEN length(note) <= ? THEN note END "
            "FROM plan CROSS JOIN contents USING (number) WHERE plan.rowid > ? ORDER BY plan.rowid"
        )
        return starmap(PlannedRow, self._scratch.select(query, _SMALL_NOTE_BYTES, start))

    def copies(self, original: int) -> Iterator[tuple[int, bytes]]:
        """The number and the content of each row that the original answers."""
        query = "SELECT number, content FROM copies JOIN contents USING (number) WHERE original = ?"
        return self._scratch.select(query, original) if self.copy_count else iter(())

    def close(self) -> None:
        self._scratch.close()

    def _flush(self) -> None:
        rows, self._buffer, self._buffered_bytes = self._buffer, [], 0
        # sqlite3 takes a bytearray as it is, and for `bytes` looks for an adapter each time.
        contents = [(e.number, bytearray(content), bytearray(note)) for e, content, note in rows]
        self._scratch.run_for_each("INSERT INTO contents VALUES (?, ?, ?)", contents)
        entries = [(e.lane, bytearray(e.start), e.answer, e.number) for e, _, _ in rows]
        self._scratch.run_for_each("INSERT INTO entries VALUES (?, ?, ?, ?)", entries)

    def _grouped(self) -> Iterator[tuple[int, str, int, int, int]]:
        last_lane, last_rest, last_answer, leader, original = "", b"", "", 0, 0
        skipped = len(self._common or b"")
        for lane, rest, answer, number in self._scratch.select(_ALPHABETICAL, skipped + 1):
            shared = shared_bytes(last_rest, rest or b"") if lane == last_lane else 0
            if not (answer and answer == last_answer):
                original, leader = number, number if shared < _GROUP_BYTES else leader
            yield number, lane, leader, shared, original
            last_lane, last_rest, last_answer = lane, rest or b"", answer
