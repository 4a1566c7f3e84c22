"""The blocks and requests that a worker believes it holds. Redis has the last word."""

import itertools
import threading
from collections import Counter
from dataclasses import dataclass, field

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.protocol.request import Request
from blockq.store.queue.claims import Hold, Standing


@dataclass(slots=True, eq=False)
class Claim:
    hold: Hold
    standing: Standing
    keys: set[int] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class Held:
    key: int
    id: str
    request: Request
    claim: Claim
    accepted_at: float  # on this process's monotonic clock
    cost: int  # its prompt's tokens, and a guess at its output
    pieces: int = 0  # published so far, by any worker
    dropped: bool = False  # known to be no longer this worker's, though not yet let go
    identity: str | None = None  # of the model or the adapter that answers it, once prepared


class Holdings:
    """Shared by the worker's threads."""

    def __init__(self) -> None:
        # Held over a claim or a renewal, which must not see each other half done.
        self.exchange = threading.Lock()
        self._lock = threading.Lock()
        self._keys = itertools.count()
        self._claims: dict[Hold, Claim] = {}
        self._requests: dict[int, Held] = {}
        self._costs = {priority: Counter[str]() for priority in PRIORITIES}

    def hold(
        self, claim: Claim, id: str, request: Request, accepted_at: float, prompt_tokens: int = 0
    ) -> Held:
        cost = max(prompt_tokens + request.charged_output, 1)
        held = Held(next(self._keys), id, request, claim, accepted_at, cost)
        with self._lock:
            self._claims[claim.hold] = claim
            self._requests[held.key] = held
            self._costs[request.priority][request.tenant] += cost
            claim.keys.add(held.key)
        return held

    def get(self, key: int) -> Held | None:
        return self._requests.get(key)

    def let_go(self, key: int) -> Claim | None:
        """Returns the request's claim if that has no other left."""
        with self._lock:
            held = self._requests.pop(key, None)
            if held is None:
                return None
            costs, tenant = self._costs[held.request.priority], held.request.tenant
            costs[tenant] -= held.cost
            if not costs[tenant]:
                del costs[tenant]
            held.claim.keys.remove(key)
            return None if held.claim.keys else held.claim

    def end(self, claim: Claim) -> None:
        """Only once Redis knows: a renewal hands back whatever is not listed here."""
        with self._lock:
            self._claims.pop(claim.hold, None)

    def claims(self) -> list[Claim]:
        with self._lock:
            return list(self._claims.values())

    def costs(self, priority: Priority) -> dict[str, int]:
        """Of the requests, by tenant."""
        with self._lock:
            return dict(self._costs[priority])

    def keys_of_claims(self, claims: list[Claim]) -> list[int]:
        with self._lock:
            return [key for claim in claims for key in claim.keys]

    def keys_of_ids(self, ids: frozenset[str]) -> list[int]:
        with self._lock:
            return [key for key, held in self._requests.items() if held.id in ids]
