"""What the worker's other threads leave for the thread that runs the engine."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from blockq.protocol.fields import Priority
from blockq.worker.holdings import Held


class Parcel(msgspec.Struct, frozen=True):
    """A request that the engine has prepared."""

    held: Held
    prepared: Any
    prompt_tokens: float  # its share of its block's
    accepted_ms: int


class Mailbox:
    def __init__(self, wake_engine: Callable[[], None]) -> None:
        self._wake_engine = wake_engine
        self.blocks: deque[list[Parcel]] = deque()
        self.aborts: deque[int] = deque()
        self.failure: BaseException | None = None  # of a thread; it ends the worker
        self.bell = threading.Event()

    def deliver(self, blocks: list[list[Parcel]]) -> None:
        self.blocks.extend(blocks)
        self._ring()

    def abort(self, keys: Iterable[int]) -> None:
        self.aborts.extend(keys)
        if self.aborts:
            self._ring()

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self._ring()

    def _ring(self) -> None:
        self.bell.set()
        self._wake_engine()

    def waiting(self, priority: Priority) -> tuple[int, int]:
        """The requests and prompt tokens that the engine has yet to see."""
        blocks = [
            block for block in self.blocks.copy() if block[0].held.request.priority == priority
        ]
        tokens = sum(parcel.prompt_tokens for block in blocks for parcel in block)
        return sum(map(len, blocks)), round(tokens)
