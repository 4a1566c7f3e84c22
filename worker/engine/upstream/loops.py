"""Watches text for a loop. Servers stream text and not tokens, so it is cut into their like."""

import re

from blockq.protocol.request import Request
from blockq.worker.engine.loops import LoopDetector
from blockq.worker.engine.upstream.dialects import Dialect

_TOKEN = re.compile(r" ?[A-Za-z]{1,8}| ?[^\W\d\u2e80-\U0010ffff]{1,4}|(\W)\1{0,7}|.", re.DOTALL)


class LoopWatch:
    def __init__(self, request: Request, dialect: Dialect) -> None:
        self._detector = LoopDetector(min_tokens=request.min_tokens)
        # These send each token alone. Others join them by chance, which would hide a repetition.
        self._trusts_pieces = dialect.name in ("llamacpp", "ollama")
        self._tokens: list[str] = []
        self._held = ""

    def found(self, piece: str) -> bool:
        """Whether the text is a loop, now that `piece` has come."""
        tokens = [token[0] for token in _TOKEN.finditer(self._held + piece)]
        self._held = tokens.pop() if tokens and not self._trusts_pieces else ""
        self._tokens += tokens
        return self._detector.found(self._tokens)
