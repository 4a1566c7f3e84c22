"""Who holds which page of KV memory, and which page is reused next."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import islice

from blockq.worker.scheduling.memory.prefixes import ROOT, PrefixIndex

PINNED_SHARE = 0.5  # of all pages, for named prompts


class PagePool:
    """A page is free, held, or idle: held by nobody, but still in the prefix index.

    Whoever holds a page holds those before it and lets go from the end, so an idle page is always
    evicted before its parent.
    """

    def __init__(self, page_size: int, page_count: int, idle_limit: int) -> None:
        """Past `idle_limit` idle pages, one is evicted rather than new memory touched."""
        self.page_size = page_size
        self.page_count = page_count
        self.index = PrefixIndex(page_size)
        self._idle_limit = idle_limit
        self._holders: list[int] = []  # for each page that was ever used
        self._free: list[int] = []  # a stack, as the page freed last is the warmest
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._pins: OrderedDict[Hashable, list[int]] = OrderedDict()
        self.held = 0
        self.pinned = 0

    @property
    def available(self) -> int:
        return self.page_count - self.held

    @property
    def used_share(self) -> float:
        """Of the memory, by sequences."""
        return max(self.held - self.pinned, 0) / self.page_count

    @property
    def kept_tokens(self) -> int:
        """The most that finished sequences leave for later ones."""
        return min(self.page_count, self._idle_limit) * self.page_size

    @property
    def longest(self) -> int:
        """The tokens of one sequence. A page is kept back for the copy of a borrowed one."""
        return (self.page_count - 1) * self.page_size

    @property
    def pin_limit(self) -> int:
        return int(self.page_count * PINNED_SHARE)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def room_for(self, pages: int) -> int:
        """How many must be available for a sequence to grow by so many."""
        return pages

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif len(self._holders) < self.page_count and len(self._idle) <= self._idle_limit:
            page = len(self._holders)
            self._holders.append(0)
        else:
            page, _ = self._idle.popitem(last=False)
            self.index.discard(page)
        self._holders[page] = 1
        self.held += 1
        return page

    def allocate_many(self, count: int) -> list[int]:
        """As that many calls of `allocate`, and faster once all pages have been used."""
        if self._free or len(self._holders) < self.page_count or count < 2:
            return [self.allocate() for _ in range(count)]
        pages, idle, holders = list(islice(self._idle, count)), self._idle, self._holders
        for page in pages:
            del idle[page]
            holders[page] = 1
        self.index.discard_all(pages)
        self.held += count
        return pages

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            if not self._holders[page]:
                del self._idle[page]
                self.held += 1
            self._holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        holders, indexed = self._holders, self.index.pages
        for page in reversed(pages):
            left = holders[page] = holders[page] - 1
            if not left:
                self.held -= 1
                if page in indexed:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def publish(self, keys: list[int], pages: Sequence[int], start: int, end: int) -> Sequence[int]:
        """Index the pages that hold `keys[start:end]`, and return them."""
        size = self.page_size
        first, last = start // size, self.pages_for(end)
        parent = pages[first - 1] if first else ROOT
        self.index.add(parent, tuple(keys[first * size : end]), pages[first:last])
        return pages[first:last]

    def hide(self, pages: Sequence[int]) -> None:
        """No sequence will find these, or any page after them."""
        self.index.hide(pages)

    def pin(self, name: Hashable, pages: Sequence[int]) -> None:
        """Keep a sequence's first pages from eviction, in place of the pins used longest ago."""
        pages = list(pages[: self.pin_limit])
        if self._pins.get(name) == pages:
            self._pins.move_to_end(name)
            return
        self.hold(pages)
        self.release(self._pins.pop(name, []))
        self._pins[name] = pages
        self._count_pinned()
        while self.pinned > self.pin_limit:
            self.unpin_oldest()

    def unpin_oldest(self) -> bool:
        if not self._pins:
            return False
        self.release(self._pins.popitem(last=False)[1])
        self._count_pinned()
        return True

    def _count_pinned(self) -> None:
        self.pinned = len(set().union(*self._pins.values()))
