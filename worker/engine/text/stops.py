"""Finds stop strings in text that arrives in pieces."""

import re
from collections.abc import Mapping, Sequence

from blockq.worker.engine.text.parsing.marks import undecided_from

# Decoded text never holds a surrogate, so one can stand for a special token.
_STAND_INS = range(0xD800, 0xE000)
_STAND_IN = re.compile("[\ud800-\udfff]")


class Stops:
    """A request's stop strings. One may name special tokens, although no text shows them."""

    def __init__(self, strings: Sequence[str], special: Mapping[str, int]) -> None:
        """`special` has the model's special tokens, by name."""
        together = "\0".join(strings)
        named = sorted((name for name in special if name in together), key=len, reverse=True)
        stand_ins = dict(zip(named, map(chr, _STAND_INS), strict=False))
        self.stand_ins = {special[name]: stand_in for name, stand_in in stand_ins.items()}
        self.strings = list(strings)  # a model may also spell a name out, in ordinary tokens
        if stand_ins:
            names = re.compile("|".join(map(re.escape, stand_ins)))
            self.strings += [names.sub(lambda found: stand_ins[found[0]], each) for each in strings]

    @staticmethod
    def without_stand_ins(text: str) -> str:
        return _STAND_IN.sub("", text)


class StopMatcher:
    """Passes text through, up to the first stop string to be completed.

    Text that may be the start of a stop string is held back. The outcome does not depend on how
    the text is cut into pieces.
    """

    __slots__ = ("_held", "_stops", "stopped")

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def feed(self, piece: str, final: bool = False, may_stop: bool = True) -> str:
        """The text that is now known to come before any stop string. The `final` piece ends it."""
        if self.stopped:
            return ""
        text = self._held + piece
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and may_stop:
            self.stopped = True
            return text[: min(found)[1]]
        safe = len(text) if final else undecided_from(text, self._stops)
        self._held = text[safe:]
        return text[:safe]
