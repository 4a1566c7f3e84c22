"""Static batching: requests wait until they fill a batch, or a producer flushes."""

from collections.abc import Callable
from typing import Generic, TypeVar

from blockq.request import PRIORITIES, Priority

Item = TypeVar("Item")


class Gate(Generic[Item]):
    def __init__(self) -> None:
        self._waiting: dict[Priority, list[Item]] = {priority: [] for priority in PRIORITIES}

    def add(self, priority: Priority, block: list[Item], batch_size: int) -> list[list[Item]]:
        """Returns the batches that are full now. A full block stays as it was sorted."""
        if len(block) >= batch_size:
            return [block]
        waiting = self._waiting[priority] + block
        full = len(waiting) // batch_size * batch_size
        self._waiting[priority] = waiting[full:]
        return [waiting[start : start + batch_size] for start in range(0, full, batch_size)]

    def keep(self, wanted: Callable[[Item], object]) -> None:
        for waiting in self._waiting.values():
            waiting[:] = filter(wanted, waiting)

    def flush(self, is_flushed: Callable[[Item], bool]) -> list[list[Item]]:
        batches = []
        for priority, waiting in self._waiting.items():
            if any(map(is_flushed, waiting)):
                batches.append(waiting)
                self._waiting[priority] = []
        return batches
