"""One timed run of a workload, and the figures that follow from it."""

import math
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from blockq.bench.workloads import BenchRequest
from blockq.producer.job.sorting.order import Entry, Order
from blockq.producer.sdk.client import Client
from blockq.protocol.request import Request
from blockq.protocol.result import RequestFailed, Result


class Timing(NamedTuple):
    """A request's first and last token, in seconds from the run's start."""

    first: float
    last: float
    tokens: int


@dataclass(frozen=True)
class Run:
    rows: Sequence[BenchRequest]
    timings: Sequence[Timing]
    seconds: float  # until the caller has the last result
    results: Sequence[Result] = ()  # blockq's; a peer gives none

    @property
    def cached_tokens(self) -> int:
        return sum(result.cached_tokens for result in self.results)

    def first_token_times(self) -> list[float]:
        return [timing.first - row.at for row, timing in zip(self.rows, self.timings, strict=True)]

    def total_times(self) -> list[float]:
        return [timing.last - row.at for row, timing in zip(self.rows, self.timings, strict=True)]

    def times_between_tokens(self) -> list[float]:
        """Each request's mean."""
        return [(t.last - t.first) / (t.tokens - 1) for t in self.timings if t.tokens > 1]

    def figures(self) -> dict[str, Any]:
        output_tokens = sum(timing.tokens for timing in self.timings)
        return {
            "seconds": self.seconds,
            "requests_per_second": len(self.rows) / self.seconds,
            "prompt_tokens_per_second": sum(len(row.tokens) for row in self.rows) / self.seconds,
            "output_tokens_per_second": output_tokens / self.seconds,
            "output_tokens": output_tokens,
            "first_token_ms": _spread(self.first_token_times()),
            "between_tokens_ms": _spread(self.times_between_tokens()),
            "total_ms": _spread(self.total_times()),
        }


def percentile(values: Iterable[float], percent: float) -> float:
    """By nearest rank, so it is always a value that was seen."""
    ordered = sorted(values)
    return ordered[max(math.ceil(len(ordered) * percent / 100) - 1, 0)]


def median_run(runs: Iterable[Run]) -> Run:
    ordered = sorted(runs, key=lambda run: run.seconds)
    return ordered[len(ordered) // 2]


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ms = [1000 * value for value in seconds]
    return {"mean": statistics.fmean(ms), "p50": percentile(ms, 50), "p99": percentile(ms, 99)}


def time_queue(client: Client, rows: Sequence[BenchRequest], **fields: Any) -> Run:
    """Send each row at its time. A request's times are the queue's own, plus the sender's delay."""
    sent: list[float] = []

    def arrivals() -> Iterator[dict[str, Any]]:
        for row in map(rows.__getitem__, order):
            if (early := row.at - (time.perf_counter() - started)) > 0:
                time.sleep(early)
            sent.append(time.perf_counter() - started)
            yield row.fields() | fields

    started = time.perf_counter()
    order = range(len(rows)) if rows[-1].at else _planned(rows)
    if rows[-1].at:
        handles = [client.submit(**request) for request in arrivals()]
        client.flush()
        results = [handle.result() for handle in handles]
    else:
        results = list(client.map(arrivals()))
    seconds = time.perf_counter() - started
    places = sorted(range(len(rows)), key=order.__getitem__)
    timings = [_timing(results[at], sent[at]) for at in places]
    return Run(rows, timings, seconds, [results[at] for at in places])


def _planned(rows: Sequence[BenchRequest]) -> Sequence[int]:
    """The order of `blockq run`. Equal rows all run, as they do for the peers."""
    with closing(Order()) as order:
        for number, row in enumerate(rows):
            order.add(Entry.of(number, Request(prompt_token_ids=row.tokens)), b"")
        order.sort()
        return [row.number for row in order.rows()]


def _timing(result: Result, sent: float) -> Timing:
    if result.status != "done" or result.first_token_ms is None or result.total_ms is None:
        raise RequestFailed(result)
    first, last = sent + result.first_token_ms / 1000, sent + result.total_ms / 1000
    return Timing(first, last, result.completion_tokens)
