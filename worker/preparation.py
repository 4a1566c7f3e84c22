"""Has claimed requests prepared off the step's path, in turns, and hands them on as blocks."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import msgspec

from blockq.protocol.codec import Sealed
from blockq.protocol.errors import InvalidRequest, Unavailable
from blockq.protocol.fields import Priority
from blockq.protocol.images import has_images
from blockq.worker.engine.contract import Failed
from blockq.worker.engine.work import Stopped
from blockq.worker.holdings import Held, Holdings
from blockq.worker.mailbox import Mailbox, Parcel
from blockq.worker.publisher import Publisher
from blockq.worker.tasks import HeldBlock, TaskMaker
from blockq.worker.work_line import SLOW_SECONDS, Lane, WorkLine

_PATIENCE_SECONDS = 0.1  # for which requests that are ready wait for the next of their block
_MOST_STALLED = 4  # of a tenant. The rest are left to other workers
_PLAIN_BYTES = 64_000


@dataclass(eq=False, slots=True)
class _OpenBlock:
    block: HeldBlock
    left: int
    ready: dict[int, Parcel] = field(default_factory=dict)  # by their places in it
    advanced_at: float = field(default_factory=time.monotonic)


class _Item(msgspec.Struct, eq=False):
    owner: _OpenBlock
    place: int
    held: Held
    sealed: Sealed


class Backlog(NamedTuple):
    """What has yet to reach the mailbox, without what is stalled: that takes nobody's room."""

    requests: int
    tokens: int
    stalled: set[str]  # tenants who have enough of that


