"""How many rows with several steps may be under way, so that a next step still finds its KV.

A worker drops the KV that it has not used for longest. Between two steps of a row come those of
the other open rows, so all of these together must fit its cache. Where a small window saves
nothing, it is widened, so that it neither starves the job nor leaves the workers idle.
"""

import math
from collections.abc import Sequence

from blockq.protocol.result import Result
from blockq.store.queue.crowd import Crowd

_SHARE = 0.6  # of a cache whose size is known
_DEVIATIONS = 1.5  # by which one worker's open rows may exceed its even part
_FIRST_GUESS = 16_384  # tokens, of one whose size is not
_MOST_ROWS, _FEWEST_ROWS = 1024, 2
_WORTH_KEEPING = 32  # tokens that a step shares with the one before it
_TAIL = 1.15  # later steps add their own questions and answers to a row's text
_BYTES_FOR_EACH = 3  # token, until a result tells
_EVIDENCE = 16  # next steps, from which anything is concluded


class Window:
    def __init__(self) -> None:
        self.open_rows = 0
        self._kv_tokens = self._running = self._others = 0
        self._workers = 1  # among whom those tokens are divided
        self._guess, self._too_much = float(_FIRST_GUESS), math.inf
        self._row_tokens = 0.0
        self._results = self._hits = self._misses = 0
        self._unshared = 0  # next steps in a row that had little to gain from their KV
        self._tells_hits = False
        self._stale = 0  # next steps of a wider window that are yet to come
        self._futile = 0  # next steps until a small window is tried again

    @property
    def rows(self) -> int:
        if self._unshared >= 2 * _EVIDENCE or self._futile:
            return _MOST_ROWS
        # Others in the lane use the cache too. And each step waits for all of them, so the job
        # gets a fifth of the workers only if it has a quarter as many requests.
        rows = max(self._fitting - self._others, self._fitting // 2, self._others // 4)
        if not (self._kv_tokens or self._tells_hits) and self._misses >= _EVIDENCE:
            rows = max(rows, self._running * 3 // 2)  # which grows until the server is full
        return min(max(rows, _FEWEST_ROWS), _MOST_ROWS)

    @property
    def _fitting(self) -> int:
        budget = self._kv_tokens * _SHARE or self._guess
        rows = budget / max(self._row_tokens * _TAIL, 1)
        # Rows fall to workers much as by chance, and the one who gets most must hold them too.
        uneven = _DEVIATIONS * math.sqrt(rows * (self._workers - 1))
        return min(int(max(rows - uneven, rows / 2)), 2 * _MOST_ROWS)

    def see(self, crowds: Sequence[Crowd], own: int) -> None:
        """Those of the recipe's models, in which the job has `own` requests."""
        self._kv_tokens = min((each.kv_tokens for each in crowds if each.kv_tokens), default=0)
        self._workers = max((each.workers for each in crowds if each.kv_tokens), default=1)
        self._running = sum(each.running for each in crowds)
        self._others = max(sum(each.in_lane for each in crowds) - own, 0)

    def expect(self, request_bytes: int) -> None:
        if not self._results:
            self._row_tokens = max(self._row_tokens, request_bytes / _BYTES_FOR_EACH)

    def note(self, result: Result, shared: float | None) -> None:
        """`shared` is the part of its prompt that an earlier step had too. None for a first."""
        if not result.prompt_tokens:
            return
        if shared is None:
            self._results += 1
            tokens = result.prompt_tokens + result.completion_tokens
            self._row_tokens += (tokens - self._row_tokens) / min(self._results, 64)
            return
        expected = shared * result.prompt_tokens
        # A long answer gains more from a large batch than from finding its prompt.
        if expected < max(_WORTH_KEEPING, result.completion_tokens):
            self._unshared += 1
            return
        self._unshared, hit = 0, result.cached_tokens >= expected / 2
        if result.cached_tokens and not self._tells_hits:
            self._tells_hits, self._misses = True, 0
        fitting = max(self._fitting, _FEWEST_ROWS)
        if self._futile:
            self._futile -= 1
        elif self._tells_hits and self.open_rows > fitting * 5 // 4:
            self._stale = fitting
        elif self._stale:
            self._stale -= 1
        else:
            self._hits, self._misses = self._hits + hit, self._misses + (not hit)
            if self._tells_hits and self._hits + self._misses >= max(2 * fitting, _EVIDENCE):
                self._conclude(fitting)

    def _conclude(self, fitting: int) -> None:
        """Once for each round of the open rows, since a change takes that long to show."""
        hits, misses, self._hits, self._misses = self._hits, self._misses, 0, 0
        if self._kv_tokens:
            self._futile = 4 * _MOST_ROWS * (misses > 3 * hits)
        elif 8 * misses > hits and fitting == _FEWEST_ROWS:  # as behind a load balancer
            self._futile = 4 * _MOST_ROWS
        elif 8 * misses > hits:
            self._guess, self._too_much = self._guess / 2, self._guess
        elif not misses and fitting < _MOST_ROWS:
            self._too_much *= 1.01  # the cache may have been another's for a while
            self._guess = min(self._guess * 1.5, self._too_much * 0.7)
