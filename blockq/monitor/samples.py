"""Rates and percentiles, from the differences between samples of a queue's counters."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.store.queue.usage import BUCKETS_MS

_WORK = ("done", "computed_tokens", "generated_tokens")
_SHORTEST_SECONDS = 1.0  # workers report tokens about this often
_SLACK = 0.1


@dataclass(frozen=True, slots=True)
class CounterSample:
    time: float  # in seconds, by Redis's clock
    backlog: int
    counters: Counter[str]

    def did_work_since(self, earlier: "CounterSample") -> bool:
        return any(self.counters[name] != earlier.counters[name] for name in _WORK)


@dataclass(frozen=True, slots=True)
class Change:
    """What happened between two samples."""

    seconds: float
    counters: Counter[str]

    @classmethod
    def between(cls, first: CounterSample, last: CounterSample) -> "Change":
        # Subtraction drops what has fallen, as counters do when a Redis loses its last writes.
        return cls(last.time - first.time, last.counters - first.counters)

    def rate(self, name: str) -> float:
        return self.counters[name] / max(self.seconds, _SHORTEST_SECONDS)

    def share(self, part: str, whole: str) -> float | None:
        return self.counters[part] / self.counters[whole] if self.counters[whole] else None

    def percentile(
        self, timing: str, share: float, priorities: Sequence[Priority] = PRIORITIES
    ) -> float | None:
        """In milliseconds, as if timings were spread evenly within each bucket."""
        buckets = bucket_counts(self.counters, timing, priorities)
        rank, lower = share * sum(buckets), 0
        if not rank:
            return None
        for upper, count in zip(BUCKETS_MS, buckets, strict=False):
            if rank <= count:
                return float(lower + (upper - lower) * rank / count)
            rank, lower = rank - count, upper
        return lower


def bucket_counts(counters: Counter[str], timing: str, priorities: Sequence[Priority]) -> list[int]:
    """One for each of BUCKETS_MS, and one for all that is longer."""
    return [
        sum(counters[f"{priority}:{timing}:{bound}"] for priority in priorities)
        for bound in (*BUCKETS_MS, "inf")
    ]


def summed(samples: Sequence[CounterSample]) -> CounterSample:
    """Of several partitions, at about the same time."""
    counters = sum((sample.counters for sample in samples), Counter[str]())
    return CounterSample(samples[0].time, sum(sample.backlog for sample in samples), counters)


def added_up(histories: Sequence[Sequence[CounterSample]]) -> list[CounterSample]:
    """Of several partitions, at the times of the first."""

    def nearest(samples: Sequence[CounterSample], moment: CounterSample) -> CounterSample:
        return min(samples, key=lambda sample: abs(sample.time - moment.time))

    first, *others = histories
    return [summed([at, *(nearest(other, at) for other in others if other)]) for at in first]


def since_load_came(samples: Sequence[CounterSample]) -> Sequence[CounterSample]:
    """From the last moment at which the queue had far less to do than it has now.

    Until then, its rate showed how much was asked of it, and not how much it can do.
    """
    little = _SLACK * samples[-1].backlog
    for index in reversed(range(1, len(samples) - 1) if little else ()):
        sample, before = samples[index], samples[index - 1]
        # A fast queue is often empty for a moment, so what it has just finished counts too.
        if sample.backlog + sample.counters["done"] - before.counters["done"] <= little:
            return samples[index:]
    return samples


def since_work_began(samples: Sequence[CounterSample]) -> Change:
    """Idle time at the start is left out, so that a job's first estimates are not far too slow."""
    start = 0
    if samples[-1].did_work_since(samples[0]):
        while not samples[start + 1].did_work_since(samples[0]):
            start += 1
    return Change.between(samples[start], samples[-1])