class Preparation:
    """Each priority has one. It starts threads as `WorkLine` asks for them: as a rule, one."""

    def __init__(
        self,
        priority: Priority,
        maker: TaskMaker,
        holdings: Holdings,
        mailbox: Mailbox,
        publisher: Publisher,
        static: bool,
    ) -> None:
        self._maker, self._holdings = maker, holdings
        self._mailbox, self._publisher = mailbox, publisher
        self._static = static
        self._partial_batch: list[Parcel] = []  # with static batching, it waits until it is full
        self._may_not_wait: Callable[[Parcel], bool] = lambda _: False
        self._lock = threading.Lock()
        # Requests that wait for a full batch would never make room for the rest of it.
        is_full = (lambda _: False) if static else partial(holdings.has_expanded, priority)
        self._line = WorkLine[_Item](is_full)
        self._open: dict[_OpenBlock, None] = {}
        self._handed = SimpleQueue[_Item | None]()
        self._idle_threads = 0
        self._bell, self._stop = threading.Event(), threading.Event()

    def add(self, blocks: list[HeldBlock], may_not_wait: Callable[[Parcel], bool]) -> None:
        """The blocks of one claim. `may_not_wait` ends static batching's wait for a full batch."""
        if not (blocks or self._static):
            return
        with self._lock:
            self._may_not_wait = may_not_wait
            for block in filter(lambda block: block.requests, blocks):
                self._open[owner := _OpenBlock(block, len(block.requests))] = None
                for place, (held, sealed) in enumerate(block.requests):
                    lane = Lane(held.request.tenant, _is_plain(held))
                    self._line.add(lane, _Item(owner, place, held, sealed))
            self._start_next()
        self._bell.set()

    def backlog(self) -> Backlog:
        requests, tokens, stalled = 0, 0.0, set()
        if self._open:
            with self._lock:
                for owner in self._open:
                    requests += (count := owner.left + len(owner.ready))
                    tokens += count * owner.block.tokens_each
                for tenant, items in self._line.stalled():
                    requests -= len(items)
                    tokens -= sum(item.owner.block.tokens_each for item in items)
                    stalled |= {tenant} if len(items) >= _MOST_STALLED else set()
                # One's tokens could fill all the room, for as long as it takes.
                tokens -= sum(item.owner.block.tokens_each for item in self._line.started)
        return Backlog(requests, round(tokens), stalled)

    def unfinished(self) -> int:
        with self._lock:
            return sum(owner.left for owner in self._open)

    def run(self, stop: threading.Event) -> None:
        """Sees to it that slow requests are overtaken."""
        while not stop.is_set():
            self._bell.wait(SLOW_SECONDS if self._open else 0.5)
            self._bell.clear()
            with self._lock:
                now = time.monotonic()
                if any(items[0].held.dropped for _, items in self._line.stalled()):
                    for item in self._line.remove(lambda item: item.held.dropped):
                        self._collect(item, None, now)
                self._start_next()
                late = [each for each in self._open if now - each.advanced_at > _PATIENCE_SECONDS]
                for owner in late:
                    self._deliver(owner)
                self._flush(len(late) == len(self._open))
        with self._lock:
            self._stop.set()
            for item in self._line.started:
                self._holdings.cancel(item.held.key)
            self._handed.put(None)

    def _start_next(self) -> None:
        if not self._stop.is_set() and (item := self._line.start(time.monotonic())):
            if self._idle_threads:
                self._idle_threads -= 1
            else:
                threading.Thread(target=self._serve, name="prepare", daemon=True).start()
            self._handed.put(item)

    def _serve(self) -> None:
        try:
            while item := self._handed.get():
                while item:
                    parcel = self._prepare(item)
                    with self._lock:
                        self._line.finish(item, now := time.monotonic())
                        self._collect(item, parcel, now)
                        item = None if self._stop.is_set() else self._line.start(now)
                        self._idle_threads += not item
                    del parcel  # it may be large, and this thread may be idle for long
            self._handed.put(None)  # for the next thread
        except Unavailable:  # raised only when the worker is ending
            pass
        except Exception as error:
            self._mailbox.fail(error)

    def _prepare(self, item: _Item) -> Parcel | None:
        block, held = item.owner.block, item.held
        if not (work := self._holdings.begin(held, round(block.tokens_each))):
            return None
        try:
            outcome = work.run(partial(self._maker.prepare, block, held, item.sealed, self._stop))
        except InvalidRequest as error:
            outcome = Failed.of(held.key, error)
        except Stopped:
            return None
        finally:
            if work.seconds > SLOW_SECONDS:  # the others are charged when they end
                self._holdings.charge(held, work)
        if isinstance(outcome, Parcel):
            return outcome
        self._publisher.publish([outcome])
        return None

    def _collect(self, item: _Item, parcel: Parcel | None, now: float) -> None:
        owner = item.owner
        owner.left, owner.advanced_at = owner.left - 1, now
        if parcel:
            owner.ready[item.place] = parcel
        if not owner.left:
            self._deliver(owner)
            del self._open[owner]  # only now, so that intake never counts it as room
            self._flush(not self._open)

    def _deliver(self, owner: _OpenBlock) -> None:
        if not owner.ready:
            return
        parcels = [owner.ready.pop(place) for place in sorted(owner.ready)]
        size = owner.block.batch_size
        if not self._static or owner.block.standing != "ordinary" or len(parcels) >= size:
            self._mailbox.deliver([parcels])  # a full block stays as it was sorted
            return
        waiting = [each for each in self._partial_batch if not each.held.dropped] + parcels
        full = len(waiting) // size * size
        self._partial_batch = waiting[full:]
        self._mailbox.deliver([waiting[start : start + size] for start in range(0, full, size)])

    def _flush(self, no_more_soon: bool) -> None:
        if no_more_soon and any(map(self._may_not_wait, self._partial_batch)):
            batch, self._partial_batch = self._partial_batch, []
            self._mailbox.deliver([batch])


def _is_plain(held: Held) -> bool:
    """It only orders a tenant's own requests. No bound depends on it."""
    request = held.request
    shaped = request.json_schema is not None or request.tools or request.labels
    pictured = request.messages and has_images(request.messages)
    return not (shaped or pictured or held.size > _PLAIN_BYTES)
