"""A lock that is fair."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class FairLock:
    """The lowest rank goes next, and within a rank, who came first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._waiting: set[tuple[int, int]] = set()
        self._taken = False

    @contextmanager
    def turn(self, rank: int = 0) -> Iterator[None]:
        self._take(rank)
        try:
            yield
        finally:
            self._give()

    def pause(self) -> None:
        """Within a turn: lets those who wait now have theirs."""
        self._give()
        self._take(0)

    def waiting(self, rank: int) -> int:
        with self._changed:
            return sum(own == rank for own, _ in self._waiting)

    def _take(self, rank: int) -> None:
        with self._changed:
            self._waiting.add(ticket := (rank, next(self._numbers)))
            try:
                self._changed.wait_for(lambda: not self._taken and ticket == min(self._waiting))
                self._taken = True
            finally:
                self._waiting.remove(ticket)

    def _give(self) -> None:
        with self._changed:
            self._taken = False
            self._changed.notify_all()
