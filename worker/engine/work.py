"""The work that one request causes beside its tokens. It is timed, takes turns, and can be stopped.

The worker runs `Engine.prepare` as a `Work`. Code that may run long calls `checkpoint` between its
parts, at whatever depth. Outside of a worker, nothing stops it or competes with it.
"""

import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

from blockq.protocol.errors import InvalidRequest
from blockq.worker.engine.turns import TURN_SECONDS, Turns

Value = TypeVar("Value")


class Stopped(BaseException):
    """Unwinds a work. It is no `Exception`, since those are caught wherever a template runs."""


@dataclass(eq=False, slots=True)
class Work:
    party: Hashable = None  # who is charged, and has one share of the turns
    number: int = 0
    cores: Turns = field(default_factory=Turns)  # the engine's steps take turns with them too
    memory: Turns = field(default_factory=Turns)  # for a part that takes hundreds of megabytes
    cancelled: bool = False
    seconds: float = 0.0  # that it has taken, less any wait for a turn
    refusal: InvalidRequest | None = None  # why it stopped, if it was not cancelled
    watched_seconds: float = 0.0  # of CPU, under `checkpoints_in`: load must not change its limit
    _since: float = 0.0

    def run(self, function: Callable[[], Value]) -> Value:
        """Raises Stopped if it is cancelled, or InvalidRequest if it has passed a limit."""
        _running.work, self._since = self, time.monotonic()
        try:
            return function()
        except Stopped:
            if self.refusal:
                raise self.refusal from None
            raise
        finally:
            _running.work = None
            self.seconds += time.monotonic() - self._since

    def keep(self, turns: Turns) -> None:
        self.seconds += time.monotonic() - self._since
        turns.keep(self)
        self._since = time.monotonic()
        if self.cancelled:
            raise Stopped


class _Running(threading.local):
    def __init__(self) -> None:
        self.work: Work | None = None
        self.idle = Work()


_running = _Running()


def current() -> Work:
    return _running.work or _running.idle


def checkpoint() -> None:
    """Stop here if the request is cancelled. A work that has the cores gives way when it is due."""
    if work := _running.work:
        if work.cancelled:
            raise Stopped
        if work.cores.holder is work:
            work.keep(work.cores)


@contextmanager
def turn(turns: Turns) -> Iterator[None]:
    work = current()
    try:
        work.keep(turns)
        yield
    finally:
        turns.give(work)


@contextmanager
def checkpoints_in(
    files: tuple[str, ...], seconds: float, refusal: InvalidRequest
) -> Iterator[None]:
    """For Python that calls no `checkpoint` itself: each call from these files becomes one.

    It holds the GIL, which a step needs, so it takes turns with the cores. Once it has taken
    `seconds` in all, it ends with `refusal`. Calls are about three times slower meanwhile.
    """
    work, earlier = current(), sys.getprofile()
    due, began = 0.0, time.thread_time() - work.watched_seconds

    def on_call(frame: FrameType, event: str, _: Any) -> None:
        nonlocal due
        if event != "call" or time.monotonic() < due:
            return
        # Anywhere else, the thread might hold a lock that the next to have a turn needs.
        if frame.f_back and frame.f_back.f_code.co_filename.endswith(files):
            work.keep(work.cores)
            due = time.monotonic() + TURN_SECONDS / 4
            if time.thread_time() - began > seconds and work.party:
                work.refusal = refusal
                raise Stopped

    sys.setprofile(on_call)
    try:
        yield
    finally:
        sys.setprofile(earlier)
        work.watched_seconds = time.thread_time() - began
        work.cores.give(work)
