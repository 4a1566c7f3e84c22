"""Puts the rows of a job, of any number, into the order in which they should run.

Sorting by prompt brings shared starts together. Neighbours that share clearly more than all rows
do form a group. Each group runs at the place of its first row, so a job with nothing to share
keeps its order, and its output grows from the beginning.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blockq.producer.job.scratch import Scratch
from blockq.producer.job.sorting.likeness import answer_key, shared_bytes, start_of
from blockq.protocol.fields import PRIORITIES
from blockq.protocol.request import Request

_GROUP_BYTES = 32  # about 8 tokens: a shorter start saves too little to disturb the order for

_TURN_ROWS = 256  # the tenants of one job take turns, with this many rows each
_BUFFERED_ROWS, _BUFFERED_BYTES = 256, 4 << 20
_SCHEMA = """
CREATE TABLE contents (number INTEGER PRIMARY KEY, content BLOB, note BLOB);
CREATE TABLE entries (lane TEXT, start BLOB, answer TEXT, number INTEGER);
CREATE TABLE taken (number INTEGER PRIMARY KEY);
CREATE TABLE sorted (
    number INTEGER, lane TEXT, group_id INTEGER, shared INTEGER, original INTEGER
);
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
# With no join, for which some versions of SQLite read all rows once for each group.
_PLAN = f"""
INSERT INTO plan SELECT number, shared FROM (
    SELECT number, shared, lane,
        row_number() OVER (PARTITION BY lane ORDER BY first, at) - 1 AS place
    FROM (SELECT rowid AS at, *, min(number) OVER (PARTITION BY group_id) AS first FROM sorted)
    WHERE original = number AND number NOT IN taken
) ORDER BY substr(lane, 1, 1), place / {_TURN_ROWS}, lane, place
"""


class Entry(NamedTuple):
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
        return self._replace(lane=str(len(PRIORITIES)))


class PlannedRow(NamedTuple):
    number: int
    shared: int  # bytes of its start that it has in common with the row before, beyond all rows'
    content: bytes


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

    def add(self, entry: Entry, content: bytes, note: bytes = b"") -> None:
        """Both are the caller's own. The note is read only on request, as it may be large."""
        if self._common is None:
            self._common = entry.start
        elif not entry.start.startswith(self._common):
            self._common = self._common[: shared_bytes(self._common, entry.start)]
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
        self.length = self._scratch.run(_PLAN)

    def rows(self, start: int = 0) -> Iterator[PlannedRow]:
        query = (
            "SELECT number, shared, content FROM plan CROSS JOIN contents USING (number) "
            "WHERE plan.rowid > ? ORDER BY plan.rowid"
        )
        return map(PlannedRow._make, self._scratch.select(query, start))

    def copies(self, original: int) -> Iterator[tuple[int, bytes]]:
        """The number and the content of each row that the original answers."""
        query = "SELECT number, content FROM copies JOIN contents USING (number) WHERE original = ?"
        return self._scratch.select(query, original) if self.copy_count else iter(())

    def close(self) -> None:
        self._scratch.close()

    def _flush(self) -> None:
        rows, self._buffer, self._buffered_bytes = self._buffer, [], 0
        contents = ((entry.number, content, note) for entry, content, note in rows)
        self._scratch.run_for_each("INSERT INTO contents VALUES (?, ?, ?)", contents)
        entries = (entry for entry, _, _ in rows)
        self._scratch.run_for_each("INSERT INTO entries VALUES (?, ?, ?, ?)", entries)

    def _grouped(self) -> Iterator[tuple[int, str, int, int, int]]:
        before, group, original = Entry("", b"", "", 0), 0, 0
        for lane, rest, answer, number in self._scratch.select(
            _ALPHABETICAL, len(self._common or b"") + 1
        ):
            entry = Entry(lane, rest or b"", answer, number)
            shared = shared_bytes(before.start, entry.start) if lane == before.lane else 0
            if not (answer and answer == before.answer):
                original = number
                group += shared < _GROUP_BYTES
            yield number, lane, group, shared, original
            before = entry
