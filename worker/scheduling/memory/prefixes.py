"""Finds the pages that hold the KV of a run of tokens, by their keys in its namespace."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Collection, Container, Sequence
from operator import itemgetter
from typing import TypeVar

Keys = tuple[int, ...]
Value = TypeVar("Value")

ROOT = -1  # the parent of a sequence's first page
_NOWHERE = -2  # a parent that no match reaches


def common_length(left: Sequence[object], right: Sequence[object]) -> int:
    length = 0
    for one, other in zip(left, right):  # noqa: B905 (the keyword costs as much as the loop)
        if one != other:
            break
        length += 1
    return length


def closest(
    entries: list[tuple[Keys, Value]], keys: Keys, skipped: Container[Value] = ()
) -> tuple[int, Value] | None:
    """The longest start that `keys` shares with one of the sorted `entries`, and its value."""
    at = bisect_left(entries, (keys,))
    if at < len(entries) and entries[at][0] == keys and entries[at][1] not in skipped:
        return len(keys), entries[at][1]
    best, most = None, 0
    for place, step in ((at, 1), (at - 1, -1)):
        while 0 <= place < len(entries) and entries[place][1] in skipped:
            place += step
        if 0 <= place < len(entries) and (shared := common_length(entries[place][0], keys)) > most:
            best, most = (shared, entries[place][1]), shared
    return best


def longest_start(entries: list[tuple[Keys, Value]], keys: Keys) -> tuple[int, Value] | None:
    """As `closest`, but only of the entries with which `keys` begins."""
    while at := bisect_right(entries, keys, key=itemgetter(0)):
        start, value = entries[at - 1]
        if keys[: len(start)] == start:
            return len(start), value
        keys = keys[: common_length(start, keys)]
    return None


class PrefixIndex:
    """A tree of pages. Its keys are compared in full, so a page matches to the token."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._children: dict[int, list[tuple[Keys, int]]] = {}
        self._places: dict[int, tuple[int, Keys]] = {}
        self.pages = self._places.keys()

    def add(self, parent: int, keys: Keys, pages: Sequence[int]) -> None:
        """Successive pages, with the keys of all. One that has grown may be added again."""
        size, places, children, at = self._page_size, self._places, self._children, 0
        for page in pages:
            if page in places:
                self.discard(page)
            own = keys[at : at + size]
            places[page] = parent, own
            if parent in children:
                insort(children[parent], (own, page))
            else:
                children[parent] = [(own, page)]
            parent, at = page, at + size

    def hide(self, pages: Sequence[int]) -> None:
        """They stay listed, so that none is used again while a child still names it."""
        for page in pages:
            if page in self._places:
                self.add(_NOWHERE, self._places[page][1], [page])

    def discard(self, page: int) -> None:
        self.discard_all((page,))

    def discard_all(self, pages: Sequence[int]) -> None:
        places, children = self._places, self._children
        for page in pages:
            if place := places.pop(page, None):
                parent, keys = place
                siblings = children[parent]
                if len(siblings) == 1:
                    del children[parent]
                else:
                    del siblings[bisect_left(siblings, (keys, page))]

    def match(
        self, keys: list[int], end: int, known: Sequence[int], skipped: Collection[int] = ()
    ) -> tuple[list[int], int]:
        """Follow `keys[:end]` on from the full pages `known`, through none of `skipped`.

        Returns the further pages, of which the last may match in part, and the position reached.
        """
        size = self._page_size
        pages: list[int] = []
        parent, position = known[-1] if known else ROOT, len(known) * size
        while position < end and not position % size and parent in self._children:
            run = tuple(keys[position : min(position + size, end)])
            if not (found := closest(self._children[parent], run, skipped)):
                break
            position, parent = position + found[0], found[1]
            pages.append(parent)
        return pages, position
