"""Keeps the slots in line with what the user allows and with what the server shows."""

import logging
import math
import time

from blockq.worker.engine.upstream.flow.slots import BatchGuess, ServerLoad, Slots
from blockq.worker.engine.upstream.server import UpstreamServer

logger = logging.getLogger(__name__)

_USUAL_BATCHES = {"vllm": 256, "sglang": 256}  # if the server tells nothing
_USUAL_BATCH = 64
_LOOK_SECONDS = 0.25  # each look costs the server some milliseconds, so later ones are rarer
_LONGEST_PAUSE = 2.0


class Capacity:
    def __init__(self, server: UpstreamServer, connections: int) -> None:
        self._server, self._connections = server, connections
        self._guess: BatchGuess | None = None
        self._look_at, self._pause = 0.0, _LOOK_SECONDS
        self._warned = False
        self.finished = 0  # calls
        self.fit()

    def fit(self) -> None:
        """To a server that has just been identified."""
        server = self._server
        batch = server.slots or server.settings.upstream_concurrency
        self._guess = (self._guess or BatchGuess()) if server.shows_load and not batch else None
        usual = _USUAL_BATCHES.get(server.dialect.name, _USUAL_BATCH)
        self._resize(batch or (self._guess.size if self._guess else usual))

    def wants_look(self, now: float) -> bool:
        """Asked while calls are held back. After a yes, `look` must follow."""
        if not self._guess or now < self._look_at:
            return False
        self._look_at = math.inf
        return True

    async def look(self, flying: int) -> None:
        load, now = ServerLoad.of(await self._server.metrics()), time.monotonic()
        if load and (guess := self._guess):
            before = guess.size
            guess.observe(load, flying, self.finished, now)
            self._pause = _LOOK_SECONDS if guess.size > before else self._pause * 1.25
            self._resize(guess.size)
        self._pause = min(self._pause, _LONGEST_PAUSE)
        self._look_at = now + self._pause

    def _resize(self, batch: int) -> None:
        settings = self._server.settings
        slots = Slots.of(batch, settings.upstream_concurrency, settings.free_slots)
        if slots.most > self._connections:
            if not self._warned:
                problem = "the limit of open files allows %d calls in flight, not %d: raise it"
                logger.warning(f"{problem} with `ulimit -n`", self._connections, slots.most)
            slots, self._warned = Slots.of(batch, self._connections, settings.free_slots), True
        self.slots = slots
