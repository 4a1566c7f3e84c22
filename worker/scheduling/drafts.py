"""Guesses how a sequence goes on, and picks the guesses that are worth their cost.

A guess comes from where the last tokens stood before. Its cost is learned from the times of steps.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from statistics import median

# The chance that a match of 1, 2, ... tokens goes on, until the sequence has shown otherwise.
_EXPECTED = (0.2, 0.35, 0.5, 0.6, 0.65, 0.7, 0.75, 0.85)
_LONG = len(_EXPECTED)  # all matches from this length on count alike
_TRUST = 3.0  # those chances weigh as much as this many guesses
_FADE = 0.95  # of what earlier guesses weigh, with each new one
_COPYING = 3  # a match of this length marks the passage that is being copied

_GUESSED_COST = 0.1  # of a plain step, for each drafted token
_LEAST_COST = 0.02  # noise can make drafts look free
_TRIAL_TOKENS = 4  # in a step, while their cost is a guess
_ENOUGH = 2  # timings, to go by
_PLAIN_EVERY = 40  # steps: one without drafts keeps the comparison fresh as sequences grow
_FORGET_AFTER = 512  # steps without drafts: a busy moment must not turn them off for good
_MARGIN = 1.05  # by which a step with drafts must be expected to win


class Drafter:
    """Follows a list of tokens as it grows.

    Every guess is checked against the token that comes, so it learns its odds at no cost to the
    model, whether or not its drafts are used.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = "".join(map(chr, tokens))  # a character for each token, for `str.find`
        self._source = 0  # the position of the token that is expected next,
        self._matched = 0  # and how many before it equal the last ones
        self._passage = 0  # where copying last stood
        self._hits = [0.0] * _LONG
        self._guesses = [0.0] * _LONG
        self._search()

    def catch_up(self) -> None:
        """Take in the tokens that were appended."""
        for token in self._tokens[len(self._text) :]:
            self._text += chr(token)
            hit = self._matched > 0 and self._tokens[self._source] == token
            if self._matched:
                kind = min(self._matched, _LONG) - 1
                self._hits[kind] = _FADE * self._hits[kind] + hit
                self._guesses[kind] = _FADE * self._guesses[kind] + 1
            if hit:
                self._source, self._matched = self._source + 1, self._matched + 1
            else:
                self._search()
            if self._matched >= _COPYING:
                self._passage = self._source

    def draft(self) -> Iterator[tuple[int, float]]:
        """Tokens, each with the chance that it and all before it are right."""
        period, chance, ahead = len(self._text) - self._source, 1.0, 0
        while self._matched:
            kind = min(self._matched + ahead, _LONG) - 1
            chance *= (self._hits[kind] + _TRUST * _EXPECTED[kind]) / (self._guesses[kind] + _TRUST)
            yield self._tokens[self._source + ahead % period], chance
            ahead += 1

    def _search(self) -> None:
        """The longest match. After an edit copying goes on nearby, so that place is tried first."""
        text, end = self._text, len(self._text) - 1
        self._matched = 0
        for length in range(1, min(_LONG, end) + 1):
            last = text[-length:]
            at = text.find(last, max(self._passage - length, 0), end)
            if at < 0 and (at := text.rfind(last, 0, end)) < 0:
                return
            self._source, self._matched = at + length, length


class DraftCost:
    """Steps with drafts are compared with plain steps of the same batch: a list of keys."""

    def __init__(self) -> None:
        self._batch: list[int] = []
        self._plain: deque[float] = deque(maxlen=3)  # seconds
        self._costs: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=7))  # by batch size
        self._since_plain = self._since_drafts = 0

    def most(self, batch: list[int]) -> float:
        """How many drafted tokens the next step of these sequences may have."""
        if batch != self._batch or len(self._plain) < _ENOUGH or self._since_plain >= _PLAIN_EVERY:
            return 0
        return _TRIAL_TOKENS if len(self._costs[len(batch)]) < _ENOUGH else float("inf")

    def of_token(self, size: int) -> float:
        """As a share of a plain step of `size` sequences."""
        costs = self._costs[size]
        return max(median(costs), _LEAST_COST) if len(costs) >= _ENOUGH else _GUESSED_COST

    def worthwhile(self, size: int, chances: Sequence[float]) -> int:
        """How many of the likeliest drafted tokens give the most tokens a second."""
        cost, tokens = self.of_token(size), float(size)
        best, best_rate = 0, size * _MARGIN
        for count, chance in enumerate(chances, 1):
            tokens += chance
            if (rate := tokens / (1 + count * cost)) > best_rate:
                best, best_rate = count, rate
        return best

    def record(self, batch: list[int], drafted: int, seconds: float) -> None:
        if drafted:
            plain = max(median(self._plain), 1e-9)
            self._costs[len(batch)].append((seconds / plain - 1) / drafted)
            self._since_plain, self._since_drafts = self._since_plain + 1, 0
            return
        if batch != self._batch:
            self._batch = batch
            self._plain.clear()
        self._plain.append(seconds)
        self._since_plain, self._since_drafts = 0, self._since_drafts + 1
        if self._since_drafts % _FORGET_AFTER == 0:
            self._costs.clear()
