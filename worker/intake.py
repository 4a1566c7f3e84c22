"""Claims blocks when the engine has room, and hands them on to be prepared."""

import itertools
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from blockq.protocol import codec
from blockq.protocol.catalog import Catalog
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.fields import PRIORITIES, Priority
from blockq.store.link import Link
from blockq.store.queue import claims
from blockq.store.queue.models import catalog_of
from blockq.store.queue.usage import counts
from blockq.worker.engine.contract import Engine, Failed, Room
from blockq.worker.footprint import claimed_bytes
from blockq.worker.holdings import Held, Holdings
from blockq.worker.lease import Lease
from blockq.worker.mailbox import Mailbox, Parcel
from blockq.worker.preparation import Preparation
from blockq.worker.publisher import Publisher
from blockq.worker.spare_room import spare_room
from blockq.worker.tasks import HeldBlock

# Between claims for which Redis sends no signal.
_WARM_SECONDS = 0.01  # a block is left to a worker that has its start, which may not come for it
_SUSPECT_SECONDS = 0.05  # suspects wait for a worker to finish something
_SPARE_SECONDS = 0.1  # blocks wait, and no other worker has come for them


class Intake:
    def __init__(
        self,
        link: Link,
        engine: Engine[Any],
        lease: Lease,
        holdings: Holdings,
        mailbox: Mailbox,
        publisher: Publisher,
        preparations: Mapping[Priority, Preparation],
    ) -> None:
        self._link, self._engine, self._lease = link, engine, lease
        self._holdings, self._mailbox, self._publisher = holdings, mailbox, publisher
        self._preparations = preparations
        self._numbers, self._keys = itertools.count(), itertools.count()
        self._bell = threading.Event()
        self._signalled = True
        self._backlogged: list[Priority] = []
        self._ask_in: float | None = None
        self._spare_at = 0.0

    def signal(self) -> None:
        """Redis may have new blocks."""
        self._signalled = True
        self._bell.set()

    def nudge(self) -> None:
        """The engine may have new room."""
        if any(min(self._room(priority)) > 0 for priority in self._backlogged):
            self._bell.set()

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._bell.clear()
            rooms = [self._room(priority) for priority in PRIORITIES]
            roomy = {p for p, room in zip(PRIORITIES, rooms, strict=True) if min(room) > 0}
            if self._signalled or roomy.intersection(self._backlogged):
                self._signalled = False
                self._link.retry_until_back(partial(self._claim, rooms), stop=stop)
            elif not self._bell.wait(self._ask_in or 0.5):
                self._signalled |= self._ask_in is not None

    def _room(self, priority: Priority) -> Room:
        # In the order in which a request moves, so that it may count twice, but never not at all.
        waiting = self._preparations[priority].backlog()[:2], self._mailbox.waiting(priority)
        requests, tokens = map(sum, zip(*waiting, strict=True))
        room = self._engine.room(priority)
        return Room(room.requests - requests, room.prompt_tokens - tokens)

    def _claim(self, rooms: Sequence[Room]) -> None:
        with self._holdings.exchange:
            if self._lease.retired:
                self._backlogged = []
                return
            token = f"{self._lease.name}/{next(self._numbers)}"
            terms = token, self._lease.milliseconds, self._engine.info.identity
            wanted = self._wanted(rooms)
            found = claims.claim(self._link, self._lease.partition, *terms, self._holding(), wanted)
            epoch = time.monotonic() - found.now_us / 1e6  # Redis's clock to ours
            catalog = catalog_of(found.models)
            blocks = [self._hold(token, epoch, catalog, block) for block in found.blocks]
        self._backlogged = found.backlogged
        waits = found.backlogged or any(each.barred for each in wanted)
        self._ask_in = _SPARE_SECONDS if waits else None
        self._ask_in = _SUSPECT_SECONDS if found.suspects_wait else self._ask_in
        self._ask_in = _WARM_SECONDS if found.ask_soon else self._ask_in

        def may_not_wait(parcel: Parcel) -> bool:
            # A suspect that must run alone would wait for ever behind a batch that is not full.
            return found.suspects_wait or parcel.accepted_ms <= found.flushed_ms

        for priority, preparation in self._preparations.items():
            preparation.add([each for each in blocks if each.priority == priority], may_not_wait)

    def _wanted(self, rooms: Sequence[Room]) -> list[claims.Wanted]:
        """Now and then, a priority with no room offers its spare room."""
        now = time.monotonic()
        due = bool(self._backlogged) and now >= self._spare_at
        if due or not self._backlogged:
            self._spare_at = now + _SPARE_SECONDS
        wanted = []
        for priority, room in zip(PRIORITIES, rooms, strict=True):
            offered = due and min(room) <= 0 and not self._engine.load().paused
            spare = spare_room(self._holdings.costs(priority) if offered else {})
            stalled = self._preparations[priority].backlog().stalled
            barred = sorted(stalled | self._holdings.full_tenants(priority))
            charges = counts(self._holdings.take_charges(priority))
            wanted.append(claims.Wanted(*room, *spare, barred, charges))
        return wanted

    def _holding(self) -> claims.Holding:
        standings = set(self._holdings.standings().values())
        if "alone" in standings:
            return "alone"
        return "suspect" if "suspect" in standings else "work" if standings else "nothing"

    def _hold(
        self, token: str, epoch: float, catalog: Catalog, block: claims.ClaimedBlock
    ) -> HeldBlock:
        hold, tokens = claims.Hold(block.name, token), block.tokens // len(block.ids)
        all_held, requests, damaged = [], [], []
        for request_id, payload in zip(block.ids, block.payloads, strict=True):
            key = next(self._keys)
            try:
                sealed = codec.decode_sealed(payload)
            except InvalidRequest as error:
                held = Held(key, request_id, codec.salvage_sealed(request_id, payload), hold, epoch)
                damaged.append(Failed.of(key, error))
            else:
                accepted_at = epoch + sealed.accepted_ms / 1000
                cost = max(tokens + sealed.request.charged_output, 1)
                size = claimed_bytes(sealed.request, len(payload))
                held = Held(key, request_id, sealed.request, hold, accepted_at, cost, size)
                requests.append((held, sealed))
            all_held.append(held)
        self._holdings.add(hold, block.standing, all_held)
        self._publisher.publish(damaged)
        priority = (requests[0][0] if requests else held).request.priority
        return HeldBlock(
            block.standing, priority, block.size, block.tokens / len(block.ids), requests, catalog
        )
