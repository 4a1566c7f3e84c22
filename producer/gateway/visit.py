"""One call's stay in the gateway: what it costs, the turns that it takes, and whether it is wanted.

A cost is in bytes of memory. It stands for time as well, since the work is to make those bytes.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import TypeVar

from starlette.requests import ClientDisconnect

from blockq.producer.gateway.turns import Allowance, Turns
from blockq.protocol.values import JsonSize, json_size

T = TypeVar("T")

_TINY_COST, _LIGHT_COST = 128 << 10, 1 << 20  # about one millisecond at worst, and ten
_VALUE_COST = 100
TINY_BYTES, _LIGHT_BYTES = 8 << 10, 256 << 10  # of JSON to convert
_TINY_IN_A_ROW = 64

_current = ContextVar["Visit"]("visit")


class _Outgrown(Exception):
    """Work that began as tiny, or as light, has turned out not to be."""


class Visit:
    def __init__(self, turns: Turns, tenant: str, gone: asyncio.Future[None]) -> None:
        self.tenant = tenant
        self.gone = gone  # done once the caller has disconnected
        self.given = self.received = 0  # bytes of its body and stored responses; of its results
        self.arrived = time.monotonic()
        self._turns = turns
        self._holds: dict[Allowance, int] = {}
        self._most_cost = 0.0  # of the turn in which it is prepared
        self._preparing = False
        self._cost = self._kept = self._tiny = 0

    @staticmethod
    def current() -> "Visit":
        """Of the call that this task or thread works for."""
        return _current.get()

    def __enter__(self) -> "Visit":
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        for allowance in list(self._holds):
            self._keep(allowance, 0)

    @property
    def is_tiny(self) -> bool:
        """Whether it could be prepared on the event loop."""
        return self._most_cost == _TINY_COST

    async def hold(self, allowance: Allowance, amount: int) -> None:
        """Until the visit ends. Raises ClientDisconnect if the caller leaves while it waits."""
        await self._take(allowance, amount)
        self._holds[allowance] = amount

    async def run(self, work: Callable[[], T], size: int = 0) -> T:
        """On a thread, in the tenant's turn. `size` is the bytes of JSON that it goes through."""
        return await self._on_thread(work, heavy=size > _LIGHT_BYTES)

    async def follow_up(self, work: Callable[[], T]) -> T:
        """Like `run`, for work that goes through all that `prepare` has made."""
        return await self._on_thread(work, heavy=self._most_cost > _LIGHT_COST)

    async def convert(self, work: Callable[[], T], size: int) -> T:
        """Like `run`, for work that waits for nothing, and so needs no thread if it is tiny."""
        if size > TINY_BYTES:
            return await self.run(work, size)
        self._tiny += 1
        if not self._tiny % _TINY_IN_A_ROW:  # a stream's backlog would never leave the event loop
            await asyncio.sleep(0)
        return work()

    async def prepare(self, work: Callable[[], T], body: bytes) -> T:
        """Run a call's own work, which tells `expect` of each cost before it incurs it.

        It starts on the event loop. If it proves to be more than tiny, it starts again as light
        work, and then in a heavy turn. So it must change nothing before its last `expect`. What it
        keeps is held until the visit ends.
        """
        turns = self._turns
        if 2 * len(body) <= _LIGHT_COST:
            await self.hold(turns.small_calls, _LIGHT_COST)
            for most_cost in (_TINY_COST, _LIGHT_COST):
                self._most_cost = most_cost
                with suppress(_Outgrown):
                    return await self._prepare(work, body, turns.small_calls)
            self._keep(turns.small_calls, 0)
        # Until its cost is known it counts as filling the allowance, so only one can overshoot.
        await self.hold(turns.large_calls, turns.held_bytes)
        self._most_cost = math.inf
        return await self._prepare(work, body, turns.large_calls)

    def expect(self, cost: int, kept: bool = True) -> None:
        """Within `prepare`. It is also where heavy work stops if the caller has gone."""
        assert self._preparing
        self._cost += cost
        self._kept += cost * kept
        if self._cost > self._most_cost:
            raise _Outgrown
        if self._cost > _LIGHT_COST and self.gone.done():
            raise ClientDisconnect

    def expect_wait(self) -> None:
        """Before a wait for Redis, which the event loop must never make."""
        if self._preparing and self.is_tiny:
            raise _Outgrown

    def expect_json(self, content: bytes) -> JsonSize:
        """Before it is decoded. One character beyond Latin can make a text four times as large."""
        wide_escape = b"\\" in content and (b"\\ud" in content or b"\\uD" in content)
        narrow = content.isascii() and not wide_escape
        self.expect(len(content) * (2 if narrow else 6))
        size = json_size(content)
        self.expect(_VALUE_COST * (size.values + size.containers))
        self.given += len(content)
        return size

    def expect_copies(self, size: int, values: int) -> None:
        """Of the fields that go with each of the call's requests, and of echoed prompts."""
        self.expect(_VALUE_COST * values + size)
        self.given += size

    async def _prepare(self, work: Callable[[], T], body: bytes, allowance: Allowance) -> T:
        def weighed() -> T:
            self._cost = self._kept = self.given = 0
            self.expect_json(body)
            return work()

        self._preparing = True
        outcome = weighed() if self.is_tiny else await self.follow_up(weighed)
        self._preparing = False
        self._keep(allowance, self._kept)
        self._keep(self._turns.bodies, 0)
        return outcome

    async def _on_thread(self, work: Callable[[], T], heavy: bool) -> T:
        """Light work is done even for a caller who has gone, since it may be to tidy up."""
        allowance = self._turns.heavy if heavy else self._turns.light
        await self._take(allowance, 1, while_wanted=heavy)
        started, running = time.monotonic(), self._turns.threads.submit(copy_context().run, work)

        def end_turn(unwanted: asyncio.Future[T] | None = None) -> None:
            if unwanted and not unwanted.cancelled():
                unwanted.exception()  # which nobody else asks for
            allowance.give_back(self.tenant, 1, time.monotonic() - started)

        try:
            return await asyncio.wrap_future(running)
        finally:
            if running.done():
                end_turn()
            else:  # its task is cancelled, but a thread cannot be
                asyncio.wrap_future(running).add_done_callback(end_turn)
            del running  # or an exception's traceback would keep the call in a cycle

    async def _take(self, allowance: Allowance, amount: int, while_wanted: bool = True) -> None:
        asked = allowance.ask(self.tenant, amount)
        if not asked:
            return
        gone = [self.gone] if while_wanted else []
        try:
            await asyncio.wait([asked, *gone], return_when="FIRST_COMPLETED")
            if gone and self.gone.done():
                raise ClientDisconnect
        except BaseException:
            allowance.withdraw(self.tenant, asked, amount)
            raise

    def _keep(self, allowance: Allowance, amount: int) -> None:
        """Hold this much instead of what it has held."""
        if allowance in self._holds:
            allowance.give_back(self.tenant, self._holds.pop(allowance) - amount)
            if amount:
                self._holds[allowance] = amount
