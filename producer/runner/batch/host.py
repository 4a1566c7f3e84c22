"""A batch as the pool hosts it."""

import logging

from blockq.producer.openai import large_lists
from blockq.producer.runner.batch.run import BatchRun
from blockq.producer.runner.rq_view import RqView
from blockq.producer.sdk.core import Core
from blockq.store import leases
from blockq.store.batch_api.batches import Batches
from blockq.store.batch_api.listed import enlist
from blockq.store.jobs.records import Jobs
from blockq.store.link import Link

log = logging.getLogger(__name__)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5  # between the rounds of a batch that waits for workers
_LONG_ROW_BYTES = 1 << 20


class BatchHost:
    def __init__(self, link: Link, view: RqView | None) -> None:
        self._core, self._view = Core(link.url, link.keys.queue), view
        self._core.sender.decode = large_lists.decode_result

    def open(self, offer: leases.Offer) -> "HostedBatch":
        return HostedBatch(self._core, self._view, offer)

    def close(self) -> None:
        self._core.close()


class HostedBatch:
    def __init__(self, core: Core, view: RqView | None, offer: leases.Offer) -> None:
        self._link, self._id, self._view = core.link, offer.id, view
        self._batches, self._run = Batches(core.link), BatchRun(core)
        self._pause = 0.0

    def take_turn(self) -> float | None:
        batch = self._batches.get(self._id)
        if batch is None:
            Jobs(self._link).remove(self._id)
            return None
        longest = batch.longest
        busy = not batch.ended and self._run.advance(batch)
        if self._view:
            self._view.note_progress(batch)
        if batch.ended:
            enlist(self._link, batch)
            done = (batch.id, batch.status, batch.completed, batch.failed)
            log.info("batch %s is %s: %d rows done, %d failed", *done)
            return None
        if batch.longest > longest + _LONG_ROW_BYTES:
            return None  # it has been offered anew, for a larger place
        self._pause = 0 if busy else min(2 * max(self._pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        return self._pause

    def close(self) -> None:
        self._run.close()
