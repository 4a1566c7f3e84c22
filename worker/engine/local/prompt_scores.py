"""The log-probabilities of a prompt's own tokens, and a memory of those of earlier prompts."""

from bisect import bisect_left, insort
from collections import OrderedDict
from operator import itemgetter

import numpy as np
from torch import Tensor

from blockq.protocol.result import Alternative, PromptLogprob
from blockq.worker.engine.sampling.draw import LEAST_LOGPROB, to_device
from blockq.worker.engine.text.detokenizer import Vocabulary
from blockq.worker.scheduling.memory.prefixes import Keys, closest

_REMEMBERED_BYTES = 32 << 20
_BYTES_PER_KEY = 40  # a number in a tuple


class PromptScores:
    """Row i is about token i + 1: first that token itself, and then the likeliest in its place."""

    def __init__(self, tokens: list[int], alternatives: int) -> None:
        self.alternatives = alternatives
        self.rows = len(tokens) - 1
        self.ids = np.empty((self.rows, 1 + alternatives), np.int32)
        self.values = np.empty((self.rows, 1 + alternatives), np.float32)
        self.ids[:, 0] = tokens[1:]
        self._first = tokens[0]

    def record(self, start: int, logits: Tensor) -> bool:
        """`logits` are those after each token from position `start` on. False if not finite."""
        rows = slice(start, min(start + len(logits), self.rows))
        logprobs = logits[: rows.stop - start].log_softmax(dim=1)
        if self.alternatives:
            self.ids[rows, 1:] = logprobs.topk(self.alternatives, dim=1).indices.cpu().numpy()
        values = logprobs.gather(1, to_device(self.ids[rows].astype(np.int64), logits))
        self.values[rows] = values.clamp(min=LEAST_LOGPROB).cpu().numpy()
        return not np.isnan(self.values[rows]).any()

    def entries(self, vocabulary: Vocabulary) -> list[PromptLogprob]:
        describe = vocabulary.describe
        entries: list[PromptLogprob] = [{**describe(self._first), "logprob": None, "top": []}]
        for ids, values in zip(self.ids.tolist(), self.values.tolist(), strict=True):
            top: list[Alternative] = [
                {**describe(token), "logprob": value}
                for token, value in zip(ids[1:], values[1:], strict=True)
            ]
            entries.append({**describe(ids[0]), "logprob": values[0], "top": top})
        return entries


class ScoreMemory:
    """With the KV of a shared start, these spare a prompt all work on that start.

    Prompts are known by their keys, so that none is found from outside its namespace.
    """

    def __init__(self) -> None:
        self._sorted: list[tuple[Keys, PromptScores]] = []
        self._names: OrderedDict[PromptScores, Keys] = OrderedDict()  # the latest used last
        self._bytes = 0

    def remember(self, scores: PromptScores, keys: list[int], known: int) -> None:
        """The first `known` rows are filled in. A prompt may be given again when it has more."""
        if scores in self._names:
            self._forget(scores)
        name = self._names[scores] = (scores.alternatives, *keys[: known + 1])
        insort(self._sorted, (name, scores), key=itemgetter(0))
        self._bytes += _size(scores)
        while self._bytes > _REMEMBERED_BYTES:
            self._forget(next(iter(self._names)))

    def recall(self, scores: PromptScores, keys: list[int], known: int) -> int:
        """Fill in what is remembered past the `known` rows. Returns how many are known now."""
        found = closest(self._sorted, (scores.alternatives, *keys))
        # What two names share begins with the count of alternatives, and a token that has no row.
        if found is None or (end := found[0] - 2) <= known:
            return known
        self._names.move_to_end(source := found[1])
        scores.ids[known:end] = source.ids[known:end]
        scores.values[known:end] = source.values[known:end]
        return end

    def _forget(self, scores: PromptScores) -> None:
        name = self._names.pop(scores)
        del self._sorted[self._sorted.index((name, scores), bisect_left(self._sorted, (name,)))]
        self._bytes -= _size(scores)


def _size(scores: PromptScores) -> int:
    return scores.ids.nbytes + scores.values.nbytes + (scores.rows + 20) * _BYTES_PER_KEY
