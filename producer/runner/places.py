"""Which jobs a runner holds, and whose round is next. It knows no Redis and no threads."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from blockq.store.jobs.record import Controls
from blockq.store.leases import Offer

# Places are measured in MB of the runner's memory. A job keeps its rows in flight there, and the
# others in temporary files, so even the largest needs no more than this.
_SMALLEST_PLACE, _LARGEST_PLACE, _MB_FOR_EACH_MB = 10, 100, 4
_COPIES = 12  # but one row of megabytes is in memory many times over, while it is parsed
TENANT_MB = 340  # three large jobs and a few small ones
SHARED_MB, MOST_MB = 700, 1000  # between these, only a tenant who has no place gets one
_NEW_AT_ONCE = 4  # of one tenant, so that runners share them
# A job gives way to one that waits after so many seconds. Its next runner has to read and plan it
# again, so a large one stays for ten times as long as that took.
SHORTEST_STAY, _STAY_IN_STARTS = 5.0, 10
# More rounds at a time would only take the GIL from each other, so a tenant has one. A long one
# most likely waits for a disk or a store, or sorts a plan, and a second may pass it.
_SHORT_ROUNDS, _LONG_SECONDS = 4, 0.5
# Jobs whose rounds take so long have them one at a time. SQLite lets go of the GIL several times
# for each row, and beside a thread that computes, it waits a millisecond to get it back.
_HEAVY_SECONDS = 0.04
_NO_DEADLINE = sys.float_info.max


@dataclass(eq=False)
class Place:
    offer: Offer
    held_since: float
    next_round_at: float
    round_began: float | None = None  # while it is in one
    stays_until: float = math.inf
    is_heavy: bool = False  # by its last round

    @property
    def tenant(self) -> str:
        return self.offer.tenant


class Places:
    def __init__(self) -> None:
        self.held: dict[str, Place] = {}  # by job, the oldest first
        self._seconds: dict[str, float] = {}  # that each tenant's rounds have taken
        self._level = 0.0  # those of the tenant whose round began last
        self._left_out: list[Offer] = []
        self._controls: Mapping[str, Controls] = {}

    def choose(self, offers: Iterable[Offer], controls: Mapping[str, Controls]) -> list[Offer]:
        """Those that there is room for: first by their tenant's places, and then by deadline."""
        used, new, self._controls = self._used(), Counter[str](), controls
        chosen, self._left_out = [], []
        for offer in sorted(offers, key=lambda each: (used[each.tenant], self._rank(each))):
            if offer.id in self.held or new[offer.tenant] == _NEW_AT_ONCE:
                continue
            own, needed = used[offer.tenant], _megabytes(offer)
            if own + needed > TENANT_MB or used.total() + needed > (SHARED_MB if own else MOST_MB):
                self._left_out.append(offer)
            else:
                chosen.append(offer)
                used[offer.tenant] += needed
                new[offer.tenant] += 1
        return chosen

    def keep(self, offers: Iterable[Offer], now: float) -> None:
        """These are the jobs that the runner has leases on."""
        before, self.held = self.held, {}
        for offer in offers:
            self.held[offer.id] = before.get(offer.id) or Place(offer, now, now)
            self.held[offer.id].offer = offer
        self._seconds = {p.tenant: self._seconds.get(p.tenant, 0) for p in self.held.values()}

    def begin_round(self, now: float) -> Place | float:
        """Of the tenant whose rounds have taken the least time. Or else when one will be due."""
        rounds: dict[str, list[float]] = {}
        computes = False
        for place in self.held.values():
            if place.round_began is not None:
                rounds.setdefault(place.tenant, []).append(age := now - place.round_began)
                computes |= place.is_heavy and age < _LONG_SECONDS
        if sum(min(ages) < _LONG_SECONDS for ages in rounds.values()) >= _SHORT_ROUNDS:
            return math.inf
        busy = {each for each, ages in rounds.items() if ages[1:] or ages[0] < _LONG_SECONDS}
        free = [p for p in self.held.values() if p.round_began is None and p.tenant not in busy]
        free = [place for place in free if not (computes and place.is_heavy)]
        if not (due := [place for place in free if place.next_round_at <= now]):
            return min((place.next_round_at for place in free), default=math.inf)
        place = min(due, key=lambda each: (self._seconds[each.tenant], each.next_round_at))
        # A tenant who was away starts level with the others: absence earns no credit.
        self._level = self._seconds[place.tenant] = max(self._seconds[place.tenant], self._level)
        place.round_began = now
        return place

    def end_round(self, place: Place, pause: float, now: float) -> None:
        assert place.round_began is not None
        if place.tenant in self._seconds:
            self._seconds[place.tenant] += now - place.round_began
        place.is_heavy = now - place.round_began >= _HEAVY_SECONDS
        place.round_began, place.next_round_at = None, now + pause
        if pause and place.stays_until == math.inf:  # its start is over
            place.stays_until = now + max(SHORTEST_STAY, _STAY_IN_STARTS * (now - place.held_since))

    def gives_way(self, place: Place, now: float) -> bool:
        """Whether it should leave: for a job that waits, or since its tenant's jobs have grown."""
        used = self._used()
        if used[place.tenant] <= TENANT_MB and not self._left_out:
            return False
        own = [each for each in self.held.values() if each.tenant == place.tenant]
        last = max(reversed(own), key=lambda each: self._rank(each.offer), default=place)
        if used[place.tenant] > TENANT_MB:
            return place is last
        rank, has_stayed = self._rank(place.offer), now >= place.stays_until
        for offer in self._left_out if rank == self._rank(last.offer) else ():
            if offer.tenant == place.tenant:
                goes_first = self._rank(offer) < rank or (self._rank(offer) == rank and has_stayed)
            else:
                has_less = used[offer.tenant] + _megabytes(offer) <= used[place.tenant]
                goes_first = has_stayed and (has_less or not used[offer.tenant])
            if goes_first:
                self._left_out.remove(offer)
                return True
        return False

    def _rank(self, offer: Offer) -> float:
        """Among its tenant's jobs. One that is cancelled needs a place to end."""
        controls = self._controls.get(offer.id, Controls())
        if controls.cancelled:
            return -math.inf
        return math.inf if controls.paused else controls.deadline or _NO_DEADLINE

    def _used(self) -> Counter[str]:
        used = Counter[str]()
        for place in self.held.values():
            used[place.tenant] += _megabytes(place.offer)
        return used


def _megabytes(offer: Offer) -> int:
    for_all = min(_SMALLEST_PLACE + (_MB_FOR_EACH_MB * offer.size >> 20), _LARGEST_PLACE)
    return for_all + min(_COPIES * offer.longest >> 20, 2 * _LARGEST_PLACE)
