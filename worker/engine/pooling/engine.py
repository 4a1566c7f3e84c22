"""Runs texts in lanes. Each lane is a thread that takes a step's worth of texts at a time."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from blockq.protocol.request import PRIORITIES, Priority
from blockq.worker.engine.contract import EngineInfo, EngineLoad, Event, Room, Share, Task
from blockq.worker.engine.pooling.model import Model, Reading
from blockq.worker.model.load import default_threads
from blockq.worker.scheduling.line import Line

_GATHER_SECONDS = 0.05  # while more work waits, results are published together
_STEPS_AHEAD = 12  # for each lane
_LEAST_TOKENS = 96  # with fewer, reading the weights takes much of a step
_MOST_WAITING = 8192


@dataclass(frozen=True, slots=True)
class Pace:
    lanes: int
    threads: int  # in all
    step_tokens: int
    step_texts: int


class PoolingEngine:
    def __init__(self, info: EngineInfo, model: Model, pace: Pace) -> None:
        self.info, self._model, self._pace = info, model, pace
        self._lock = threading.Condition()  # for all that follows; lanes wait on it for work
        self._line = Line[Reading]()
        self._running: set[int] = set()
        self._events: dict[int, Event] = {}
        self._busy_lanes = self._computed = 0
        self._collected_at = 0.0
        self._cores, self._threads = default_threads(), pace.threads  # of which it may use now
        self._closed = False
        self._crash: BaseException | None = None
        self._bell = threading.Event()
        self._lanes = [
            threading.Thread(target=self._serve, name="lane", daemon=True)
            for _ in range(pace.lanes)
        ]
        for lane in self._lanes:
            lane.start()

    def prepare(self, task: Task) -> Reading:
        return self._model.read(task)

    def add(self, block: Sequence[Reading]) -> None:
        with self._lock:
            for reading in block:
                task = reading.task
                self._line.add(task.key, reading, task.request, reading.tokens)
            self._lock.notify_all()

    def abort(self, key: int) -> None:
        with self._lock:
            self._line.remove(key)
            self._running.discard(key)
            self._events.pop(key, None)

    def share_cores(self, share: Share) -> None:
        with self._lock:
            self._threads = share.threads(self._cores, self._pace.threads)
            self._lock.notify_all()

    def busy(self) -> bool:
        with self._lock:
            return bool(self._line or self._running or self._events or self._crash)

    def step(self) -> list[Event]:
        with self._lock:
            waits = bool(self._line or self._running) and not self._crash
        if waits:
            self._bell.wait()
        with self._lock:
            self._bell.clear()
            if self._crash:
                raise self._crash
            events, self._events, self._collected_at = self._events, {}, time.monotonic()
        return list(events.values())

    def wake(self) -> None:
        self._bell.set()

    def room(self, priority: Priority) -> Room:
        pace, waiting = self._pace, self._line.waiting(priority)
        steps = _STEPS_AHEAD * pace.lanes
        requests = min(steps * pace.step_texts, _MOST_WAITING)
        return Room(requests - waiting.requests, steps * pace.step_tokens - waiting.prompt_tokens)

    def load(self) -> EngineLoad:
        return EngineLoad(len(self._running), len(self._line), computed_tokens=self._computed)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._lock.notify_all()
        for lane in self._lanes:
            lane.join()

    def _serve(self) -> None:
        try:
            while work := self._take():
                self._deliver(work[0], self._model.run(*work))
        except BaseException as error:
            self._crash = error
            self._bell.set()

    def _take(self) -> tuple[list[Reading], int] | None:
        """A step's texts, and the threads for them. None once the engine is closed."""
        pace, taken, tokens = self._pace, list[Reading](), 0
        with self._lock:
            self._lock.wait_for(
                lambda: (self._line and self._busy_lanes < self._threads) or self._closed
            )
            if self._closed:
                return None
            wanted = pace.step_tokens
            waiting = sum(self._line.waiting(priority).prompt_tokens for priority in PRIORITIES)
            if pace.lanes > 1 and (self._busy_lanes or waiting > wanted):
                # Steps shrink as the line does, so that the lanes end at about the same time.
                wanted = min(wanted, max(waiting // (2 * pace.lanes), _LEAST_TOKENS))
            while tokens < wanted and len(taken) < pace.step_texts and self._line:
                reading = self._line.pop()
                assert reading
                taken.append(reading)
                tokens += reading.tokens
            self._running.update(reading.task.key for reading in taken)
            alone = not self._busy_lanes and not self._line
            self._busy_lanes += 1
            return taken, self._threads if alone else max(self._threads // pace.lanes, 1)

    def _deliver(self, readings: list[Reading], events: list[Event]) -> None:
        with self._lock:
            self._busy_lanes -= 1
            self._computed += sum(reading.tokens for reading in readings)
            self._events.update((each.key, each) for each in events if each.key in self._running)
            self._running.difference_update(event.key for event in events)
            urgent = any(reading.task.request.priority == PRIORITIES[0] for reading in readings)
            due = time.monotonic() - self._collected_at >= _GATHER_SECONDS
            low = len(self._line) < len(readings) * self._pace.lanes * _STEPS_AHEAD // 2
            if urgent or due or low:
                self._bell.set()
