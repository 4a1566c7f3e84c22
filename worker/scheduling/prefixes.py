"""Finds the pages that hold the KV of a run of tokens."""

from bisect import bisect_left, insort
from typing import TypeVar

Tokens = tuple[int, ...]
Value = TypeVar("Value")

ROOT = -1  # the parent of a sequence's first page


def common_length(left: Tokens, right: Tokens) -> int:
    for length, (one, other) in enumerate(zip(left, right, strict=False)):
        if one != other:
            return length
    return min(len(left), len(right))


def closest(entries: list[tuple[Tokens, Value]], tokens: Tokens) -> tuple[int, Value]:
    """The longest start that `tokens` shares with one of the sorted `entries`, and its value."""
    at = bisect_left(entries, (tokens,))
    if at < len(entries) and entries[at][0] == tokens:
        return len(tokens), entries[at][1]
    neighbours = entries[max(at - 1, 0) : at + 1]
    shared = ((common_length(held, tokens), value) for held, value in neighbours)
    return max(shared, key=lambda match: match[0])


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

    def match(self, tokens: list[int], end: int, known: list[int]) -> tuple[list[int], int]:
        """Follow `tokens[:end]` on from the full pages `known`.

        Returns the further pages, of which the last may match in part, and the position reached.
        """
        size = self._page_size
        pages: list[int] = []
        parent, position = known[-1] if known else ROOT, len(known) * size
        while position < end and parent in self._children:
            run = tuple(tokens[position : min(position + size, end)])
            shared, parent = closest(self._children[parent], run)
            if shared:
                pages.append(parent)
                position += shared
            if shared < size:
                break
        return pages, position
