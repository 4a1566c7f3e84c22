"""How tenants share a gateway's threads and memory. Only the event loop's thread uses this."""

import asyncio
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from blockq.producer.gateway.wire import Refusal
from blockq.protocol.errors import Code, shown
from blockq.store.gateways import TenantWork

_LIGHT_THREADS, _HEAVY_THREADS = 32, 2
_SHARED_THREADS = 3  # one for each Coalescer
_TENANTS_LIGHT_THREADS = 3
# The server buffers up to 320 KiB of a large body before anybody has asked for it.
_WAITING_BODIES, WAITING_CALLS = 1024, 4096


class Allowance:
    """Something of which each tenant may hold `each`, and all of them together `total`.

    A tenant gets what it asks for while it holds less than that, so one call can take it past.
    Its calls wait in their order. Among tenants, the one who has been charged least goes first.
    """

    def __init__(self, each: float, total: float = math.inf, most_waiting: float = math.inf):
        self._each, self._total, self._most_waiting = each, total, most_waiting
        self.held: dict[str, int] = {}
        self.lines: dict[str, dict[asyncio.Future[None], int]] = {}
        self._all = 0
        self._charged: dict[str, float] = {}  # seconds, of those who hold or wait

    def ask(self, tenant: str, amount: int) -> asyncio.Future[None] | None:
        """None if the tenant has it at once. Raises if too many of its calls are waiting."""
        if tenant not in self._charged:  # to have been away earns no credit
            self._charged[tenant] = min(self._charged.values(), default=0.0)
        if tenant not in self.lines and self._has_room(tenant):
            self._hold(tenant, amount)
            return None
        line = self.lines.setdefault(tenant, {})
        if len(line) >= self._most_waiting:
            message = (
                f"tenant {shown(tenant)} has {len(line)} calls waiting for room in the gateway, "
                "which is the limit; send this again later"
            )
            raise Refusal(429, Code.QUEUE_FULL, message)
        line[granted := asyncio.get_running_loop().create_future()] = amount
        return granted

    def withdraw(self, tenant: str, asked: asyncio.Future[None], amount: int) -> None:
        """The call no longer wants it, whether or not it has just been granted."""
        if not asked.done():
            self._leave_line(tenant, asked)
        self.give_back(tenant, amount if asked.done() else 0)

    def give_back(self, tenant: str, amount: int, seconds: float = 0.0) -> None:
        """A negative amount takes more, without asking."""
        self._hold(tenant, -amount)
        self._charged[tenant] = self._charged.get(tenant, 0.0) + seconds
        while self.lines and (ready := [each for each in self.lines if self._has_room(each)]):
            chosen = min(ready, key=self._charged.__getitem__)
            granted, wanted = next(iter(self.lines[chosen].items()))
            self._leave_line(chosen, granted)
            self._hold(chosen, wanted)
            granted.set_result(None)
        if not self.held[tenant] and tenant not in self.lines:
            del self.held[tenant], self._charged[tenant]

    def _has_room(self, tenant: str) -> bool:
        return self.held.get(tenant, 0) < self._each and self._all < self._total

    def _hold(self, tenant: str, amount: int) -> None:
        self.held[tenant] = self.held.get(tenant, 0) + amount
        self._all += amount

    def _leave_line(self, tenant: str, asked: asyncio.Future[None]) -> None:
        del self.lines[tenant][asked]
        if not self.lines[tenant]:
            del self.lines[tenant]


class Turns:
    """Light work and small calls have allowances of their own, and so pass even their tenant's."""

    def __init__(self, held_bytes: int) -> None:
        self.held_bytes = held_bytes
        count = _LIGHT_THREADS + _HEAVY_THREADS + _SHARED_THREADS
        self.threads = ThreadPoolExecutor(count, "blockq-call")
        # Each busy thread takes the GIL from the event loop in its turn, so there are few.
        self.light = Allowance(_TENANTS_LIGHT_THREADS, _LIGHT_THREADS)
        self.heavy = Allowance(1, _HEAVY_THREADS)
        self.bodies = Allowance(held_bytes / 4, most_waiting=_WAITING_BODIES)  # not yet parsed
        self.small_calls = Allowance(held_bytes, most_waiting=WAITING_CALLS)
        self.large_calls = Allowance(held_bytes, most_waiting=WAITING_CALLS)

    def work(self) -> list[TenantWork]:
        """Of the tenants who have a large body coming in, or heavy work, or calls that wait."""
        lines = (self.heavy, self.bodies, self.small_calls, self.large_calls)
        waiting = Counter[str]()
        for allowance in lines:
            waiting.update({tenant: len(line) for tenant, line in allowance.lines.items()})
        busy = sorted({*waiting, *self.heavy.held, *self.bodies.held})
        return [TenantWork(each, self.heavy.held.get(each, 0), waiting[each]) for each in busy]
