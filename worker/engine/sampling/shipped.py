"""The settings of a model's generation_config.json, other than those of the draw itself."""

import logging
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from blockq.protocol.errors import SetupError
from blockq.worker.engine.sampling.draw import Bias

logger = logging.getLogger(__name__)

Run = tuple[int, ...]

# Finite, so that a token is still found if a mask leaves only banned ones.
_BANNED = -1e30

# Each with the value at which it does nothing. Without these, a text is not what its makers meant.
_REFUSED: dict[str, Any] = {
    "encoder_repetition_penalty": 1,
    "force_words_ids": [],
    "guidance_scale": 1,
    "sequence_bias": [],
    "watermarking_config": None,
}
# These only search in another way among the texts that the model finds likely.
_NOT_HONOURED: dict[str, Any] = {
    "dola_layers": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "length_penalty": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
}


def check_shipped(generation_config: Any) -> None:
    """Raises SetupError if the model's text would be wrong."""

    def in_use(settings: dict[str, Any]) -> str:
        return ", ".join(
            name
            for name, neutral in settings.items()
            if getattr(generation_config, name, None) not in (None, neutral)
        )

    if names := in_use(_REFUSED):
        raise SetupError(
            f"the model's generation_config.json sets {names}, which blockq cannot apply; "
            "to run the model without, remove that from a copy of its folder"
        )
    if names := in_use(_NOT_HONOURED):
        logger.warning("the model ships ways to search for text that are not honoured: %s", names)


def min_tokens_of(generation_config: Any, before: int) -> int:
    """Its `min_length` counts the `before` tokens that the decoder has read, too."""
    new, whole = (getattr(generation_config, n, None) for n in ("min_new_tokens", "min_length"))
    return max((whole or 0) - before if new is None else int(new), 0)


def stops_of(generation_config: Any) -> list[str]:
    given = getattr(generation_config, "stop_strings", None) or ()
    return list(filter(None, [given] if isinstance(given, str) else given))


@dataclass(frozen=True, slots=True)
class BanRules:
    runs: dict[Run, frozenset[int]]  # the tokens that may never follow each
    at_first: frozenset[int]
    ngram: int  # no run of this many tokens may come twice; 0 if any may
    prompt_ngram: int  # and none of this many may be copied from the prompt

    @classmethod
    def of(cls, generation_config: Any, vocabulary: int, ends: frozenset[int]) -> Self | None:
        def listed(name: str) -> list[Any]:
            return list(getattr(generation_config, name, None) or ())

        def size(name: str) -> int:
            return max(getattr(generation_config, name, None) or 0, 0)

        # As in transformers, an end token is no bad word.
        words = [run for run in listed("bad_words_ids") if len(run) > 1 or set(run) - ends]
        runs: dict[Run, frozenset[int]] = {}
        for *start, last in words + [[token] for token in listed("suppress_tokens")]:
            if 0 <= last < vocabulary:
                runs[tuple(start)] = runs.get(tuple(start), frozenset()) | {last}
        at_first = frozenset(t for t in listed("begin_suppress_tokens") if 0 <= t < vocabulary)
        ngrams = size("no_repeat_ngram_size"), size("encoder_no_repeat_ngram_size")
        return cls(runs, at_first, *ngrams) if runs or at_first or any(ngrams) else None


class Bans:
    """The tokens that one variant may not write next. Its `head` counts as written."""

    def __init__(self, rules: BanRules, head: list[int], prompt: list[int]) -> None:
        self._rules = rules
        self._followers: defaultdict[Run, set[int]] = defaultdict(set)
        for tokens, size in ((head, rules.ngram), (prompt, rules.prompt_ngram)):
            for end in range(size - 1, len(tokens)) if size else ():
                self._followers[tuple(tokens[end + 1 - size : end])].add(tokens[end])
        sizes = filter(None, (rules.ngram, rules.prompt_ngram))
        self._lengths = {*map(len, rules.runs), *(size - 1 for size in sizes)}
        self._recent = deque(head, max(self._lengths, default=0))
        self._at_first = rules.at_first

    def count(self, token: int) -> None:
        self._at_first = frozenset()
        if self._rules.ngram and (start := self._last(self._rules.ngram - 1)) is not None:
            self._followers[start].add(token)
        self._recent.append(token)

    def bias(self) -> Bias | None:
        banned = set(self._at_first)
        for start in map(self._last, self._lengths):
            if start is not None:
                banned.update(self._rules.runs.get(start, ()), self._followers.get(start, ()))
        if not banned:
            return None
        return Bias(np.fromiter(banned, np.int64), np.full(len(banned), _BANNED, np.float32))

    def _last(self, count: int) -> Run | None:
        recent = tuple(self._recent)
        return recent[len(recent) - count :] if count <= len(recent) else None
