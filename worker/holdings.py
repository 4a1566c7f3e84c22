"""The blocks and requests that a worker believes it holds. Redis has the last word."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence

import msgspec

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.protocol.request import Request
from blockq.store.queue.claims import Hold, Standing


class Held(msgspec.Struct, eq=False):
    key: int
    id: str
    request: Request
    hold: Hold
    accepted_at: float  # on this process's monotonic clock
    cost: int = 1  # its prompt's tokens, and a guess at its output
    pieces: int = 0  # published so far, by any worker
    streamed: int = 0  # the bytes of those that this worker has published
    dropped: bool = False  # known to be no longer this worker's, though not yet let go
    identity: str | None = None  # of the model or the adapter that answers it, once prepared


class Holdings:
    """Shared by the worker's threads."""

    def __init__(self) -> None:
        # Held over a claim or a renewal, which must not see each other half done.
        self.exchange = threading.Lock()
        self._lock = threading.Lock()
        self._standings: dict[Hold, Standing] = {}
        self._unfinished = Counter[Hold]()
        self._requests: dict[int, Held] = {}
        self._costs = {priority: Counter[str]() for priority in PRIORITIES}

    def add(self, hold: Hold, standing: Standing, requests: Sequence[Held]) -> None:
        with self._lock:
            self._standings[hold], self._unfinished[hold] = standing, len(requests)
            for held in requests:
                self._requests[held.key] = held
                self._costs[held.request.priority][held.request.tenant] += held.cost

    def get(self, key: int) -> Held | None:
        return self._requests.get(key)

    def let_go(self, held: Held) -> bool:
        """Returns whether it was the last of its block."""
        with self._lock:
            del self._requests[held.key]
            costs, tenant = self._costs[held.request.priority], held.request.tenant
            costs[tenant] -= held.cost
            if not costs[tenant]:
                del costs[tenant]
            self._unfinished[held.hold] -= 1
            return not self._unfinished[held.hold]

    def end(self, hold: Hold) -> None:
        """Only once Redis knows: a renewal hands back whatever is not listed here."""
        with self._lock:
            del self._standings[hold], self._unfinished[hold]

    def standings(self) -> dict[Hold, Standing]:
        with self._lock:
            return dict(self._standings)

    def costs(self, priority: Priority) -> dict[str, int]:
        """Of the requests, by tenant."""
        with self._lock:
            return dict(self._costs[priority])

    def keys(self, wanted: Callable[[Held], bool]) -> list[int]:
        with self._lock:
            return [key for key, held in self._requests.items() if wanted(held)]
