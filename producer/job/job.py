"""A whole table on its way through the queue: planned, and given back in input order."""

import pickle
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from blockq.producer.job.planned import OnSend, Planned
from blockq.producer.job.scratch import Scratch
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import BATCH_REQUESTS, Outgoing
from blockq.protocol.result import Result

Note = TypeVar("Note")

_BYTES = 16 << 20  # of the rows that one call reads, or gives back
_SCHEMA = """
CREATE TABLE notes (number INTEGER PRIMARY KEY, note BLOB);
CREATE TABLE results (number INTEGER PRIMARY KEY, result BLOB);
"""
_READY = """
SELECT number, note, result FROM results CROSS JOIN notes USING (number)
WHERE number >= ? ORDER BY number
"""


class Item(NamedTuple, Generic[Note]):
    note: Note  # whatever the caller wants back with the result; it is pickled
    work: Outgoing | Result  # a row that needs no model has its result already
    named: bool = False  # whether somebody may ask the queue for it by its id


class Job(Generic[Note]):
    """Call `read`, `advance` and `ready` in turn until it is `done`. The rows wait on disk."""

    def __init__(
        self,
        items: Iterable[Item[Note]],
        total: int,
        connect: Callable[[], Core],
        on_send: OnSend | None = None,
    ) -> None:
        """`connect` is called at the first row that needs a model."""
        self.planned: Planned | None = None
        self._items, self._total, self._connect = iter(items), total, connect
        self._on_send = on_send
        self._spool = Scratch(_SCHEMA)
        self._read = self._given = 0
        self.all_read = self._more_ready = False

    @property
    def done(self) -> bool:
        return self.all_read and self._given == self._read

    def read(self) -> None:
        """Take in some more rows. After the last, make the plan."""
        notes, results, size = [], [], 0
        for note, work, named in self._items:
            notes.append((self._read, pickled := pickle.dumps(note)))
            if isinstance(work, Result):
                results.append((self._read, work))
            else:
                if self.planned is None:
                    self.planned = Planned(self._connect(), self._total, self._on_send)
                self.planned.add(self._read, work, named)
            self._read += 1
            size += len(pickled)
            if len(notes) == BATCH_REQUESTS or size >= _BYTES:
                break
        else:
            self.all_read = True
            if self.planned is not None:
                self.planned.close_input()
        self._spool.run_for_each("INSERT INTO notes VALUES (?, ?)", notes)
        self._keep(results)

    def advance(self) -> list[tuple[int, Result]]:
        """As `Planned.advance`."""
        finished = self.planned.advance() if self.planned else []
        self._keep(finished)
        return finished

    def note(self, number: int) -> Note:
        ((pickled,),) = self._spool.select("SELECT note FROM notes WHERE number = ?", number)
        note: Note = pickle.loads(pickled)
        return note

    def ready(self) -> list[tuple[Note, Result]]:
        """The rows that are next in input order, as far as they have their results."""
        ready: list[tuple[Note, Result]] = []
        size, self._more_ready = 0, False
        for number, note, result in self._spool.select(_READY, self._given):
            self._more_ready = len(ready) == 4 * BATCH_REQUESTS or size >= _BYTES
            if number != self._given or self._more_ready:
                break
            ready.append((pickle.loads(note), pickle.loads(result)))
            size += len(note) + len(result)
            self._given += 1
        return ready

    def pause(self) -> float:
        """The seconds to wait before the next turn."""
        return self.planned.pause() if self.planned and not self._more_ready else 0.0

    def close(self) -> None:
        self._spool.close()
        if self.planned is not None:
            self.planned.close()

    def _keep(self, results: list[tuple[int, Result]]) -> None:
        pickled = ((number, pickle.dumps(result)) for number, result in results)
        self._spool.run_for_each("INSERT INTO results VALUES (?, ?)", pickled)
