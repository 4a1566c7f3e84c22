"""Turns a request's labels into the tokens whose log-probabilities make their scores."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from blockq.protocol.request import Request
from blockq.worker.engine.labels import ends_label, scores_to_the_end
from blockq.worker.engine.text.detokenizer import Vocabulary
from blockq.worker.engine.text.encoder import PromptEncoder

END = -1  # in the place of a token: any of a label's endings

_REMEMBERED = 16  # lists of labels,
_REMEMBERED_CHARACTERS = 1 << 16  # of up to this size each


@dataclass(frozen=True, slots=True)
class LabelTokens:
    text: str
    path: list[int]  # its tokens, and then `END` if it has endings
    endings: NDArray[np.int64] | None = None  # if its score includes that one of these follows,
    going_on: Collection[int] = ()  # except for those with which longer labels go on

    def own_endings(self) -> NDArray[np.int64]:
        """Made at each use, since remembered labels would each keep thousands of tokens."""
        assert self.endings is not None
        return self.endings[np.isin(self.endings, list(self.going_on), invert=True)]

    @property
    def token_count(self) -> int:
        return len(self.path) - (self.endings is not None)


class LabelEncoder:
    def __init__(
        self, encoder: PromptEncoder, vocabulary: Vocabulary, size: int, end_tokens: frozenset[int]
    ) -> None:
        self._encoder, self._vocabulary = encoder, vocabulary
        self._size, self._end_tokens = size, end_tokens
        self._remembered = lru_cache(_REMEMBERED)(self._encode)

    def encode(self, request: Request, before: int) -> list[LabelTokens]:
        """They follow `before` tokens. The list may be another request's too."""
        texts = tuple(request.labels or ())
        small = sum(map(len, texts)) <= _REMEMBERED_CHARACTERS
        labels = (self._remembered if small else self._encode)(texts, request.whole_labels)
        longest = max(labels, key=lambda label: len(label.path))
        # This checks that it fits, with its end.
        self._encoder.encode_label(longest.text, before + (longest.endings is not None))
        return labels

    def _encode(self, texts: tuple[str, ...], whole: bool) -> list[LabelTokens]:
        encoded = [self._encoder.encode_label(text, 1) for text in texts]
        if not scores_to_the_end(Request(labels=list(texts), whole_labels=whole), encoded):
            return [LabelTokens(*each) for each in zip(texts, encoded, strict=True)]
        # The point after "3" is no end where "3.5" is a label too.
        going_on: dict[tuple[int, ...], set[int]] = {}
        open_starts: list[tuple[int, ...]] = []
        for tokens in sorted(map(tuple, encoded)):
            open_starts = [start for start in open_starts if tokens[: len(start)] == start]
            for start in open_starts:
                going_on.setdefault(start, set()).update(tokens[len(start) : len(start) + 1])
            open_starts.append(tokens)
        return [
            LabelTokens(text, [*tokens, END], self._endings, going_on.get(tuple(tokens), ()))
            for text, tokens in zip(texts, encoded, strict=True)
        ]

    @cached_property
    def _endings(self) -> NDArray[np.int64]:
        """The model's end tokens, and those that start with a line break or punctuation."""
        found = {token for token in range(self._size) if ends_label(self._vocabulary.name(token))}
        ends = {token for token in self._end_tokens if token < self._size}
        return np.array(sorted((found - self._vocabulary.special) | ends), np.int64)
