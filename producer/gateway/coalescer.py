"""Lets many small calls share one round trip to Redis, which costs more than all else they do."""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from blockq.producer.gateway.turns import Turns
from blockq.producer.gateway.visit import Visit

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_MOST_ITEMS = 64  # in one trip, which is as long as a tenant waits for the others
# After a trip with company, the next waits for about the time that serving those calls takes
# anyway. Fuller trips cost the aggregator and the workers less too.
_PAUSE_FOR_EACH, _LONGEST_PAUSE = 0.0005, 0.004


class _Rider(NamedTuple):
    item: Any
    outcome: asyncio.Future[Any]
    context: Context


class Coalescer(Generic[Item, Outcome]):
    """What comes during a trip goes with the next, so a lone item waits for nothing.

    `work` gives an outcome for each item, and if it raises they all fail. It runs on a thread,
    within the visit of the first.
    """

    def __init__(self, turns: Turns, work: Callable[[list[Item]], Sequence[Outcome]]) -> None:
        self._threads, self._work = turns.threads, work
        self._lines: dict[str, list[_Rider]] = {}
        self._trips: asyncio.Task[None] | None = None

    def add(self, item: Item) -> asyncio.Future[Outcome]:
        loop = asyncio.get_running_loop()
        rider = _Rider(item, loop.create_future(), copy_context())
        self._lines.setdefault(Visit.current().tenant, []).append(rider)
        self._trips = self._trips or loop.create_task(self._travel())
        return rider.outcome

    async def _travel(self) -> None:
        while self._lines:
            carried = await self._trip(self._take())
            waiting = sum(map(len, self._lines.values()))
            if carried + waiting > 1 and waiting < _MOST_ITEMS:
                await asyncio.sleep(min(_PAUSE_FOR_EACH * (carried + waiting), _LONGEST_PAUSE))
        self._trips = None

    def _take(self) -> list[_Rider]:
        """An equal share of each tenant's line. One who has more goes to the back."""
        taken, share = [], max(_MOST_ITEMS // len(self._lines), 1)
        for tenant in list(islice(self._lines, _MOST_ITEMS)):
            line = self._lines.pop(tenant)
            taken += line[:share]
            if line[share:]:
                self._lines[tenant] = line[share:]
        return taken

    async def _trip(self, riders: list[_Rider]) -> int:
        """Returns their number."""
        items = [rider.item for rider in riders]
        running = self._threads.submit(riders[0].context.run, self._work, items)
        try:
            outcomes = await asyncio.wrap_future(running)
        except Exception as error:
            for rider in riders:
                if not rider.outcome.cancelled():
                    rider.outcome.set_exception(error)
        else:
            for rider, outcome in zip(riders, outcomes, strict=True):
                if not rider.outcome.cancelled():
                    rider.outcome.set_result(outcome)
        return len(riders)
