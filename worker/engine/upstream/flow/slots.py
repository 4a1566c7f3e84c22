"""How many calls are in flight, by the size of the server's batch.

A server takes no slot back from a call that has begun, whatever its priority. So a chat starts at
once only if the calls before it have left a slot free.
"""

import re
from collections import deque
from typing import NamedTuple

from blockq.protocol.fields import Priority

ONE_FREE_IN = 16  # of the slots, by default
_FIRST_GUESS, _LAST_GUESS = 32, 2048
_LOOKS = 3  # that must find a batch full and unchanged
_LEAST_OUTPUT = 8  # tokens; shorter answers leave the batch before it can fill
_TRUSTED_SECONDS = 300.0  # after which a larger batch is tried, as the work may have changed


class ServerLoad(NamedTuple):
    """From vLLM's /metrics, summed over its engines."""

    running: float
    waiting: float
    generated: float  # tokens, since it started
    progress: tuple[float, ...]  # differs after any step

    @classmethod
    def of(cls, metrics: str) -> "ServerLoad | None":
        def total(name: str) -> float:
            pattern = rf"^vllm:{name}(?:\{{.*\}})? (\d+(?:\.\d*)?(?:e[-+]?\d+)?)"
            return sum(map(float, re.findall(pattern, metrics, re.MULTILINE)))

        if "vllm:num_requests_running" not in metrics:
            return None
        generated = total("generation_tokens_total")
        progress = generated, total("prompt_tokens_total"), total("kv_cache_usage_perc")
        running, waiting = total("num_requests_running"), total("num_requests_waiting")
        return cls(running, waiting, generated, progress)


class BatchGuess:
    """vLLM does not tell the size of its batch, but it shows when calls have to wait."""

    def __init__(self) -> None:
        self.size = _FIRST_GUESS
        self.trusted_until = 0.0
        self._looks: deque[tuple[ServerLoad, int]] = deque(maxlen=_LOOKS)

    def observe(self, load: ServerLoad, flying: int, finished: int, now: float) -> None:
        """While calls are held back. `finished` counts ours since the start."""
        if not load.waiting:
            self._looks.clear()
            if 2 * load.running > flying > self.size / 2 and now >= self.trusted_until:
                self.size = min(2 * self.size, _LAST_GUESS)
            return
        if self._looks and load.generated and load.progress == self._looks[-1][0].progress:
            return  # it is still the same step
        self._looks.append((load, finished))
        (first, finished_first), *_ = self._looks
        steady = [each.running for each, _ in self._looks] == [load.running] * _LOOKS
        long = load.generated - first.generated >= _LEAST_OUTPUT * (finished - finished_first)
        if steady and long:
            ours = min(flying / (load.running + load.waiting), 1)  # it may have other clients
            self.size = max(round(load.running * ours), 1)
            self.trusted_until = now + _TRUSTED_SECONDS
            self._looks.clear()


class Slots(NamedTuple):
    most: int  # calls in flight
    free: int = 0  # of these, that bulk calls leave

    @classmethod
    def of(cls, batch: int, allowed: int | None, free: int | None) -> "Slots":
        """`allowed` and `free` are the user's, if given."""
        size = min(batch, allowed or batch)
        free = min(-(-size // ONE_FREE_IN) if free is None else free, size - 1)
        # With nobody to make room for, a few calls wait in the server, to fill each gap at once.
        most = size if free else size + max(size // 4, 2)
        return cls(min(most, allowed or most), free)

    def limit(self, priority: Priority) -> int:
        """A call of that priority is sent while fewer than this are in flight."""
        if priority == "normal":  # it passes bulk calls, and in a small batch takes the last slot
            return self.most - min(-(-self.free // 2), self.most // 8)
        return self.most - self.free * (priority == "bulk")
