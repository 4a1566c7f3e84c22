"""The queue of each model, and all of them added up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from blockq.monitor.samples import Sample
from blockq.monitor.snapshot import Snapshot, read_history, take_snapshot
from blockq.protocol.catalog import Model
from blockq.protocol.request import PRIORITIES
from blockq.store.link import Link
from blockq.store.model_link import link_at
from blockq.store.queue.models import read_catalog


class Reading(NamedTuple):
    model: Model | None  # None until the first model's worker has come
    snapshot: Snapshot
    history: list[Sample]

    @property
    def samples(self) -> list[Sample]:
        return [*self.history, self.snapshot.now]


def take_readings(link: Link, seconds: float = 0) -> list[Reading]:
    """One for each model's queue, the first model's first, with `seconds` of history."""
    catalog, readings = read_catalog(link), []
    for place in catalog.places:
        snapshot = take_snapshot(own := link_at(link, place))
        history = read_history(own, snapshot.now.time, seconds) if seconds else []
        readings.append(Reading(catalog.models.get(place), snapshot, history))
    return readings


def added_up(readings: Sequence[Reading]) -> Reading:
    first, *others = readings
    if not others:
        return first
    all_ = [reading.snapshot for reading in readings]
    waits = {p: [s.oldest_seconds[p] for s in all_ if p in s.oldest_seconds] for p in PRIORITIES}
    snapshot = replace(
        first.snapshot,
        now=_sum([each.now for each in all_]),
        sealed=sum(each.sealed for each in all_),
        lanes=sum((each.lanes for each in all_), Counter()),
        oldest_seconds={priority: max(some) for priority, some in waits.items() if some},
        waiting_blocks=sum(each.waiting_blocks for each in all_),
        held_blocks=sum(each.held_blocks for each in all_),
        workers=[worker for each in all_ for worker in each.workers],
    )
    return Reading(first.model, snapshot, _added(first.history, [each.samples for each in others]))


def whole_history(link: Link, now: float, seconds: float) -> list[Sample]:
    """Like `read_history`, for all models together."""
    places = read_catalog(link).places
    first, *others = (read_history(link_at(link, place), now, seconds) for place in places)
    return _added(first, list(filter(None, others)))


def _added(first: list[Sample], others: Sequence[Sequence[Sample]]) -> list[Sample]:
    def nearest(samples: Sequence[Sample], moment: Sample) -> Sample:
        return min(samples, key=lambda sample: abs(sample.time - moment.time))

    return [_sum([at, *(nearest(other, at) for other in others)]) for at in first]


def _sum(samples: Sequence[Sample]) -> Sample:
    counters = sum((sample.counters for sample in samples), Counter[str]())
    return Sample(samples[0].time, sum(sample.backlog for sample in samples), counters)
