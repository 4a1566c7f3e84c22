"""Which request is prepared next. It has no thread and no lock, and is told the time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import msgspec

from blockq.worker.engine.turns import TimeShares

Item = TypeVar("Item")

SLOW_SECONDS = 0.02  # after which a request is overtaken
_PLACES = 2  # for the requests of one lane, so that one that is slow does not hold up the next
_MOST_STARTED = 16  # of all lanes


class Lane(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    tenant: str
    plain: bool  # short texts have places of their own, and pass their tenant's images and schemas


class WorkLine(Generic[Item]):
    """One request is prepared at a time, of the tenant who has had the least time.

    No guess says which is slow. One that turns out to be goes on in its thread, and the next starts
    beside it. A tenant has few such places, so what it takes is bounded however much it sends.
    """

    def __init__(self, is_full: Callable[[str], bool]) -> None:
        """A tenant who `is_full` starts nothing."""
        self.started: dict[Item, tuple[Lane, float]] = {}
        self._is_full = is_full
        self._lanes: dict[Lane, deque[Item]] = {}
        self._shares = TimeShares[str]()

    def add(self, lane: Lane, item: Item) -> None:
        if lane not in self._lanes:
            self._lanes[lane] = deque()
        self._lanes[lane].append(item)

    def start(self, now: float) -> Item | None:
        """The next, if it is time for one."""
        if self.started and (
            len(self.started) >= _MOST_STARTED
            or any(now - since < SLOW_SECONDS for _, since in self.started.values())
        ):
            return None
        if not (lanes := [lane for lane in self._lanes if not self._is_stalled(lane)]):
            return None
        lane = lanes[0]
        if len(lanes) > 1:
            tenant = self._shares.next_of(each.tenant for each in lanes)
            lane = next(each for each in lanes if each.tenant == tenant)
        item = (waiting := self._lanes.pop(lane)).popleft()
        if waiting:
            self._lanes[lane] = waiting  # behind the others
        self.started[item] = lane, now
        return item

    def finish(self, item: Item, now: float) -> None:
        lane, since = self.started.pop(item)
        if len(self._lanes) > (lane in self._lanes):  # or else nobody has waited for it
            self._shares.charge(lane.tenant, now - since)

    def stalled(self) -> Iterator[tuple[str, deque[Item]]]:
        """Tenants, with what of theirs cannot start before something else of theirs has ended."""
        return ((lane.tenant, own) for lane, own in self._lanes.items() if self._is_stalled(lane))

    def remove(self, unwanted: Callable[[Item], bool]) -> Iterable[Item]:
        """Of those that have not started."""
        removed = dict.fromkeys(i for own in self._lanes.values() for i in own if unwanted(i))
        kept = ((at, deque(i for i in own if i not in removed)) for at, own in self._lanes.items())
        self._lanes = {lane: own for lane, own in kept if own}
        return removed

    def _is_stalled(self, lane: Lane) -> bool:
        taken = sum(own == lane for own, _ in self.started.values()) if self.started else 0
        return taken >= _PLACES or self._is_full(lane.tenant)
