"""How many rows with several steps may be under way, so that a next step still finds its KV.

A worker drops the KV that it has not used for longest. Between two steps of a row come those of
the other open rows, so all of these together must fit its cache.
"""

import math

from blockq.protocol.result import Result

_SHARE = 0.6  # of a cache whose size is known
_FIRST_GUESS = 16_384  # tokens, of one whose size is not
_MOST_ROWS, _FEWEST_ROWS = 1024, 2
_WORTH_KEEPING = 32  # tokens that a step shares with the one before it
_TAIL = 1.15  # later steps add their own questions and answers to a row's text
_BYTES_FOR_EACH = 3  # token, until a result tells


class Window:
    def __init__(self) -> None:
        self.kv_tokens = 0  # that the workers' caches keep; 0 if they do not say
        self._guess, self._too_much = float(_FIRST_GUESS), math.inf
        self._row_tokens = 0.0
        self._results = self._hits = self._misses = 0
        self._unshared = 0  # next steps in a row that had no KV to find
        self._tells_hits = False
        self._missed = 0  # next steps in a row, in a window that should have been small enough
        self._futile = 0  # next steps until a small window is tried again

    @property
    def rows(self) -> int:
        if self._unshared >= 32 or self._futile:
            return _MOST_ROWS
        budget = self.kv_tokens * _SHARE or self._guess
        return min(max(int(budget / max(self._row_tokens * _TAIL, 1)), _FEWEST_ROWS), _MOST_ROWS)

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
        elif (expected := shared * result.prompt_tokens) < _WORTH_KEEPING:
            self._unshared += 1
        else:
            self._unshared = 0
            self._tells_hits |= result.cached_tokens > 0
            hit = result.cached_tokens >= expected / 2
            if self._futile:
                self._futile -= 1
            elif self._tells_hits:
                self._watch(hit)
                if not self.kv_tokens:
                    self._probe(hit)

    def _watch(self, hit: bool) -> None:
        """Behind another job's rows each step misses, and a small window only starves this one."""
        small_enough = bool(self.kv_tokens) or self.rows == _FEWEST_ROWS
        self._missed = self._missed + 1 if small_enough and not hit else 0
        if self._missed > max(2 * self.rows, 8):
            # The rows of the wide window will miss too, for as long as they last.
            self._futile, self._missed = 4 * _MOST_ROWS, -4 * _MOST_ROWS

    def _probe(self, hit: bool) -> None:
        """Once for each round of the open rows, since a change takes that long to show."""
        self._hits, self._misses = self._hits + hit, self._misses + (not hit)
        if self._hits + self._misses < max(2 * self.rows, 8):
            return
        if 8 * self._misses > self._hits and self.rows > _FEWEST_ROWS:
            self._guess, self._too_much = self._guess / 2, self._guess
        elif not self._misses and self.rows < _MOST_ROWS:
            self._too_much *= 1.01  # the cache may have been another's for a while
            self._guess = min(self._guess * 1.25, self._too_much * 0.7)
        self._hits = self._misses = 0
