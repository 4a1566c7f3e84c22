"""Turns a request's labels into the tokens whose log-probabilities make their scores."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from blockq.protocol.request import Request
from blockq.worker.engine.labels import ends_label, scores_to_the_end
from blockq.worker.engine.local.sequences import LabelTokens
from blockq.worker.engine.text.detokenizer import Vocabulary
from blockq.worker.engine.text.encoder import PromptEncoder


class LabelEncoder:
    def __init__(
        self, encoder: PromptEncoder, vocabulary: Vocabulary, size: int, end_tokens: frozenset[int]
    ) -> None:
        self._encoder, self._vocabulary = encoder, vocabulary
        self._size, self._end_tokens = size, end_tokens

    def encode(self, request: Request, before: int) -> list[LabelTokens]:
        """They follow `before` tokens."""
        texts = request.labels or []
        encoded = [self._encoder.encode_label(text, before) for text in texts]
        if not scores_to_the_end(request, encoded):
            return [LabelTokens(*each) for each in zip(texts, encoded, strict=True)]
        longest = max(range(len(texts)), key=lambda at: len(encoded[at]))
        self._encoder.encode_label(texts[longest], before + 1)  # its end must fit too
        # The point after "3" is no end where "3.5" is a label too.
        going_on: dict[tuple[int, ...], list[int]] = {}
        open_starts: list[tuple[int, ...]] = []
        for tokens in sorted(map(tuple, encoded)):
            open_starts = [start for start in open_starts if tokens[: len(start)] == start]
            for start in open_starts:
                going_on.setdefault(start, []).extend(tokens[len(start) : len(start) + 1])
            open_starts.append(tokens)
        return [
            LabelTokens(text, tokens, self._endings_without(going_on.get(tuple(tokens))))
            for text, tokens in zip(texts, encoded, strict=True)
        ]

    def _endings_without(self, tokens: list[int] | None) -> NDArray[np.int64]:
        return np.setdiff1d(self._endings, tokens) if tokens else self._endings

    @cached_property
    def _endings(self) -> NDArray[np.int64]:
        """The model's end tokens, and those that start with a line break or punctuation."""
        found = {token for token in range(self._size) if ends_label(self._vocabulary.name(token))}
        ends = {token for token in self._end_tokens if token < self._size}
        return np.array(sorted((found - self._vocabulary.special) | ends), np.int64)
