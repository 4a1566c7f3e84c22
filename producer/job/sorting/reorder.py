"""Puts a job's outputs back into the order of its rows."""

import pickle
from typing import Generic, TypeVar

from blockq.producer.job.scratch import Scratch

OutputT = TypeVar("OutputT")

TURN_BYTES = 16 << 20  # of the rows that one turn reads, finishes or gives back
_KEPT_BYTES, _OBJECT_BYTES = 8 << 20, 2048  # of the outputs that wait in memory; of any one


class ReorderBuffer(Generic[OutputT]):
    """Takes outputs in any order, and gives them back by their numbers, from 0 on."""

    def __init__(self) -> None:
        self.next_number = 0
        self.more = False  # whether the last `pop` stopped only at its limit
        self._in_memory: dict[int, OutputT] = {}
        self._largest = 0  # of those
        self._disk: Scratch | None = None

    def put(self, number: int, output: OutputT, size: int | None = None) -> None:
        """Unless its `size` in bytes is roughly known, it does not wait in memory."""
        self._in_memory[number] = output
        if size is None or size > self._largest:
            self._largest = _KEPT_BYTES if size is None else size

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
        """Move those that must wait to disk, unless they are few and small."""
        if len(self._in_memory) * (self._largest + _OBJECT_BYTES) > _KEPT_BYTES:
            schema = "CREATE TABLE outputs (number INTEGER PRIMARY KEY, output BLOB);"
            self._disk = self._disk or Scratch(schema)
            rows = ((number, pickle.dumps(each)) for number, each in self._in_memory.items())
            self._disk.run_for_each("INSERT INTO outputs VALUES (?, ?)", rows)
            self._in_memory.clear()
        if not self._in_memory:
            self._largest = 0

    def close(self) -> None:
        if self._disk:
            self._disk.close()
