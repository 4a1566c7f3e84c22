"""What decides, besides its tokens, whose KV a sequence may reuse."""

import hashlib
from dataclasses import dataclass
from typing import Self

_MARKED = 1 << 62  # above every token, and within a signed 64-bit number


@dataclass(frozen=True, slots=True)
class Namespace:
    """Marks in a sequence. From a mark on, only sequences with the same mark share KV.

    A cache salt marks the end of the named prompt. Whatever changes all of the KV marks position
    0, and content that tokens only stand in for marks its first position with its digest.
    """

    marks: tuple[tuple[int, str], ...] = ()

    def marked(self, position: int, kind: str, name: str) -> Self:
        return type(self)((*self.marks, (position, f"{kind} {name}")))

    def keys(self, tokens: list[int]) -> list[int]:
        """What the index, the pins and the disk know these tokens by. It may be `tokens` itself.

        They all match a sequence from its start, so one changed key sets all that follows apart.
        """
        keys = tokens.copy() if self.marks else tokens
        for position, mark in self.marks:
            if position < len(keys):
                digest = hashlib.sha256(f"{keys[position]} {mark}".encode()).digest()
                keys[position] = _MARKED | int.from_bytes(digest) % _MARKED
        return keys


SHARED = Namespace()
