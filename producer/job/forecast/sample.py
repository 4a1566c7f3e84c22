"""Times a few rows of a job on its real workers, and scales that to the whole.

Reading prompts takes time for each distinct token, and the rest takes time for each row. A sample
has another mix of the two than the job, so it runs three times: with answers of one token, the
same again with its prompts in the cache, and then with whole answers.
"""

import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import Any, NamedTuple

from blockq.producer.job.forecast.census import Prompts
from blockq.producer.job.forecast.counters import TokenCounter
from blockq.producer.job.forecast.rehearsal import NOT_SAMPLED
from blockq.producer.job.plan import unpack
from blockq.producer.job.sorting.order import Order
from blockq.producer.sdk.client import Client
from blockq.protocol.fields import with_trait
from blockq.protocol.request import Request
from blockq.protocol.result import Result

_NEIGHBOURS = 8  # rows that are taken together, so that they share as they will in the job
_ENOUGH_ROWS, _MOST_ROWS = 32, 2048
_ENOUGH_SECONDS, _MOST_SECONDS = 4.0, 20.0  # of reading prompts
_ONE_TOKEN = {"max_tokens": 1, **dict.fromkeys(with_trait("prolongs"))}


class Sample(NamedTuple):
    results: list[Result]
    counted_tokens: int  # as the counter has them, like `distinct_tokens`
    distinct_tokens: int
    reading_seconds: float
    answering_seconds: float

    def job_seconds(self, rows: int, distinct_tokens: int) -> float:
        reading = self.reading_seconds * distinct_tokens / max(self.distinct_tokens, 1)
        steady = min(self._steady_seconds(), self.answering_seconds)
        return reading + steady * rows / len(self.results) + self.answering_seconds - steady

    def _steady_seconds(self) -> float:
        """The time of the answers at the pace that they had before the batch began to empty."""
        spans = [
            (result.first_token_ms, result.total_ms, max(result.completion_tokens, 1))
            for result in self.results
            if result.first_token_ms is not None and result.total_ms is not None
        ]
        if not spans:
            return self.answering_seconds
        ends = sorted(end for _, end, _ in spans)
        moment = ends[len(ends) // 2]
        made = sum(
            tokens if end <= moment else tokens * max(moment - first, 0) / max(end - first, 1e-6)
            for first, end, tokens in spans
        )
        share_of_time = moment / max(ends[-1], 1e-6)
        return self.answering_seconds * share_of_time * sum(tokens for *_, tokens in spans) / made


def warm_up(client: Client) -> None:
    list(client.map([{"prompt": "Hello", "max_tokens": 2, **NOT_SAMPLED}]))


def time_sample(client: Client, order: Order, counter: TokenCounter) -> Sample:
    """`order` is sorted, has rows, and holds each row's `Outgoing.packed`."""
    runs, requests, cold = _runs(order), list[Request](), 0.0
    most = min(max(order.length // 4, _ENOUGH_ROWS), _MOST_ROWS)
    while len(requests) < most and not _is_enough(len(requests), cold):
        doubled = max(len(requests) // _NEIGHBOURS, 1)
        wanted = doubled if 2 * cold < _ENOUGH_SECONDS else max(doubled // 2, 1)
        wanted = min(wanted, math.ceil((most - len(requests)) / _NEIGHBOURS))
        if not (more := list(chain.from_iterable(islice(runs, wanted)))):
            break
        cold += _timed(client, more, _ONE_TOKEN)[0]
        requests += more
    if any(request.kind == "generate" for request in requests):
        warm, _ = _timed(client, requests, _ONE_TOKEN)
        answering, results = _timed(client, requests, {})
    else:  # all its time is that of reading
        (cold, results), warm, answering = _timed(client, requests, {}), 0.0, 0.0
    with closing(Prompts()) as prompts:
        for request in requests:
            prompts.add(request, counter.tokens(request))
        distinct = prompts.distinct_tokens()
    return Sample(results, prompts.tokens, distinct, max(cold - warm, 0), answering)


def _is_enough(rows: int, seconds: float) -> bool:
    return seconds >= (_ENOUGH_SECONDS if rows >= _ENOUGH_ROWS else _MOST_SECONDS)


def _runs(order: Order) -> Iterator[list[Request]]:
    starts = range(0, order.length, _NEIGHBOURS)
    for start in random.Random(0).sample(starts, min(len(starts), _MOST_ROWS)):
        yield [unpack(row.content) for row in islice(order.rows(start), _NEIGHBOURS)]


def _timed(
    client: Client, requests: Sequence[Request], changes: dict[str, Any]
) -> tuple[float, list[Result]]:
    rows = [
        request.fields() | NOT_SAMPLED | (changes if request.kind == "generate" else {})
        for request in requests
    ]
    began = time.monotonic()
    results = list(client.map(rows))
    return time.monotonic() - began, results
