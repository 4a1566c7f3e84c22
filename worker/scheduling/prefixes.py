"""Finds the pages that hold the KV of a run of tokens."""

from bisect import bisect_left, insort
from collections.abc import Container
from typing import TypeVar

Tokens = tuple[int, ...]
Value = TypeVar("Value")

ROOT = -1  # the parent of a sequence's first page


def common_length(left: Tokens, right: Tokens) -> int:
    for length, (one, other) in enumerate(zip(left, right, strict=False)):
        if one != other:
            return length
    return min(len(left), len(right))


def closest(
    entries: list[tuple[Tokens, Value]], tokens: Tokens, skipped: Container[Value] = ()
) -> tuple[int, Value] | None:
    """The longest start that `tokens` shares with one of the sorted `entries`, and its value."""
    at = bisect_left(entries, (tokens,))
    if at < len(entries) and entries[at][0] == tokens and entries[at][1] not in skipped:
        return len(tokens), entries[at][1]
    best, most = None, 0
    for side in (range(at, len(entries)), range(at - 1, -1, -1)):
        nearest = next((entries[i] for i in side if entries[i][1] not in skipped), None)
        if nearest and (shared := common_length(nearest[0], tokens)) > most:
            best, most = (shared, nearest[1]), shared
    return best


class PrefixIndex:
    """A tree of pages. Tokens are compared, not hashed, so a hit is never false."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._children: dict[int, list[tuple[Tokens, int]]] = {}
        self._places: dict[int, tuple[int, Tokens]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._places

    def add(self, parent: int, tokens: Tokens, page: int) -> None:
        """A page that is not full may be added again when it has grown."""
        self.discard(page)
        self._places[page] = parent, tokens
        insort(self._children.setdefault(parent, []), (tokens, page))

    def discard(self, page: int) -> None:
        if page in self._places:
            parent, tokens = self._places.pop(page)
            siblings = self._children[parent]
            del siblings[bisect_left(siblings, (tokens, page))]
            if not siblings:
                del self._children[parent]

    def match(
        self, tokens: list[int], end: int, known: list[int], skipped: Container[int] = ()
    ) -> tuple[list[int], int]:
        """Follow `tokens[:end]` on from the full pages `known`, through none of `skipped`.

        Returns the further pages, of which the last may match in part, and the position reached.
        """
        size = self._page_size
        pages: list[int] = []
        parent, position = known[-1] if known else ROOT, len(known) * size
        while position < end and not position % size and parent in self._children:
            run = tuple(tokens[position : min(position + size, end)])
            if not (found := closest(self._children[parent], run, skipped)):
                break
            position, parent = position + found[0], found[1]
            pages.append(parent)
        return pages, position
