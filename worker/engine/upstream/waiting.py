"""Which call is sent next."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from blockq.protocol.request import PRIORITIES
from blockq.worker.engine.upstream.blame import Record
from blockq.worker.engine.upstream.part import Part
from blockq.worker.scheduling.line import Line

_DRAIN_SECONDS = 10.0  # at least, between two times that the server is emptied for lone calls


@dataclass(eq=False, slots=True)
class Call:
    part: Part
    record: Record = field(default_factory=Record)
    running: "asyncio.Task[None] | None" = None


class Waiting:
    def __init__(self) -> None:
        self.line = Line[Call]()
        self._again: deque[Call] = deque()  # they have had their turn in the line
        self._lone: deque[Call] = deque()
        self._drain_at = 0.0

    def __len__(self) -> int:
        return len(self.line) + len(self._again) + len(self._lone)

    def add_again(self, call: Call) -> None:
        (self._lone if call.record.alone else self._again).append(call)

    def remove(self, call: Call) -> None:
        self.line.remove(call)
        for calls in (self._again, self._lone):
            if call in calls:
                calls.remove(call)

    def pop(self, flying: set[Call], now: float) -> Call | None:
        if len(flying) == 1 and next(iter(flying)).record.alone:
            return None
        if not self._lone or (now < self._drain_at and len(self) > len(self._lone)):
            return self._again.popleft() if self._again else self.line.pop()
        if flying:  # only more urgent calls are sent while the server empties
            urgent = PRIORITIES[: PRIORITIES.index(self._lone[0].part.task.request.priority)]
            return next(filter(None, map(self.line.pop, urgent)), None)
        if len(self._lone) == 1:
            self._drain_at = now + _DRAIN_SECONDS
        return self._lone.popleft()
