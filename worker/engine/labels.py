"""Decides whether a label's score includes that the answer ends after it, and what ends it."""

import unicodedata
from collections.abc import Sequence
from itertools import pairwise

from blockq.protocol.request import Request


def scores_to_the_end(request: Request, tokens: Sequence[list[int]] = ()) -> bool:
    """`tokens` are those of each label, where they are known.

    A label has all the probability of one that it begins, which otherwise could never win.
    """
    return request.whole_labels or _one_begins_another(request.labels or (), tokens)


def ends_label(token: str) -> bool:
    """Whether a token with this text, after a label, shows that the answer goes no further."""
    start = token.lstrip(" ")[:1]
    return bool(start) and (start in "\r\n" or unicodedata.category(start).startswith("P"))


def _one_begins_another(texts: Sequence[str], tokens: Sequence[list[int]]) -> bool:
    # In sorted order, a start comes right before something that it begins.
    return any(second.startswith(first) for first, second in pairwise(sorted(texts))) or any(
        second[: len(first)] == first for first, second in pairwise(sorted(tokens))
    )
