"""What Ctrl-C and SIGTERM do."""

import _thread
import os
import signal
import threading
from types import FrameType


class Terminated(KeyboardInterrupt):
    """SIGTERM, for a command that cleans up in the same way as after Ctrl-C."""


def interrupt_on_sigterm() -> None:
    def interrupt(number: int, frame: FrameType | None) -> None:
        raise Terminated

    signal.signal(signal.SIGTERM, interrupt)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's `&` has it ignored


def stop_on_signals() -> threading.Event:
    """The first signal sets the event. Ctrl-C after that ends the process at once."""
    stop = threading.Event()

    def request_stop(number: int, frame: FrameType | None) -> None:
        if stop.is_set() and number == signal.SIGINT:
            os._exit(128 + number)
        # The handler may have interrupted `stop.wait`, with the event's lock held.
        _thread.start_new_thread(stop.set, ())

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, request_stop)
    return stop
