"""The worker. This thread only runs the engine; others prepare requests and talk to Redis."""

import gc
import heapq
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from blockq.protocol.catalog import DEFAULT_PARTITION
from blockq.protocol.errors import Unavailable
from blockq.protocol.fields import PRIORITIES
from blockq.settings.engine import EngineSettings
from blockq.settings.queue import SharingSettings, WorkerSettings
from blockq.store.link import Link
from blockq.store.queue.migration import migrate
from blockq.store.queue.models import add_model
from blockq.store.queue.results import expiry
from blockq.worker.announcement import Announcement
from blockq.worker.committer import Dropped
from blockq.worker.cores import SharedCores
from blockq.worker.engine.contract import Engine, Event, Failed, Share, SharesCores
from blockq.worker.engine.factory import build_engine
from blockq.worker.engine.work import Work
from blockq.worker.holdings import Held, Holdings
from blockq.worker.intake import Intake
from blockq.worker.lease import Lease
from blockq.worker.mailbox import Mailbox
from blockq.worker.preparation import Preparation
from blockq.worker.publisher import Publisher
from blockq.worker.tasks import TaskMaker

log = logging.getLogger(__name__)

_PARTING_SECONDS = 5.0  # for the last results to reach Redis
_YOUNG_OBJECTS = 20_000  # Python's 700 has it search every call in flight, again and again


def run_worker(
    link: Link,
    engine_settings: EngineSettings,
    settings: WorkerSettings,
    stop: threading.Event,
    sharing: SharingSettings,
) -> None:
    """Return when `stop` is set. It waits for a Redis that is not there yet."""
    with suppress(Unavailable):  # raised only once `stop` is set
        link.retry_until_back(partial(migrate, link), stop=stop)
        cores = SharedCores(sharing.cores_file) if sharing.cores_file else None
        partition = DEFAULT_PARTITION
        if sharing.extra_model:
            names = engine_settings.model, [*engine_settings.adapters], engine_settings.aliases
            partition = link.retry_until_back(partial(add_model, link, *names), stop=stop)
        announce = partial(Announcement, link, partition, engine_settings.model)
        loading = link.retry_until_back(announce, stop=stop)
        gc.disable()  # loading makes a million objects that stay, which it would search in vain
        with closing(loading), closing(build_engine(engine_settings, settings, stop)) as engine:
            gc.freeze()
            gc.set_threshold(_YOUNG_OBJECTS)
            gc.enable()
            # After each kernel call, this thread must get the interpreter back quickly.
            sys.setswitchinterval(0.001)
            static = engine_settings.batching == "static"
            Worker(link, engine, settings, static, cores, partition).run(stop, loading.close)


