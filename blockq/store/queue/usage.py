"""The counters in a queue's `stats` hash."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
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


def count_results(counters: Counter[str], results: Sequence[Result], priority: Priority) -> None:
    for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
        counters[name] += sum(map(attrgetter(name), results))
    for name, buckets, total in _FIELDS[priority]:
        # An embedding has no first token.
        values = [value for value in map(attrgetter(name), results) if value is not None]
        counters.update([buckets[bisect_left(BUCKETS_MS, value)] for value in values])
        counters[total] += round(sum(values))


def counts(counters: Counter[str]) -> list[Count]:
    return [Count(name, amount) for name, amount in counters.items() if amount]
