"""Whether the server works, and the wait until it does again."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from blockq.protocol.errors import SetupError
from blockq.worker.engine.upstream.server import Server
from blockq.worker.engine.upstream.throttle import delay
from blockq.worker.engine.upstream.trouble import Trouble

logger = logging.getLogger(__name__)

Spawn = Callable[[Coroutine[Any, Any, Any]], "asyncio.Task[Any]"]


class Health:
    def __init__(self, server: Server, spawn: Spawn, on_up: Callable[[], None]) -> None:
        self._server, self._spawn, self._on_up = server, spawn, on_up
        self._probe: asyncio.Task[list[Trouble]] | None = None
        self._recovery: asyncio.Task[bool] | None = None
        self.reached = False
        self.down = ""  # why, in words that any tenant may read

    @property
    def in_doubt(self) -> bool:
        """Nothing is sent meanwhile."""
        return self._recovery is not None

    async def first_contact(self) -> None:
        try:
            await self._server.check()
        except Trouble as trouble:
            self._lose(trouble)
            self._recovery = self._spawn(self._recover(trouble, 0))
        else:
            self._regain()

    async def probed(self) -> list[Trouble]:
        """What a tiny call meets now. Calls that fail together share one."""
        if not self._probe or self._probe.done():
            self._probe = self._spawn(self._server.probe())
        return await asyncio.shield(self._probe)

    async def recovered(self, cause: Trouble, pause: float = 0.0) -> bool:
        """Return once the server works, with whether it did so from the start."""
        self._recovery = self._recovery or self._spawn(self._recover(cause, pause))
        return await asyncio.shield(self._recovery)

    async def _recover(self, cause: Trouble, pause: float) -> bool:
        failures = 0
        while True:
            await asyncio.sleep(pause)
            try:
                await self._server.check(cause)
            except (Trouble, SetupError) as trouble:
                self._lose(trouble)
                failures += 1
                pause = max(delay(failures), getattr(trouble, "retry_after", 0))
            else:
                self._regain()
                return not failures

    def _lose(self, trouble: Trouble | SetupError) -> None:
        address = self._server.address
        # Once requests may be held, even a wrong set-up is waited out rather than charged to them.
        if not self.reached:
            if isinstance(trouble, SetupError):
                raise trouble
            if trouble.status in (401, 403):
                raise SetupError(f"{address} answers {trouble}; check --upstream-api-key") from None
        reason, words = "unknown model", str(trouble)
        if isinstance(trouble, Trouble):
            reason = words
            # A refusal of our own tiny call quotes no user's prompt, as the report of a crash may.
            if 400 <= trouble.status < 500:
                words += f": {self._server.without_secrets(trouble.detail)!r}"
        if reason != self.down:
            logger.warning("the server at %s is down (%s); requests wait for it", address, words)
        self.down = reason

    def _regain(self) -> None:
        if self.down:
            logger.info("the server at %s is up", self._server.address)
        self.reached, self.down, self._recovery = True, "", None
        self._on_up()
