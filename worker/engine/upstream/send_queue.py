"""Which subtask is sent next."""

from collections import deque

from blockq.protocol.fields import PRIORITIES
from blockq.worker.engine.upstream.subtasks.base import Subtask
from blockq.worker.scheduling.line import Line

_DRAIN_SECONDS = 10.0  # at least, between two times that the server is emptied for lone calls


class SendQueue:
    def __init__(self) -> None:
        self.line = Line[Subtask]()
        self._retries: deque[Subtask] = deque()  # they have had their turn in the line
        self._lone: deque[Subtask] = deque()  # to be tried with nothing else in flight
        self._drain_at = 0.0

    def __len__(self) -> int:
        return len(self.line) + len(self._retries) + len(self._lone)

    def add_retry(self, subtask: Subtask) -> None:
        (self._lone if subtask.retries.alone else self._retries).append(subtask)

    def remove(self, subtask: Subtask) -> None:
        self.line.remove(subtask)
        for waiting in (self._retries, self._lone):
            if subtask in waiting:
                waiting.remove(subtask)

    def pop(self, flying: set[Subtask], now: float) -> Subtask | None:
        if len(flying) == 1 and next(iter(flying)).retries.alone:
            return None
        if not self._lone or (now < self._drain_at and len(self) > len(self._lone)):
            return self._retries.popleft() if self._retries else self.line.pop()
        if flying:  # only more urgent calls are sent while the server empties
            urgent = PRIORITIES[: PRIORITIES.index(self._lone[0].task.request.priority)]
            return next(filter(None, map(self.line.pop, urgent)), None)
        if len(self._lone) == 1:
            self._drain_at = now + _DRAIN_SECONDS
        return self._lone.popleft()
