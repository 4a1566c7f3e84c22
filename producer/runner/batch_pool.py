"""The batches that this runner holds a lease on. A few threads take turns over them."""

import logging
import math
import queue
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from blockq.producer.runner.batch_run import BatchRun
from blockq.producer.runner.loops import Loops
from blockq.producer.runner.rq_view import RqView
from blockq.producer.sdk.core import Core
from blockq.protocol.errors import QueueFull, Unavailable
from blockq.store.batch_api import leases
from blockq.store.batch_api.batches import Batches

log = logging.getLogger(__name__)

_THREADS = 4
_MOST_HELD = 64  # each keeps its rows in flight in memory, and the others in temporary files
_LOOK_SECONDS = 0.2
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5  # between the rounds of a batch that waits for workers
# Where more batches wait than can be held, one gives up its lease after so many seconds. Its next
# runner has to read and plan it again, so a large one stays for ten times as long as that took.
_SHORTEST_STAY, _STAY_IN_STARTS = 5.0, 10


@dataclass(order=True)
class _HeldBatch:
    next_round_at: float
    id: str = field(compare=False)
    run: BatchRun = field(compare=False)
    held_since: float = field(compare=False, default_factory=time.monotonic)
    stays_until: float = field(compare=False, default=math.inf)
    pause: float = field(compare=False, default=0)

    def note_round(self, busy: bool) -> None:
        self.pause = 0 if busy else min(2 * max(self.pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if not busy and self.stays_until == math.inf:  # its start is over
            now = time.monotonic()
            self.stays_until = now + max(_SHORTEST_STAY, _STAY_IN_STARTS * (now - self.held_since))


class BatchPool:
    def __init__(self, core: Core, name: str, loops: Loops, view: RqView | None) -> None:
        self._core, self._name, self._loops, self._view = core, name, loops, view
        self._batches = Batches(core.link)
        self._turns = queue.PriorityQueue[_HeldBatch]()  # all that are between two rounds
        self._lock = threading.Lock()  # over the leases, and the next two
        self._held: dict[str, _HeldBatch] = {}
        self._places_wanted = 0

    def start(self) -> None:
        self._loops.start(self._hold_leases, _LOOK_SECONDS)  # apart: a round can outlast a lease
        for _ in range(_THREADS):
            self._loops.start(self._take_turn)

    def close(self) -> None:
        """Other runners can then go on at once."""
        with suppress(queue.Empty):
            while True:
                self._turns.get_nowait().run.close()
        leases.release(self._core.link, list(self._held), self._name)

    def _hold_leases(self) -> None:
        """It takes a few new batches at a time, so that runners share them."""
        link = self._core.link
        with self._lock:
            new = [each for each in leases.unheld(link, 256) if each not in self._held][:_THREADS]
            room = _MOST_HELD - len(self._held)
            self._places_wanted = len(new[room:])
            ids = leases.hold(link, [*self._held, *new[:room]], self._name)
            self._held = {each: self._held.get(each) or self._begin(each) for each in ids}

    def _begin(self, batch_id: str) -> _HeldBatch:
        held = _HeldBatch(time.monotonic(), batch_id, BatchRun(self._core))
        self._turns.put(held)
        return held

    def _take_turn(self) -> None:
        try:
            held = self._turns.get(timeout=_LOOK_SECONDS)
        except queue.Empty:
            return
        goes_on = False
        try:
            self._loops.stop.wait(max(0, held.next_round_at - time.monotonic()))
            goes_on = self._holds(held) and self._round(held) and not self._gives_way(held)
        except (QueueFull, Unavailable):
            goes_on, held.pause = True, _LONGEST_PAUSE
            raise
        finally:
            if goes_on:
                held.next_round_at = time.monotonic() + held.pause
                self._turns.put(held)
            else:
                self._drop(held)

    def _holds(self, held: _HeldBatch) -> bool:
        with self._lock:
            return self._held.get(held.id) is held

    def _round(self, held: _HeldBatch) -> bool:
        """Returns whether the batch needs another."""
        batch = self._batches.get(held.id)
        if batch is None or batch.ended:
            leases.retire(self._core.link, held.id)
            return False
        held.note_round(busy=held.run.advance(batch))
        if self._view:
            self._view.note_progress(batch)
        if batch.ended:
            done = (batch.id, batch.status, batch.completed, batch.failed)
            log.info("batch %s is %s: %d rows done, %d failed", *done)
        return not batch.ended

    def _gives_way(self, held: _HeldBatch) -> bool:
        with self._lock:
            if not self._places_wanted or time.monotonic() < held.stays_until:
                return False
            self._places_wanted -= 1
            leases.release(self._core.link, [held.id], self._name)
            self._held.pop(held.id, None)
            return True

    def _drop(self, held: _HeldBatch) -> None:
        """A lease that is left runs out. So after an error, any runner tries again in a while."""
        with self._lock:
            if self._held.get(held.id) is held:
                del self._held[held.id]
        held.run.close()
