"""Work that is written as one long function, and done a slice at a time."""

import threading
from collections.abc import Callable


class Closed(BaseException):
    """Ends the work from within, past every handler of errors."""


class Slices:
    """The work has a thread, which computes only from a `take_turn` until its next `pause`."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work, self._thread = work, threading.Thread(target=self._run, daemon=True)
        self._changed = threading.Condition()
        self._pause: float | None = None  # set while the work waits for its next turn
        self._error: Exception | None = None
        self._ended = self._closed = False

    def take_turn(self) -> float | None:
        """The seconds until the next, or None once the work has returned. It raises its error."""
        with self._changed:
            if not self._thread.ident:
                self._thread.start()
            self._pause = None
            self._changed.notify()
            self._changed.wait_for(lambda: self._ended or self._pause is not None)
            if self._error:
                raise self._error
            return None if self._ended else self._pause

    def close(self) -> None:
        """The work ends at its next pause."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def pause(self, seconds: float) -> None:
        """For the work to call."""
        with self._changed:
            self._pause = seconds
            self._changed.notify()
            self._changed.wait_for(lambda: self._closed or self._pause is None)
            if self._closed:
                raise Closed

    def _run(self) -> None:
        try:
            self._work()
        except Closed:
            pass
        except Exception as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify()
