"""Finds where a reply has fallen into a loop, which only the end of the context would stop."""

import sys
from collections.abc import Hashable, Sequence

from blockq.protocol.request import Request

# A loop is one run of tokens, over and over. Honest answers repeat themselves too, in a refrain or
# a table of zeros, so it has to be this long, and to hold this many whole copies of the run.
_LEAST_TOKENS = 400
_LEAST_COPIES = 4
_STRIDE = 32  # tokens between two looks
# If the last n tokens of a loop hold its run one to three times, they last came exactly one run
# earlier. So a search with each of these finds every run that is no longer than the last.
_SEARCHED = (200, 600, 1800, 5400)


class LoopDetector:
    """Follows one growing sequence: of tokens, or of whatever stands for them.

    It looks only at fixed lengths, so its verdict does not depend on how often it is asked.
    """

    def __init__(self, start: int = 0, least: int = 0) -> None:
        """The reply begins at item `start`, and may not end before it has `least` items."""
        self.due = start + max(_LEAST_TOKENS, least)  # the length at which it looks next
        self._read = start
        self._recent = ""  # a character for each item, the newest first, since text searches fast

    def found(self, items: Sequence[Hashable]) -> bool:
        """Whether `items`, all so far, hold a loop. If so, it was found after `due` of them."""
        while self.due <= len(items):
            new = [chr(hash(item) % sys.maxunicode) for item in items[self._read : self.due]]
            self._recent = "".join(reversed(new)) + self._recent[: _LEAST_COPIES * _SEARCHED[-1]]
            self._read = self.due
            if _starts_with_loop(self._recent):
                return True
            self.due += _STRIDE
        return False


def loop_detector(request: Request, start: int = 0) -> LoopDetector | None:
    """None with `max_tokens` or `ignore_eos`, which say how long the answer may be."""
    ends_at_loops = request.open_ended and not request.ignore_eos
    return LoopDetector(start, request.min_tokens) if ends_at_loops else None


def _starts_with_loop(text: str) -> bool:
    for count in _SEARCHED:
        if (period := text.find(text[:count], 1, 2 * count)) < 0:
            continue
        length = max(_LEAST_TOKENS, _LEAST_COPIES * period)
        if text.startswith(text[: length - period], period):
            return True
    return False