class Worker:
    def __init__(
        self,
        link: Link,
        engine: Engine[Any],
        settings: WorkerSettings,
        static: bool = False,
        cores: SharedCores | None = None,
        partition: str = DEFAULT_PARTITION,
    ) -> None:
        self._cores, self._share = cores if engine.info.device == "cpu" else None, Share(1, 0)
        self._link, self._engine, self._settings = link, engine, settings
        self._holdings, self._mailbox = Holdings(), Mailbox(engine.wake)
        on_gpu = engine.info.device.startswith("cuda")
        self._publisher = Publisher(link, partition, self._holdings, self._mailbox, on_gpu)
        self._lease = Lease(
            link, partition, settings, engine, self._holdings, self._mailbox, self._preparing
        )
        shared = self._holdings, self._mailbox, self._publisher
        self._preparations = {
            priority: Preparation(priority, TaskMaker(link, engine, self._lease), *shared, static)
            for priority in PRIORITIES
        }
        self._intake = Intake(link, engine, self._lease, *shared, self._preparations)
        self._steps = Work()  # as a taker of turns with the cores
        self._deadlines: list[tuple[float, int]] = []
        self._advanced_at = time.monotonic()

    def run(self, stop: threading.Event, on_ready: Callable[[], None] = lambda: None) -> None:
        self._link.retry_until_back(self._lease.renew, stop=stop)
        on_ready()
        info, queue = self._engine.info, self._link.keys.label(self._lease.partition)
        log.info(
            "serving queue %r with %s on %s: %s, %s batching, %s",
            *(queue, info.model, info.device, info.dtype, info.batching, info.path),
        )
        ending = threading.Event()
        self._advanced_at = time.monotonic()
        self._start("intake", lambda: self._intake.run(ending))
        for priority, preparation in self._preparations.items():
            self._start(f"prepare {priority}", partial(preparation.run, ending))
        self._start("lease", lambda: self._lease.run(ending, self._intake.signal))
        publisher = self._start("publisher", self._publisher.run)
        # Parting is another thread's job, so that it need not wait for a long step to end.
        parting = self._start("parting", lambda: self._part(stop, ending, publisher))
        try:
            while not stop.is_set() and not self._mailbox.failure:
                self._advance()
        except Exception as error:
            self._mailbox.fail(error)
        finally:
            ending.set()
            self._holdings.cores.give(self._steps)
            parting.join()
        if self._mailbox.failure:
            raise self._mailbox.failure

    def _advance(self) -> None:
        self._advanced_at = time.monotonic()
        self._mailbox.bell.clear()
        self._read_mailbox()
        self._expire()
        if self._publisher.is_behind:
            self._holdings.cores.give(self._steps)
            self._mailbox.bell.wait(0.005)
        elif self._engine.busy():
            self._holdings.cores.keep(self._steps)
            self._publisher.publish(self._step())
            self._intake.nudge()
        else:
            self._holdings.cores.give(self._steps)
            self._intake.nudge()
            self._mailbox.bell.wait(0.1)

    def _preparing(self) -> int:
        return sum(preparation.unfinished() for preparation in self._preparations.values())

    def _step(self) -> list[Event]:
        if not self._cores:
            return self._engine.step()
        if (share := self._cores.begin_step()) != self._share:
            self._share = share
            if isinstance(self._engine, SharesCores):
                self._engine.share_cores(share)
        events = self._engine.step()
        self._cores.end_step()
        return events

    def _read_mailbox(self) -> None:
        blocks, aborts = self._mailbox.blocks, self._mailbox.aborts
        while aborts:
            if held := self._holdings.get(aborts.popleft()):
                self._holdings.cancel(held.key)
                self._engine.abort(held.key)
                self._publisher.publish([Dropped(held.key)])
        while blocks:
            block = [parcel.prepared for parcel in blocks[0] if self._admit(parcel.held)]
            if block:
                self._engine.add(block)
            blocks.popleft()  # only now, so that intake never counts it as room

    def _admit(self, held: Held) -> bool:
        if held.dropped:
            return False
        if held.request.timeout is not None:
            heapq.heappush(self._deadlines, (held.accepted_at + held.request.timeout, held.key))
        return True

    def _expire(self) -> None:
        deadlines = self._deadlines
        while deadlines:
            held = self._holdings.get(deadlines[0][1])
            if held and deadlines[0][0] > self._advanced_at:
                return
            heapq.heappop(deadlines)
            if held:
                self._engine.abort(held.key)
                self._publisher.publish([Failed(held.key, *expiry(held.request))])

    def _part(
        self, stop: threading.Event, ending: threading.Event, publisher: threading.Thread
    ) -> None:
        """Wait for a reason to leave, and then hand the unfinished blocks back."""
        hung, looked_at, stalled = False, time.monotonic(), 0.0
        while not (hung or stop.is_set() or ending.wait(0.1)):
            # Summed in small parts, as time in which the whole process stood still is no hang.
            now = time.monotonic()
            stalled = 0.0 if self._advanced_at > looked_at else stalled + min(now - looked_at, 0.2)
            hung, looked_at = stalled > self._settings.stall_seconds, now
        ending.set()
        self._publisher.close()
        publisher.join(_PARTING_SECONDS)
        with suppress(Unavailable):  # then the lease runs out instead
            self._lease.retire(died=hung or self._mailbox.failure is not None)
        if hung:
            log.critical("a step has outlasted --stall-seconds: the engine is hung, so exiting")
            os._exit(1)

    def _start(self, name: str, target: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                target()
            except Unavailable:  # raised only when the worker is ending
                pass
            except Exception as error:
                self._mailbox.fail(error)

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        return thread
