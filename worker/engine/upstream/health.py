"""Whether the server works, and the wait until it does again."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from blockq.protocol.errors import SetupError
from blockq.protocol.fields import Kind
from blockq.worker.engine.upstream.dialects import Body
from blockq.worker.engine.upstream.discovery import identify
from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.upstream.retry import backoff
from blockq.worker.engine.upstream.server import GREETING, UpstreamServer

logger = logging.getLogger(__name__)

Spawn = Callable[[Coroutine[Any, Any, Any]], "asyncio.Task[Any]"]

_OWN_PAUSE = 0.25  # seconds between looks for a server that the worker starts again
_SMALLEST_CALLS: list[tuple[Kind, Body]] = [
    ("generate", {"prompt": "Hi", "max_tokens": 1}),
    ("generate", {"messages": GREETING, "max_tokens": 1}),
    ("embed", {"input": ["Hi"]}),
    ("rerank", {"query": "Hi", "documents": ["Hi"]}),
]


async def answers(server: UpstreamServer, kind: Kind) -> bool:
    """Whether it computes a tiny call of that kind."""
    for call in (call for each, call in _SMALLEST_CALLS if each == kind):
        with suppress(UpstreamError):
            await _make(server, kind, call)
            return True
    return False


async def _make(server: UpstreamServer, kind: Kind, call: Body) -> None:
    call = call | server.dialect.priority("interactive")
    await (server.whole(call) if kind == "generate" else server.pool(kind, call))


class HealthMonitor:
    def __init__(self, server: UpstreamServer, spawn: Spawn, on_up: Callable[[], None]) -> None:
        self._server, self._spawn, self._on_up = server, spawn, on_up
        self._probe: asyncio.Task[list[UpstreamError]] | None = None
        self._recovery: asyncio.Task[bool] | None = None
        self._reached = False
        self.down = ""  # why, in words that any tenant may read
        self.kinds: set[Kind] = set()  # what requests have asked for so far

    @property
    def in_doubt(self) -> bool:
        """Nothing is sent meanwhile."""
        return self._recovery is not None

    async def first_contact(self) -> None:
        try:
            await self._check()
        except UpstreamError as error:
            self._lose(error)
            self._recovery = self._spawn(self._recover(error, 0))
        else:
            self._regain()

    async def probe(self) -> list[UpstreamError]:
        """What a tiny call meets now. Calls that fail together share one."""
        if not self._probe or self._probe.done():
            self._probe = self._spawn(self._call_smallest())
        return await asyncio.shield(self._probe)

    async def wait_until_up(self, cause: UpstreamError, pause: float = 0.0) -> bool:
        """Return once the server works, with whether it was found down meanwhile."""
        self._recovery = self._recovery or self._spawn(self._recover(cause, pause))
        return await asyncio.shield(self._recovery)

    async def _recover(self, cause: UpstreamError, pause: float) -> bool:
        failures = 0
        while True:
            await asyncio.sleep(pause)
            try:
                await self._check(cause)
            except (UpstreamError, SetupError) as error:
                self._lose(error)
                failures += 1
                pause = backoff(failures, getattr(error, "retry_after", 0))
                if self._server.is_own:  # a look costs it nothing
                    pause = min(pause, _OWN_PAUSE)
            else:
                self._regain()
                return failures > 0

    async def _check(self, cause: UpstreamError | None = None) -> None:
        """Raises UpstreamError if it fails, and SetupError if it can't be the server meant.

        After a `cause` for doubt it must compute: a server can list its models and be dead.
        """
        server = self._server
        if server.is_restarting:
            raise UpstreamError("it is restarting")
        names, wanted = await identify(server), server.settings.model
        # Many servers answer to names that they do not list, and llama.cpp to any.
        doubtful = names and wanted not in names and server.dialect.name != "llamacpp"
        if not (cause or doubtful) or not (errors := await self._call_smallest()):
            return
        # A server that only finds fault with the tiny call is at work.
        if any(each.is_refusal and not (cause and each.is_like(cause)) for each in errors):
            return
        if wanted not in names and (errors[-1].status == 404 or errors[-1].lacks_model):
            served = ", ".join(map(repr, names[:10])) or "no model"
            raise SetupError(
                f"{server.address} serves {served}, not {wanted!r}; check --model and --upstream"
            )
        raise errors[-1]

    async def _call_smallest(self) -> list[UpstreamError]:
        """Returns nothing if a tiny call works, and else what the routes in use met."""
        server, errors, in_use = self._server, [], self.kinds or {"generate"}
        # It may have only one of the routes, and not the one that the requests want.
        for kind, call in sorted(_SMALLEST_CALLS, key=lambda each: each[0] not in in_use):
            try:
                await _make(server, kind, call)
            except UpstreamError as error:
                if kind in in_use and (error.is_busy or not error.status):
                    return [error]
                errors += [error] if kind in in_use else []
            else:
                return []
        return errors

    def _lose(self, error: UpstreamError | SetupError) -> None:
        address = self._server.address
        # Once requests may be held, even a wrong set-up is waited out rather than charged to them.
        if not self._reached:
            if isinstance(error, SetupError):
                raise error
            if error.status in (401, 403):
                raise SetupError(f"{address} answers {error}; check --upstream-api-key") from None
        reason, words = "unknown model", str(error)
        if isinstance(error, UpstreamError):
            reason = words
            # A refusal of our own tiny call quotes no user's prompt, as the report of a crash may.
            if 400 <= error.status < 500:
                words += f": {self._server.without_secrets(error.detail)!r}"
        if reason != self.down and not self._server.is_own:  # whose keeper reports
            logger.warning("the server at %s is down (%s); requests wait for it", address, words)
        self.down = reason

    def _regain(self) -> None:
        if self.down and not self._server.is_own:
            logger.info("the server at %s is up", self._server.address)
        self._reached, self.down, self._recovery = True, "", None
        self._on_up()
