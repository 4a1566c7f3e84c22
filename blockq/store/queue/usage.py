"""The counters in a queue's `stats` hash."""

from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.protocol.result import Result

TIMINGS = ("queue_ms", "first_token_ms", "total_ms")
# Upper bounds. A timing adds 1 to the field `<priority>:<timing>:<bound>`, or to `...:inf`.
BUCKETS_MS = tuple(step * 10**power for power in range(8) for step in (1, 2, 3, 5, 7))

_BOUNDS = (*BUCKETS_MS, "inf")
_FIELDS = {  # for each timing: its name, and the fields of its buckets and of its sum
    priority: [
        (name, [f"{priority}:{name}:{bound}" for bound in _BOUNDS], f"{priority}:{name}:sum")
        for name in TIMINGS
    ]
    for priority in PRIORITIES
}


class Count(NamedTuple):
    name: str
    amount: int


def count_result(counters: Counter[str], result: Result, priority: Priority = "normal") -> None:
    counters["prompt_tokens"] += result.prompt_tokens
    counters["cached_tokens"] += result.cached_tokens
    counters["completion_tokens"] += result.completion_tokens
    for name, buckets, total in _FIELDS[priority]:
        if (value := getattr(result, name)) is None:  # an embedding has no first token
            continue
        counters[buckets[bisect_left(BUCKETS_MS, value)]] += 1
        counters[total] += round(value)


def counts(counters: Counter[str]) -> list[Count]:
    return [Count(name, amount) for name, amount in counters.items() if amount]
