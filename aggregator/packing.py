"""What goes together into a block."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol, TypeVar

TOKEN_BYTES = 4
SHARED_TOKENS = 64  # a shorter prefix saves too little to disturb the order for
_DEPTH = 8  # of prefixes within prefixes


class Packable(Protocol):
    @property
    def length(self) -> int:
        """Of the prompt, in tokens."""

    @property
    def head(self) -> bytes:
        """The start of the prompt, TOKEN_BYTES to a token."""


Item = TypeVar("Item", bound=Packable)


def pack(items: Sequence[Item], block_size: int, sort: bool) -> list[Sequence[Item]]:
    """Shortest first. Requests that share a long prefix stay together, where the shortest goes."""
    if sort:
        items = sorted(items, key=lambda item: item.length)
        if block_size > 1:
            items = [items[index] for index in _group([item.head for item in items])]
    return [items[start : start + block_size] for start in range(0, len(items), block_size)]


def _group(heads: Sequence[bytes]) -> list[int]:
    alphabetical = sorted(range(len(heads)), key=heads.__getitem__)
    shared = [_shared_tokens(heads[a], heads[b]) for a, b in pairwise(alphabetical)]

    def order(start: int, end: int, depth: int) -> list[int]:
        if end - start <= 2 or depth == _DEPTH:
            return sorted(alphabetical[start:end])
        # What the whole range shares, such as a system prompt, tells its members nothing.
        enough = min(shared[start : end - 1]) + SHARED_TOKENS
        cuts = [start, *(at + 1 for at in range(start, end - 1) if shared[at] < enough), end]
        groups = sorted(order(first, last, depth + 1) for first, last in pairwise(cuts))
        return [index for group in groups for index in group]

    return order(0, len(heads), 0)


def _shared_tokens(a: bytes, b: bytes) -> int:
    low, high = 0, min(len(a), len(b)) // TOKEN_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        if a[: middle * TOKEN_BYTES] == b[: middle * TOKEN_BYTES]:
            low = middle
        else:
            high = middle - 1
    return low
