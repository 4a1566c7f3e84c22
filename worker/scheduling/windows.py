"""Frees the KV of sliding-window layers once a sequence has left it behind.

A page is made of equal tiles, each of which holds some of its layers. The tiles of the window
layers are its window part. That can go while the rest stays, and its tiles then serve any page.
"""

import math
from collections.abc import Collection, Container, MutableSequence, Sequence
from dataclasses import dataclass

from blockq.worker.scheduling.memory.pages import PINNED_SHARE, PagePool
from blockq.worker.scheduling.memory.prefixes import PrefixIndex
from blockq.worker.scheduling.scheduler import Scheduler
from blockq.worker.scheduling.sequence import S
from blockq.worker.scheduling.step import Step

Places = Sequence[MutableSequence[int]]  # for each tile of a page, where it lies for each page


@dataclass(frozen=True, slots=True)
class WindowTiling:
    """The pool writes the places, and attention reads them."""

    window: int  # tokens, the widest of the layers
    tile_count: int
    lasting: Places  # of the layers that attend to all tokens
    passing: Places  # of the window part

    def first_page(self, position: int, page_size: int) -> int:
        """The first whose window part is read by the token at this position."""
        return max(position - self.window + 1, 0) // page_size


class _WindowIndex(PrefixIndex):
    """Matches only as far as a sequence would find all that is in its window."""

    def __init__(self, page_size: int, tiling: WindowTiling, whole: Container[int]) -> None:
        super().__init__(page_size)
        self._tiling, self._whole = tiling, whole

    def match(
        self, keys: list[int], end: int, known: Sequence[int], skipped: Collection[int] = ()
    ) -> tuple[list[int], int]:
        size, avoided = self._page_size, set(skipped)
        best: tuple[list[int], int] = [], len(known) * size
        while True:
            pages, position = super().match(keys, end, known, avoided)
            count = len(pages)
            for at in reversed(range(count)):
                first = self._tiling.first_page(position, size)
                if len(known) + at >= first and pages[at] not in self._whole:
                    count, position = at, (len(known) + at) * size
            if position > best[1]:
                best = pages[:count], position
            if count == len(pages):
                return best
            avoided.add(pages[count])  # whoever stopped here before has made a twin of it


