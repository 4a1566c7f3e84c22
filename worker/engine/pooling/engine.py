"""Runs texts in lanes. Each lane is a thread that takes a step's worth of texts at a time."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.contract import EngineInfo, EngineLoad, Event, Room, Share, Task
from blockq.worker.engine.pooling.pipeline import PoolingPipeline, PoolingTask
from blockq.worker.engine.pooling.tokenizer import InputTokenizer
from blockq.worker.model import probe
from blockq.worker.model.load import default_threads, set_up_torch
from blockq.worker.model.paths import build_pooling_runner
from blockq.worker.model.pooling import load_pooling_model
from blockq.worker.scheduling.line import Line

logger = logging.getLogger(__name__)

_STEP_TEXTS = 1024
_GATHER_SECONDS = 0.05  # while more work waits, results are published together
_STEPS_AHEAD = 12  # for each lane
_LEAST_TOKENS = 96  # with fewer, reading the weights takes much of a step
_MOST_WAITING = 8192


@dataclass(frozen=True, slots=True)
class LaneLimits:
    lanes: int
    threads: int  # in all
    step_tokens: int
    step_texts: int


class PoolingEngine:
    def __init__(self, info: EngineInfo, pipeline: PoolingPipeline, limits: LaneLimits) -> None:
        self.info, self._pipeline, self._limits = info, pipeline, limits
        self._lock = threading.Condition()  # for all that follows; lanes wait on it for work
        self._line = Line[PoolingTask]()
        self._running: set[int] = set()
        self._events: dict[int, Event] = {}
        self._busy_lanes = self._computed = 0
        self._collected_at = 0.0
        self._cores, self._threads = default_threads(), limits.threads  # of which it may use now
        self._closed = False
        self._crash: BaseException | None = None
        self._bell = threading.Event()
        self._lanes = [
            threading.Thread(target=self._serve, name="lane", daemon=True)
            for _ in range(limits.lanes)
        ]
        for lane in self._lanes:
            lane.start()

    def prepare(self, task: Task) -> PoolingTask:
        return self._pipeline.read(task)

    def add(self, block: Sequence[PoolingTask]) -> None:
        with self._lock:
            for pending in block:
                task = pending.task
                self._line.add(task.key, pending, task.request, pending.tokens)
            self._lock.notify_all()

    def abort(self, key: int) -> None:
        with self._lock:
            self._line.remove(key)
            self._running.discard(key)
            self._events.pop(key, None)

    def share_cores(self, share: Share) -> None:
        with self._lock:
            self._threads = share.threads(self._cores, self._limits.threads)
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
        limits, waiting = self._limits, self._line.waiting(priority)
        steps = _STEPS_AHEAD * limits.lanes
        requests = min(steps * limits.step_texts, _MOST_WAITING)
        return Room(requests - waiting.requests, steps * limits.step_tokens - waiting.prompt_tokens)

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
                self._deliver(work[0], self._pipeline.run(*work))
        except BaseException as error:
            self._crash = error
            self._bell.set()

    def _take(self) -> tuple[list[PoolingTask], int] | None:
        """A step's texts, and the threads for them. None once the engine is closed."""
        limits, taken, tokens = self._limits, list[PoolingTask](), 0
        with self._lock:
            self._lock.wait_for(
                lambda: (self._line and self._busy_lanes < self._threads) or self._closed
            )
            if self._closed:
                return None
            wanted = limits.step_tokens
            waiting = sum(self._line.waiting(priority).prompt_tokens for priority in PRIORITIES)
            if limits.lanes > 1 and (self._busy_lanes or waiting > wanted):
                # Steps shrink as the line does, so that the lanes end at about the same time.
                wanted = min(wanted, max(waiting // (2 * limits.lanes), _LEAST_TOKENS))
            while tokens < wanted and len(taken) < limits.step_texts and self._line:
                pending = self._line.pop()
                assert pending
                taken.append(pending)
                tokens += pending.tokens
            self._running.update(pending.task.key for pending in taken)
            alone = not self._busy_lanes and not self._line
            self._busy_lanes += 1
            return taken, self._threads if alone else max(self._threads // limits.lanes, 1)

    def _deliver(self, batch: list[PoolingTask], outcomes: list[Event | PoolingTask]) -> None:
        with self._lock:
            self._busy_lanes -= 1
            self._computed += sum(pending.tokens for pending in batch)
            for pending, outcome in zip(batch, outcomes, strict=True):
                if (key := pending.task.key) in self._running:
                    self._running.remove(key)
                    if isinstance(outcome, PoolingTask):
                        self.add([outcome])
                    else:
                        self._events[key] = outcome
            urgent = any(pending.task.request.priority == PRIORITIES[0] for pending in batch)
            due = time.monotonic() - self._collected_at >= _GATHER_SECONDS
            low = len(self._line) < len(batch) * self._limits.lanes * _STEPS_AHEAD // 2
            if urgent or due or low:
                self._bell.set()


def build_pooling_engine(settings: EngineSettings) -> PoolingEngine:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # it is given one text at a time
    device, dtype = set_up_torch(settings)
    if settings.prompt_cache_dir:
        logger.warning("--prompt-cache-dir is not used: %s keeps no KV", settings.model)
    loaded = load_pooling_model(settings.model, device)
    tokenizer = InputTokenizer(loaded.tokenizer, loaded.setup, loaded.longest, loaded.vocabulary)
    samples = [tokenizer.tokenize(texts)[0] for texts in probe.pooled_inputs(bool(loaded.labels))]
    runner = build_pooling_runner(loaded, samples, device, dtype, settings)
    info = EngineInfo(
        model=settings.model,
        identity=loaded.identity,
        device=str(device),
        dtype=str(dtype).removeprefix("torch."),
        batching="static" if settings.batching == "static" else "continuous",
        path=runner.path,
        kinds=loaded.kinds,
    )
    step = settings.step_tokens or runner.step_tokens, settings.max_sequences or _STEP_TEXTS
    limits = LaneLimits(runner.lanes, torch.get_num_threads(), *step)
    return PoolingEngine(info, PoolingPipeline(loaded, tokenizer, runner), limits)
