"""What goes together into a block."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Protocol, TypeVar

BLOCK_BYTES = 1 << 20
TOKEN_BYTES = 4
SHARED_TOKENS = 16  # a shorter prefix saves too little to disturb the order for
WARM_TOKENS = 64  # a shorter start is not worth choosing a worker for
_START_TOKENS = [round(WARM_TOKENS * 2 ** (step / 3)) for step in range(25)]  # to 16,384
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
            cuts = _cuts([item.head for item in items], block_size)
            return [items[start:end] for start, end in pairwise(cuts)]
    return [items[start : start + block_size] for start in range(0, len(items), block_size)]


def within_bytes(block: Sequence[Item], size: Callable[[Item], int]) -> Iterator[Sequence[Item]]:
    """A worker takes a block whole, so one of large requests is cut into several."""
    start = total = 0
    for at, own in enumerate(map(size, block)):
        if at > start and total + own > BLOCK_BYTES:
            yield block[start:at]
            start, total = at, 0
        total += own
    yield block[start:]


def split(block: Sequence[Item], belong: Callable[[Item, Item], bool]) -> list[Sequence[Item]]:
    """Between neighbours that do not `belong` together."""
    cuts = [at for at in range(1, len(block)) if not belong(block[at - 1], block[at])]
    return [block[start:end] for start, end in pairwise([0, *cuts, len(block)])]


def starts(head: bytes, salt: str, neighbour: bytes = b"") -> str:
    """Hashes of ever longer starts of a prompt, by which a worker that has its KV is found.

    One of them is the start that it shares with its `neighbour` in the next or the previous block.
    """
    if len(head) < WARM_TOKENS * TOKEN_BYTES:
        return ""
    hashes, crc, done = [], zlib.crc32(salt.encode()), 0
    shared = shared_tokens(head, neighbour) // SHARED_TOKENS * SHARED_TOKENS
    for tokens in sorted({*_START_TOKENS, max(shared, WARM_TOKENS)}):
        if (end := tokens * TOKEN_BYTES) > len(head):
            break
        crc, done = zlib.crc32(head[done:end], crc), end
        hashes.append(f"{tokens}:{crc:x}")
    return " ".join(hashes)


def _cuts(heads: Sequence[bytes], block_size: int) -> Iterator[int]:
    """A block may be left up to half empty, so that a group is not parted."""
    start = 0
    while (end := start + block_size) < len(heads):
        yield start
        parted = shared_tokens(heads[end - 1], heads[end]) >= SHARED_TOKENS
        places = range(end, start + (block_size - 1) // 2, -1) if parted else [end]
        shared = {at: shared_tokens(heads[at - 1], heads[at]) for at in places}
        enough = min(shared.values()) + SHARED_TOKENS
        start = next(at for at in places if shared[at] < enough)
    yield from sorted({start, len(heads)})


def _group(heads: Sequence[bytes]) -> list[int]:
    if len({head[: SHARED_TOKENS * TOKEN_BYTES] for head in heads}) == len(heads):
        return list(range(len(heads)))
    alphabetical = sorted(range(len(heads)), key=heads.__getitem__)
    shared = [shared_tokens(heads[a], heads[b]) for a, b in pairwise(alphabetical)]

    def order(start: int, end: int, depth: int) -> list[int]:
        if end - start <= 2 or depth == _DEPTH:
            return sorted(alphabetical[start:end])
        # What the whole range shares, such as a system prompt, tells its members nothing.
        enough = min(shared[start : end - 1]) + SHARED_TOKENS
        cuts = [start, *(at + 1 for at in range(start, end - 1) if shared[at] < enough), end]
        if len(cuts) > end - start:  # no two belong together
            return sorted(alphabetical[start:end])
        groups = sorted(order(first, last, depth + 1) for first, last in pairwise(cuts))
        return [index for group in groups for index in group]

    return order(0, len(heads), 0)


def shared_tokens(a: bytes, b: bytes) -> int:
    low, high = 0, min(len(a), len(b)) // TOKEN_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        if a[: middle * TOKEN_BYTES] == b[: middle * TOKEN_BYTES]:
            low = middle
        else:
            high = middle - 1
    return low
