"""Who goes next: by priority, then by a fair share for each tenant, then by arrival."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Container, Hashable, Set
from typing import Generic, NamedTuple, TypeVar

import msgspec

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.protocol.request import Request

Item = TypeVar("Item")

PATIENCE = 15  # turns that a lower priority lets pass before it takes one


class PriorityAging:
    """Orders the priorities so that none starves."""

    def __init__(self) -> None:
        self._passed = dict.fromkeys(PRIORITIES, 0)

    def is_overdue(self, priority: Priority) -> bool:
        return self._passed[priority] >= PATIENCE

    def order(self) -> list[Priority]:
        if max(self._passed.values()) < PATIENCE:
            return list(PRIORITIES)
        return sorted(PRIORITIES, key=lambda priority: not self.is_overdue(priority))

    def record(self, wanting: Container[Priority], served: Container[Priority]) -> None:
        for priority in PRIORITIES:
            passed = priority in wanting and priority not in served
            self._passed[priority] = self._passed[priority] + 1 if passed else 0


class Waiting(NamedTuple):
    requests: int
    prompt_tokens: int


class _Queued(msgspec.Struct, Generic[Item], frozen=True):
    item: Item
    prompt_tokens: int
    cost: int


class _Level(Generic[Item]):
    """One priority. The tenant who has been served the fewest tokens goes next."""

    def __init__(self) -> None:
        self.waiting = Waiting(0, 0)  # replaced whole, so that other threads can read it
        self._entries: dict[str, OrderedDict[Hashable, _Queued[Item]]] = {}
        # Each tenant of `_entries` once. One who has run out stays until the others catch up, so
        # that sending a little at a time wins nothing.
        self._served: list[tuple[int, int, str]] = []
        self._clock = 0  # where a newcomer starts: idle time earns no credit
        self._arrivals = itertools.count()

    def add(self, tenant: str, key: Hashable, entry: _Queued[Item]) -> None:
        if tenant not in self._entries:
            self._entries[tenant] = OrderedDict()
            heapq.heappush(self._served, (self._clock, next(self._arrivals), tenant))
        self._entries[tenant][key] = entry
        self._count(1, entry)

    def take_turn(self) -> Hashable:
        while not self._entries[self._served[0][2]]:
            del self._entries[heapq.heappop(self._served)[2]]
        self._clock, _, tenant = self._served[0]
        key, entry = next(iter(self._entries[tenant].items()))
        heapq.heapreplace(self._served, (self._clock + entry.cost, next(self._arrivals), tenant))
        return key

    def take_turn_without(self, barred: Set[str]) -> Hashable | None:
        turns = [turn for turn in self._served if turn[2] not in barred and self._entries[turn[2]]]
        if not turns:
            return None
        served, _, tenant = turn = min(turns)
        key, entry = next(iter(self._entries[tenant].items()))
        self._served[self._served.index(turn)] = served + entry.cost, next(self._arrivals), tenant
        heapq.heapify(self._served)
        return key

    def tenants(self) -> list[str]:
        return [tenant for tenant, entries in self._entries.items() if entries]

    def remove(self, tenant: str, key: Hashable) -> Item:
        entry = self._entries[tenant].pop(key)
        self._count(-1, entry)
        if not self.waiting.requests:
            self._entries.clear()
            self._served.clear()
        return entry.item

    def _count(self, sign: int, entry: _Queued[Item]) -> None:
        requests, tokens = self.waiting
        self.waiting = Waiting(requests + sign, tokens + sign * entry.prompt_tokens)


class Line(Generic[Item]):
    """A waiting line. One thread changes it; any thread may call `waiting` and `len`."""

    def __init__(self) -> None:
        self._levels = {priority: _Level[Item]() for priority in PRIORITIES}
        self._places: dict[Hashable, tuple[Priority, str]] = {}
        self._turns = PriorityAging()

    def __len__(self) -> int:
        return len(self._places)

    def waiting(self, priority: Priority) -> Waiting:
        return self._levels[priority].waiting

    def tenants(self, priority: Priority) -> list[str]:
        return self._levels[priority].tenants()

    def add(self, key: Hashable, item: Item, request: Request, prompt_tokens: int) -> None:
        """`request` gives the priority, the tenant, and the output that the tenant pays for."""
        cost = prompt_tokens + request.charged_output
        self._places[key] = request.priority, request.tenant
        self._levels[request.priority].add(request.tenant, key, _Queued(item, prompt_tokens, cost))

    def pop(self, priority: Priority | None = None, barred: Set[str] = frozenset()) -> Item | None:
        """The next item of no `barred` tenant: of that priority, or of the one that is due."""
        if priority is None:
            wanting = [each for each in self._turns.order() if self._levels[each].waiting.requests]
            self._turns.record(wanting, wanting[:1])
            for each in wanting:
                if (item := self.pop(each, barred)) is not None:
                    return item
            return None
        level = self._levels[priority]
        if not level.waiting.requests:
            return None
        return self.remove(level.take_turn_without(barred) if barred else level.take_turn())

    def remove(self, key: Hashable) -> Item | None:
        if key not in self._places:
            return None
        priority, tenant = self._places.pop(key)
        return self._levels[priority].remove(tenant, key)
