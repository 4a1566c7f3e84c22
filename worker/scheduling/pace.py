"""How much work a step may hold while interactive requests, or other tenants, wait for it."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import median

RECENT_SECONDS = 60.0
# Until an interactive prompt has been timed, there is no telling how short steps must be. They are
# kept tiny only while the first is on its way to the engine, as it may be cancelled before it runs.
ARRIVAL_SECONDS = 1.0
# Each later token of an interactive request waits for a bounded step, and where steps cannot
# pause, so does its first.
STEP_IN_LONE_STEPS = 1.8
_LEAST_WORK = 20.0
_FIRST_WORK = 128.0  # before any step has been timed
_PORTION_SECONDS = 0.04  # of a CPU's step, for each tenant, while one with little work waits
_LONG_STEP_SECONDS = 0.25
_WARY_SECONDS = 30.0

# Work counts in prompt tokens. These weights need only be rough, as measured times set the scale.
_LOGITS_WORK = 0.3
_READ_WORK = 1 / 250  # for each earlier token, once a chunk
_ATTENTION_WORK = 1 / 2000  # for each earlier token, and each token of the chunk


def work_of(start: int, tokens: int) -> float:
    return _LOGITS_WORK + start * _READ_WORK + tokens * (1 + start * _ATTENTION_WORK)


def work_of_decodes(count: int, sum_of_starts: int) -> float:
    return count * (_LOGITS_WORK + 1) + sum_of_starts * (_READ_WORK + _ATTENTION_WORK)


def tokens_within(start: int, work: float) -> float:
    return (work - _LOGITS_WORK - start * _READ_WORK) / (1 + start * _ATTENTION_WORK)


class Pace:
    """Learns from past steps how long an interactive prompt takes, and how fast work goes."""

    def __init__(self) -> None:
        self._lone_seconds: deque[float] = deque(maxlen=9)
        self._rates: deque[float] = deque(maxlen=5)
        self._interactive_at = -math.inf

    def saw_interactive(self, now: float) -> None:
        self._interactive_at = now

    def record(self, work: float, seconds: float, *, lone: bool) -> None:
        """A lone step computes interactive prompts, and nothing of a lower priority."""
        if lone:
            self._lone_seconds.append(seconds)
        else:
            self._rates.append(work / max(seconds, 1e-6))

    def applies(self, now: float) -> bool:
        seconds = RECENT_SECONDS if self._lone_seconds else ARRIVAL_SECONDS
        return now - self._interactive_at <= seconds

    @property
    def step_seconds(self) -> float:
        lone = sorted(self._lone_seconds)
        return STEP_IN_LONE_STEPS * lone[len(lone) // 4] if lone else _PORTION_SECONDS

    def allowance(self, now: float) -> float:
        if not self.applies(now):
            return math.inf
        if not (self._lone_seconds and self._rates):
            return _LEAST_WORK
        return max(_LEAST_WORK, self.step_seconds * median(self._rates))


class TenantPace:
    """How much work one tenant may add to a step. While it is alone, that has no bound.

    On a CPU, a full step can take seconds. Once another tenant has had to wait for such a step,
    they stay short for a while, so that its next request need not end one again.
    """

    def __init__(self, on_cpu: bool) -> None:
        self._on_cpu = on_cpu
        self._rates: deque[float] = deque(maxlen=5)
        self._wary_until = -math.inf
        self._running: tuple[set[str], bool] | None = None  # its tenants, and whether it is long

    def portion(self, now: float, beside_light: bool) -> float:
        """`beside_light` says that a tenant with little work is waiting."""
        if beside_light and self._on_cpu:
            return self._work_in(_PORTION_SECONDS)
        bounded = beside_light or now < self._wary_until
        return self._work_in(_LONG_STEP_SECONDS) if bounded else math.inf

    @property
    def seconds(self) -> float:
        """The time of a portion beside a tenant with little work, on a CPU."""
        return max(_PORTION_SECONDS, _LEAST_WORK / median(self._rates) if self._rates else 0)

    def begin(self, now: float, work: float, tenants: Iterable[str]) -> None:
        long = self._on_cpu and work > self._work_in(2 * _LONG_STEP_SECONDS)
        self._running = (set(tenants), long) if long or now < self._wary_until else None

    def end(self) -> None:
        self._running = None

    def record(self, work: float, seconds: float) -> None:
        if work >= _LEAST_WORK / 2:  # a smaller step's time is that of reading the weights
            self._rates.append(work / max(seconds, 1e-6))

    def arrive(self, now: float, tenant: str) -> bool:
        """From any thread. Whether the step that runs is worth ending for this tenant."""
        if not (running := self._running) or tenant in running[0]:
            return False
        was_wary, self._wary_until = now < self._wary_until, now + _WARY_SECONDS
        return running[1] and not was_wary

    def _work_in(self, seconds: float) -> float:
        return max(_LEAST_WORK, seconds * median(self._rates)) if self._rates else _FIRST_WORK