class WindowPool(PagePool):
    """A window part is idle once all who hold its page have passed it. It is listed as `~page`.

    Like an idle page, it stays for a request that may branch off there, until memory is short.
    """

    def __init__(
        self,
        page_size: int,
        page_count: int,
        idle_limit: int,
        tiling: WindowTiling,
        step_tokens: int,
    ) -> None:
        super().__init__(page_size, page_count, idle_limit=2 * page_count)
        self.tiling = tiling
        self._lasting, self._passing = len(tiling.lasting), len(tiling.passing)
        self._page_tiles = self._lasting + self._passing
        self._idle_tiles_limit = idle_limit * self._page_tiles
        self._step_pages = self.pages_for(step_tokens) + 1
        self._free_tiles: list[int] = []
        self._used_tiles = 0  # that were ever used
        self._whole: set[int] = set()  # the pages that have their window part
        self._needed: set[int] = set()  # those of them that a holder has not passed
        self._passers = [0] * page_count
        self.index = _WindowIndex(page_size, tiling, self._whole)

    @property
    def _held_tiles(self) -> int:
        return self.held * self._lasting + len(self._needed) * self._passing

    @property
    def available(self) -> int:
        fitting = (self.tiling.tile_count - self._held_tiles) // self._page_tiles
        return min(fitting, self.page_count - self.held)

    @property
    def used_share(self) -> float:
        pinned = self.pinned * self._page_tiles
        return max(self._held_tiles - pinned, 0) / self.tiling.tile_count

    @property
    def longest(self) -> int:
        tiles, in_reach = self.tiling.tile_count, self.pages_for(self.tiling.window) + 1
        pages = tiles // self._page_tiles - 1
        left = tiles - (in_reach + self._step_pages) * self._passing - 2 * self._page_tiles
        if left > 0:
            fitting = left // self._lasting if self._lasting else self.page_count
            pages = max(pages, min(fitting, self.page_count - 1))
        return pages * self.page_size

    @property
    def pin_limit(self) -> int:
        return int(self.tiling.tile_count // self._page_tiles * PINNED_SHARE)

    def room_for(self, pages: int) -> int:
        tiles = pages * self._lasting + min(pages, self._step_pages) * self._passing
        return math.ceil(tiles / self._page_tiles)

    def allocate(self) -> int:
        while self._must_evict():
            idle, _ = self._idle.popitem(last=False)
            if idle < 0:
                self._free_window_part(~idle)
            else:
                self.index.discard(idle)
                self._free.append(idle)
                self._free_page(idle)
        page = super().allocate()
        for places in (*self.tiling.lasting, *self.tiling.passing):
            if self._free_tiles:
                places[page] = self._free_tiles.pop()
            else:
                places[page] = self._used_tiles
                self._used_tiles += 1
        self._whole.add(page)
        self._needed.add(page)
        return page

    def allocate_many(self, count: int) -> list[int]:
        return [self.allocate() for _ in range(count)]

    def hold(self, pages: Sequence[int]) -> None:
        super().hold(pages)
        self._settle(pages)

    def release(self, pages: Sequence[int]) -> None:
        super().release(pages)
        self._settle(pages)
        for page in pages:
            if not self._holders[page] and page not in self._idle:
                self._free_page(page)

    def leave_behind(self, pages: Sequence[int]) -> None:
        """One holder has passed these."""
        for page in pages:
            self._passers[page] += 1
        self._settle(pages)

    def forget_passer(self, pages: Sequence[int]) -> None:
        """One who has passed these is about to release them."""
        for page in pages:
            self._passers[page] -= 1

    def _settle(self, pages: Sequence[int]) -> None:
        for page in pages:
            if page not in self._whole:
                continue
            if self._holders[page] > self._passers[page]:
                self._needed.add(page)
                self._idle.pop(~page, None)
            else:
                self._needed.discard(page)
                self._idle[~page] = None

    def _must_evict(self) -> bool:
        if not self._free and len(self._holders) == self.page_count:
            return True
        missing = self._page_tiles - len(self._free_tiles)
        idle = self._used_tiles - len(self._free_tiles) - self._held_tiles
        full = self._used_tiles + missing > self.tiling.tile_count
        return missing > 0 and (full or idle > self._idle_tiles_limit)

    def _free_page(self, page: int) -> None:
        self._free_tiles += [places[page] for places in self.tiling.lasting]
        if page in self._whole:
            del self._idle[~page]
            self._free_window_part(page)

    def _free_window_part(self, page: int) -> None:
        """Its places stay valid. What attention reads there, it gives no weight."""
        self._whole.remove(page)
        self._free_tiles += [places[page] for places in self.tiling.passing]


class WindowScheduler(Scheduler[S]):
    pool: WindowPool

    def fork(self, leader: S, followers: list[S], shared: int) -> None:
        """If the leader has left their window behind, they start from what the index has."""
        passed = self.pool.tiling.first_page(shared, self.pool.page_size) < leader.passed
        super().fork(leader, followers, 0 if passed else shared)

    def schedule(self, tokens: int, slots: int, allowance: float = math.inf) -> Step[S]:
        # A paused step has yet to read what its sequences seem to have passed.
        for running in [self.overtakers()] if self.paused else self.running.values():
            for sequence in running:
                self._move_window(sequence)
        return super().schedule(tokens, slots, allowance)

    def _reuse(self, sequence: S, step: Step[S]) -> bool:
        goes_on = super()._reuse(sequence, step)
        self._move_window(sequence)
        return goes_on

    def _move_window(self, sequence: S) -> None:
        # Followers may yet start from the logits that it waits for.
        position = min(sequence.computed, sequence.wanted)
        first = self.pool.tiling.first_page(position, self.pool.page_size)
        if first > sequence.passed:
            self.pool.leave_behind(sequence.pages[sequence.passed : first])
            sequence.passed = first

    def _release(self, sequence: S) -> None:
        self.pool.forget_passer(sequence.pages[: sequence.passed])
        sequence.passed = 0
        super()._release(sequence)
