"""How fast a job finishes its rows, for its time left."""

from collections import deque

_SECONDS, _ROWS = 60, 16  # a rate is taken over at least so much of both, if there is


class RowRate:
    def __init__(self) -> None:
        self._samples = deque[tuple[float, int]]()

    @property
    def per_second(self) -> float:
        if len(self._samples) < 2:
            return 0.0
        (began, first), (now, last) = self._samples[0], self._samples[-1]
        return max(last - first, 0) / max(now - began, 1e-3)

    def restart(self) -> None:
        """After a time in which the job could not have gone on."""
        self._samples.clear()

    def add(self, now: float, finished: int) -> None:
        samples = self._samples
        if len(samples) > 1 and samples[-2][1] == samples[-1][1] == finished:
            samples.pop()
        samples.append((now, finished))
        while len(samples) > 2:
            at, count = samples[1]
            if now - at < _SECONDS or finished - count < _ROWS:
                break
            samples.popleft()
