"""Workers of one machine tell each other when they are busy, so that they can share its cores."""

import mmap
import os
import random
import time

from blockq.protocol.errors import SetupError
from blockq.worker.engine.contract import Share

_SEATS = 64
_STEP_SECONDS = 5.0  # a worker that is killed in a step holds its seat for so long
_GAP_SECONDS = 0.02  # between two steps of a busy worker


class SharedCores:
    """A busy worker has a seat in a small file: its own number, and until when it holds.

    There is no lock. If two take one seat, the loser sees that at its next step and takes another.
    """

    def __init__(self, path: str) -> None:
        try:
            descriptor = os.open(os.path.expanduser(path), os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise SetupError(f"cannot open --cores-file {path}: {error.strerror}") from None
        try:
            if (size := os.fstat(descriptor).st_size) not in (0, 16 * _SEATS):
                raise SetupError(f"--cores-file {path} holds {size} bytes of something else")
            os.ftruncate(descriptor, 16 * _SEATS)
            numbers = memoryview(mmap.mmap(descriptor, 16 * _SEATS)).cast("d")
        finally:
            os.close(descriptor)
        self._holders, self._until = numbers[:_SEATS], numbers[_SEATS:]
        self._own, self._seat = random.SystemRandom().random(), 0

    def begin_step(self) -> Share:
        now = time.time()  # containers may differ in their monotonic clocks
        ends = self._until.tolist()
        busy = [seat for seat, end in enumerate(ends) if now < end < now + 2 * _STEP_SECONDS]
        if self._holders[self._seat] != self._own:
            self._seat = next((seat for seat in range(_SEATS) if seat not in busy), 0)
            self._holders[self._seat] = self._own
        self._until[self._seat] = now + _STEP_SECONDS
        return Share(len({*busy, self._seat}), sum(seat < self._seat for seat in busy))

    def end_step(self) -> None:
        if self._holders[self._seat] == self._own:
            self._until[self._seat] = time.time() + _GAP_SECONDS
