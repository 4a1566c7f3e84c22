"""The runner's threads. No error ends one, and none holds up the exit."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from redis import RedisError

from blockq.protocol.errors import BlockqError

log = logging.getLogger(__name__)

_ERROR_PAUSE_SECONDS = 0.5
_WARNING_SECONDS = 10  # between two, since all threads meet an outage at once


class Loops:
    def __init__(self, stop: threading.Event) -> None:
        self.stop = stop
        self._threads: list[threading.Thread] = []
        self._warn_at = 0.0

    def start(self, step: Callable[[], None], pause: float = 0) -> None:
        """Repeat `step` in a thread of its own, until `stop` is set."""

        def repeat() -> None:
            while not self.stop.is_set():
                with self.logging_errors():
                    step()
                self.stop.wait(pause)

        self._threads.append(threading.Thread(target=repeat, daemon=True))
        self._threads[-1].start()

    @contextmanager
    def logging_errors(self) -> Iterator[None]:
        """An error is followed by a pause, so that the caller may try again at once."""
        try:
            yield
        except Exception as error:
            if time.monotonic() >= self._warn_at and not self.stop.is_set():
                self._warn_at = time.monotonic() + _WARNING_SECONDS
                known = isinstance(error, BlockqError | RedisError)
                log.warning("%s; trying again", error, exc_info=not known)
            self.stop.wait(_ERROR_PAUSE_SECONDS)

    def join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
