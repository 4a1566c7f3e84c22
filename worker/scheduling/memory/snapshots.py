"""Who holds which recurrent state, and the snapshots from which others can start.

A recurrent layer sums up all earlier tokens in one state, which cannot be cut back. So a sequence
can skip only to a position at which a copy of the state was kept.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.memory.prefixes import Keys, longest_start

NO_STATE = 0  # is never handed out, so a step of no sequence may use it
_SNAPSHOT_SHARE = 1 / 3  # of the states


class Retention(IntEnum):
    GUESS = 0  # somebody may come who needs it
    BRANCH = 1  # somebody has needed it
    NAMED = 2


# Of the snapshots, when all are taken.
_SHARES = {Retention.GUESS: 1, Retention.BRANCH: 2, Retention.NAMED: 2}


@dataclass(eq=False, slots=True)
class Snapshot:
    keys: Keys
    pages: Sequence[int]  # it does not hold them, and is dropped when the last is evicted
    state: int
    retention: Retention


def states_wanted(sequences: int) -> int:
    """So many states serve that many sequences at a time."""
    return round(sequences / (1 - _SNAPSHOT_SHARE)) + 1


class StatePool(PagePool):
    """Sequences and snapshots have a fixed number of states each, so neither starves the other."""

    def __init__(
        self,
        page_size: int,
        page_count: int,
        idle_limit: int,
        state_count: int,
        copy_state: Callable[[int, int], None],
    ) -> None:
        super().__init__(page_size, page_count, idle_limit)
        self.copy_state = copy_state
        self.snapshot_limit = int((state_count - 1) * _SNAPSHOT_SHARE)
        self.states_available = state_count - 1 - self.snapshot_limit  # to sequences
        self._free_states = list(range(state_count - 1, NO_STATE, -1))  # the warmest last
        self._sorted: list[tuple[Keys, Snapshot]] = []
        self._by_last_page: dict[int, list[Snapshot]] = {}
        self._by_use = {retention: OrderedDict[Snapshot, None]() for retention in Retention}

    def allocate(self) -> int:
        page = super().allocate()
        self.drop_snapshots(page)
        return page

    def allocate_many(self, count: int) -> list[int]:
        return [self.allocate() for _ in range(count)]

    def hide(self, pages: Sequence[int]) -> None:
        super().hide(pages)
        for page in pages:
            self.drop_snapshots(page)

    def allocate_state(self) -> int:
        self.states_available -= 1
        return self._free_states.pop()

    def release_state(self, state: int) -> None:
        self.states_available += 1
        self._free_states.append(state)

    def find(self, keys: Sequence[int]) -> Snapshot | None:
        """The snapshot of the longest start of `keys`."""
        found = longest_start(self._sorted, tuple(keys))
        return found[1] if found else None

    def use(self, snapshot: Snapshot, retention: Retention) -> None:
        del self._by_use[snapshot.retention][snapshot]
        snapshot.retention = max(snapshot.retention, retention)
        self._by_use[snapshot.retention][snapshot] = None

    def keep(
        self, keys: Keys, pages: Sequence[int], retention: Retention, fill: Callable[[int], None]
    ) -> None:
        """Make a snapshot, unless there is one. `fill` writes its state; the pages are indexed."""
        if (known := self.find(keys)) and len(known.keys) == len(keys):
            self.use(known, retention)
            return
        if len(self._sorted) == self.snapshot_limit:
            fullest = max(Retention, key=lambda each: len(self._by_use[each]) / _SHARES[each])
            if len(self._by_use[fullest]) == 1 and fullest > retention:
                return
            self._drop(next(iter(self._by_use[fullest])))
        state = self._free_states.pop()
        fill(state)
        snapshot = Snapshot(keys, pages[: self.pages_for(len(keys))], state, retention)
        self._sorted.insert(bisect_left(self._sorted, (keys,)), (keys, snapshot))
        self._by_last_page.setdefault(snapshot.pages[-1], []).append(snapshot)
        self._by_use[retention][snapshot] = None

    def drop_snapshots(self, page: int) -> None:
        """Those that end in this page. No earlier page is evicted before it."""
        while page in self._by_last_page:
            self._drop(self._by_last_page[page][-1])

    def _drop(self, snapshot: Snapshot) -> None:
        del self._sorted[bisect_left(self._sorted, (snapshot.keys,))]
        del self._by_use[snapshot.retention][snapshot]
        neighbours = self._by_last_page[snapshot.pages[-1]]
        neighbours.remove(snapshot)
        if not neighbours:
            del self._by_last_page[snapshot.pages[-1]]
        self._free_states.append(snapshot.state)
