"""The jobs that this runner holds a lease on. A few threads take turns over them, by tenant."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec.structs import replace

from blockq.producer.runner.loops import Loops
from blockq.producer.runner.places import Place, Places
from blockq.protocol.errors import QueueFull, Unavailable
from blockq.store import leases
from blockq.store.jobs.record import Controls, clipped
from blockq.store.jobs.records import Fence, Jobs
from blockq.store.leases import Offer
from blockq.store.link import Link

_THREADS = 12  # most are idle, unless some rounds are long
_LOOK_SECONDS = 0.2
_OUTAGE_PAUSE = 0.5
_GRACE_SECONDS = 1.5  # after an outage, in which all runners renew the leases that it has ended


class Hosted(Protocol):
    """A job in a runner. Its calls come one at a time, but on any thread."""

    def take_turn(self) -> float | None:
        """One short round. Returns the seconds until the next, or None if it needs no runner.

        With None, a job that has been offered anew meanwhile waits for another place.

        After QueueFull or Unavailable it gets another round. After any other error it is closed,
        its record names that, and some runner takes it up when its lease has run out.
        """

    def close(self) -> None:
        """The job may be unfinished, and another runner may have it already."""


Host = Callable[[Offer], Hosted]


class Pool:
    def __init__(self, link: Link, name: str, loops: Loops, hosts: Mapping[str, Host]) -> None:
        """`hosts` are by the kind of job. `name` is the runner's, which its leases hold."""
        self._link, self._name, self._loops, self._hosts = link, name, loops, hosts
        self._places = Places()
        self._jobs: dict[Place, Hosted] = {}  # those that have had a round
        self._changed = threading.Condition()  # over those two
        self._leasing = threading.Lock()  # so that no renewal undoes a release
        self._looked_at, self._takes_from = math.inf, 0.0

    def start(self) -> None:
        self._loops.start(self._hold_leases, _LOOK_SECONDS)  # apart: a round can outlast a lease
        for _ in range(_THREADS):
            self._loops.start(self._take_turn)

    def close(self) -> None:
        """Other runners can then go on at once."""
        offers = [place.offer for place in self._places.held.values()]
        with self._changed:
            self._places.keep([], time.monotonic())
        self._close_lost()
        leases.release(self._link, offers, self._name)

    def _hold_leases(self) -> None:
        known = [offer for offer in leases.unheld(self._link) if offer.kind in self._hosts]
        if (now := time.monotonic()) - self._looked_at > leases.LEASE_MS / 2000:
            self._takes_from = now + _GRACE_SECONDS
        self._looked_at, waiting = now, known if now >= self._takes_from else []
        controls = self._controls(waiting)
        with self._leasing:
            with self._changed:
                own = [place.offer for place in self._places.held.values()]
                new = self._places.choose(waiting, controls)
            held = leases.hold(self._link, [*own, *new], self._name)
            with self._changed:
                self._places.keep(held, time.monotonic())
                self._changed.notify(len(new))
        self._close_lost()

    def _controls(self, waiting: list[Offer]) -> dict[str, Controls]:
        """Of all jobs that compete for places."""
        with self._changed:
            ids = [*(offer.id for offer in waiting), *self._places.held] if waiting else []
        return {record.id: record.controls for record in Jobs(self._link).load(ids)}

    def _take_turn(self) -> None:
        with self._changed:
            place = self._places.begin_round(now := time.monotonic())
            if not isinstance(place, Place):
                self._changed.wait(min(place - now, _LOOK_SECONDS))
                return
        offer, pause = place.offer, None
        try:
            pause = self._job_of(place).take_turn()
            if pause is None:
                leases.retire(self._link, offer)
                leases.release(self._link, [offer], self._name)  # if it has been offered anew
        except (QueueFull, Unavailable):
            pause = _OUTAGE_PAUSE
            raise
        except Exception as error:
            self._note_stuck(offer, str(error) or type(error).__name__)
            raise
        finally:
            self._end_round(place, pause)

    def _note_stuck(self, offer: Offer, why: str) -> None:
        jobs, fence = Jobs(self._link), Fence(leases.lease_key(self._link, offer.id), self._name)
        if record := jobs.get(offer.id):
            progress = replace(record.progress, note=clipped(why), stuck=True)
            jobs.report(record.heading, progress, fence=fence)

    def _job_of(self, place: Place) -> Hosted:
        if place not in self._jobs:
            job = self._hosts[place.offer.kind](place.offer)
            with self._changed:
                self._jobs[place] = job
        return self._jobs[place]

    def _end_round(self, place: Place, pause: float | None) -> None:
        """After an error the lease is left to run out. So any runner tries again in a while."""
        with self._changed:
            gives_way = pause is not None and self._places.gives_way(place, time.monotonic())
            if pause is not None and not gives_way:
                self._places.end_round(place, pause, time.monotonic())
                return
            job = self._jobs.pop(place, None)
        try:
            if job:
                job.close()
        finally:
            with self._leasing:
                with self._changed:
                    self._places.end_round(place, 0, time.monotonic())
                    is_held = self._places.held.get(place.offer.id) is place
                    if is_held:
                        del self._places.held[place.offer.id]
                if gives_way and is_held:
                    leases.release(self._link, [place.offer], self._name)

    def _close_lost(self) -> None:
        with self._changed:
            held = set(self._places.held.values())
            lost = [each for each in self._jobs if each not in held and each.round_began is None]
            jobs = [self._jobs.pop(place) for place in lost]
        for job in jobs:
            job.close()
