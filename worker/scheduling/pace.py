"""How much work of lower priorities a step may hold while interactive requests are about."""

import math
from collections import deque
from statistics import median

RECENT_SECONDS = 60.0
# An interactive request waits out one bounded step, and then runs alone.
STEP_IN_LONE_STEPS = 2.2
SHORT_WORK = 40.0  # a short prompt
_LEAST_WORK = 48.0

# Work counts in prompt tokens. These weights need only be rough, as measured times set the scale.
_LOGITS_WORK = 0.3
_READ_WORK = 1 / 250  # for each earlier token, once a chunk
_ATTENTION_WORK = 1 / 2000  # for each earlier token, and each token of the chunk


def work_of(start: int, tokens: int) -> float:
    return _LOGITS_WORK + start * _READ_WORK + tokens * (1 + start * _ATTENTION_WORK)


def tokens_within(start: int, work: float) -> float:
    return (work - _LOGITS_WORK - start * _READ_WORK) / (1 + start * _ATTENTION_WORK)


class Pace:
    """Learns from the steps that ran how long a lone short prompt takes, and how fast work goes."""

    def __init__(self) -> None:
        self._lone_seconds: deque[float] = deque(maxlen=9)
        self._rates: deque[float] = deque(maxlen=5)
        self._interactive_at = -math.inf

    def saw_interactive(self, now: float) -> None:
        self._interactive_at = now

    def record(self, work: float, prefilled: bool, seconds: float) -> None:
        if work > SHORT_WORK:
            self._rates.append(work / max(seconds, 1e-6))
        elif prefilled:
            self._lone_seconds.append(seconds)

    def allowance(self, now: float) -> float:
        if now - self._interactive_at > RECENT_SECONDS:
            return math.inf
        if not (self._lone_seconds and self._rates):
            return _LEAST_WORK
        seconds = STEP_IN_LONE_STEPS * median(self._lone_seconds)
        return max(_LEAST_WORK, seconds * median(self._rates))
