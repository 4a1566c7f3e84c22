"""A runner's hold on one kept job: all that it writes, and how it waits."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from blockq.producer.kept.fetch import why_no_part_moves
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import Sender
from blockq.protocol.errors import QueueFull, Unavailable
from blockq.store.jobs.records import Fence
from blockq.store.kept.parts import Ledger, Parts, Superseded, quota_problem
from blockq.store.link import Command, Link

T = TypeVar("T")

_OUTAGE_PAUSE, _LEDGER_SECONDS = 0.25, 0.1
_FENCE_SECONDS = 0.1  # far less than a lease
_SLOW_SECONDS = 2.0  # for which parts may wait in Redis before the job says so
# Results reach the store soon at first, which shows whether it works, and later in fewer parts.
_SEAL_SECONDS, _LONGEST_SEAL_SECONDS, _SEAL_SHARE = 2.0, 300.0, 0.02


class FencedLink(Link):
    """For a job's holder. A runner that wakes from a freeze must not send or cancel any row."""

    def __init__(self, link: Link, key: str, holder: str) -> None:
        super().__init__(link.url, link.keys.queue)
        self._key, self._holder, self._check_at = key, holder.encode(), 0.0

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        if (now := time.monotonic()) >= self._check_at:
            if super().pipeline([("GET", self._key)]) != [self._holder]:
                raise Superseded
            self._check_at = now + _FENCE_SECONDS
        return super().pipeline(commands)


class Hold:
    """Its calls outlast an outage, with `pause`. Once the job is another's, they raise."""

    def __init__(self, core: Core, job_id: str, pause: Callable[[float], None]) -> None:
        self._holder, self._pause = os.urandom(12).hex(), pause
        self._unfenced = Parts(core.link, job_id)
        self.fence = Fence(self._unfenced.keys.holder, self._holder)
        self.link = FencedLink(core.link, *self.fence)
        self.parts = Parts(self.link, job_id)
        self.core = Core(core.link.url, core.link.keys.queue)
        self._links = self.core.link, self.link
        self.core.link, self.core.sender = self.link, Sender(self.link)
        self._written, self._stale_at = 0, 0.0
        self._ledger: Ledger | None = None
        self._began = self._sealed_at = self._flowing_at = time.monotonic()

    def close(self) -> None:
        for link in self._links:
            link.close()

    def persist(self, action: Callable[[], T]) -> T:
        while True:
            try:
                return action()
            except (Unavailable, QueueFull):
                self._pause(_OUTAGE_PAUSE)

    def take(self) -> Ledger | None:
        """None if the job has been removed."""
        if not self.persist(lambda: self._unfenced.hold(self._holder)):
            return None
        ledger = self.persist(self.parts.ledger)
        self._written = ledger.written if ledger else 0
        return ledger

    def check(self) -> Ledger:
        """One try. After a failover or a restart, Redis may lack results that it had taken."""
        if not (ledger := self.parts.ledger()) or ledger.written != self._written:
            raise Superseded
        return ledger

    def ledger(self) -> Ledger:
        """It is read afresh after a write, and otherwise a few times a second."""
        if not (self._ledger and self._ledger.has_room) or time.monotonic() >= self._stale_at:
            self._ledger = self.persist(self.check)
            self._stale_at = time.monotonic() + _LEDGER_SECONDS
        return self._ledger

    def append(self, segment: bytes, size: int, seal: bool = False) -> None:
        self.persist(lambda: self.parts.append(self._holder, self._written, segment, size, seal))
        self._written, self._ledger = self._written + len(segment), None

    def seal(self) -> None:
        """Have the newest results moved to the store."""
        self.append(b"", 0, seal=True)
        self._sealed_at = time.monotonic()

    def seal_if_due(self) -> None:
        now = time.monotonic()
        interval = min(max(_SEAL_SECONDS, _SEAL_SHARE * (now - self._began)), _LONGEST_SEAL_SECONDS)
        if now - self._sealed_at >= interval:
            self.seal()

    def in_flight(self) -> dict[str, str | None]:
        return self.persist(self.parts.in_flight)

    def set_in_flight(self, requests: Mapping[str, str | None]) -> None:
        self.persist(lambda: self.parts.set_in_flight(self._holder, requests))

    def store_problem(self, ledger: Ledger, is_behind: bool) -> str:
        """What the job waits for, if the store has failed or has been behind for a while."""
        if not is_behind:
            self._flowing_at = time.monotonic()
        if ledger.trouble or time.monotonic() - self._flowing_at >= _SLOW_SECONDS:
            return self.persist(lambda: why_no_part_moves(self.parts, ledger))
        return ""


def over_quota(ledger: Ledger) -> str:
    if ledger.tenant_stored <= ledger.quota:
        return ""
    return quota_problem(ledger.tenant, ledger.tenant_stored, ledger.quota)
