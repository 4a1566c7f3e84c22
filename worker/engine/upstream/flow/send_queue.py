"""Which subtask is sent next."""

from collections import Counter, deque

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.worker.engine.upstream.subtasks.base import Subtask
from blockq.worker.scheduling.line import Line

_DRAIN_SECONDS = 10.0  # at least, between two times that the server is emptied for lone calls
# For each tenant. Bodies are made on the one event loop, and stay in memory while their calls last.
_BYTES_A_SECOND, _BURST_SECONDS = 100 << 20, 0.05
_FLYING_BYTES = 64 << 20
_SMALL_BYTES = 16 << 10  # a call this small counts as nothing
_FLYING_SUSPECTS = 16  # so that one more crash leaves only these to be tried alone


class SendQueue:
    def __init__(self) -> None:
        self.line = Line[Subtask]()
        # These have had their turn in the line.
        self._retries = {priority: deque[Subtask]() for priority in PRIORITIES}
        self._suspects: deque[Subtask] = deque()
        self._lone: deque[Subtask] = deque()  # to be tried with nothing else in flight
        self._drain_at = 0.0
        self._paid_until: dict[str, float] = {}  # by tenant, for the bytes that it has sent

    def __len__(self) -> int:
        return len(self.line) + sum(map(len, self._tried))

    @property
    def _tried(self) -> list[deque[Subtask]]:
        return [*self._retries.values(), self._suspects, self._lone]

    @property
    def most_urgent(self) -> Priority:
        waits = (p for p in PRIORITIES if self._retries[p] or self.line.waiting(p).requests)
        return next(waits, PRIORITIES[-1])

    def add_retry(self, subtask: Subtask) -> None:
        if subtask.retries.alone:
            self._lone.append(subtask)
        elif subtask.retries.suspect:
            self._suspects.append(subtask)
        else:
            self._retries[subtask.task.request.priority].append(subtask)

    def remove(self, subtask: Subtask) -> None:
        self.line.remove(subtask)
        for waiting in self._tried:
            if subtask in waiting:
                waiting.remove(subtask)

    def pop(self, flying: set[Subtask], now: float) -> Subtask | None:
        subtask = self._next(flying, now)
        if subtask and subtask.size > _SMALL_BYTES:
            since = max(self._paid_until.get(tenant := subtask.task.request.tenant, 0), now)
            self._paid_until[tenant] = since + subtask.size / _BYTES_A_SECOND
        return subtask

    def _barred(self, flying: set[Subtask], now: float) -> set[str]:
        if not self._paid_until:
            return set()
        sizes = Counter[str]()
        for subtask in flying:
            sizes[subtask.task.request.tenant] += subtask.size
        paid = {who: at for who, at in self._paid_until.items() if at > now or who in sizes}
        self._paid_until = paid
        return {t for t in paid if paid[t] > now + _BURST_SECONDS or sizes[t] >= _FLYING_BYTES}

    def _next(self, flying: set[Subtask], now: float) -> Subtask | None:
        if len(flying) == 1 and next(iter(flying)).retries.alone:
            return None
        if not self._lone or (now < self._drain_at and len(self) > len(self._lone)):
            if self._suspects and sum(each.retries.suspect for each in flying) < _FLYING_SUSPECTS:
                return self._suspects.popleft()
            retries = self._retries[self.most_urgent]
            fresh = None if retries else self.line.pop(barred=self._barred(flying, now))
            return fresh or next((each.popleft() for each in self._retries.values() if each), None)
        if flying:  # only more urgent calls are sent while the server empties
            urgent = PRIORITIES[: PRIORITIES.index(self._lone[0].task.request.priority)]
            return next(filter(None, map(self.line.pop, urgent)), None)
        if len(self._lone) == 1:
            self._drain_at = now + _DRAIN_SECONDS
        return self._lone.popleft()
