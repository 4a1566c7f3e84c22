"""The gateway's view of its queue."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from redis import RedisError

from blockq.monitor.outages import DISK_FULL, cannot_save, public_words
from blockq.producer.gateway.coalescer import Coalescer
from blockq.producer.gateway.turns import Turns
from blockq.producer.gateway.visit import Visit
from blockq.producer.gateway.wire import Refusal
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import Outgoing, absence
from blockq.producer.sdk.watcher import Watcher
from blockq.protocol.catalog import DEFAULT_PARTITION, Catalog
from blockq.protocol.errors import BlockqError, InvalidRequest, Unavailable
from blockq.protocol.fields import Priority
from blockq.protocol.request import Request
from blockq.settings.http import GatewaySettings
from blockq.store.durability import server_info
from blockq.store.gateways import report_work
from blockq.store.queue.models import read_catalog
from blockq.store.queue.roster import (
    LoadingWorker,
    live_aggregators,
    loading_workers,
    process_name,
    workers_of,
)

log = logging.getLogger(__name__)

T = TypeVar("T")

_REDIS_SECONDS = 2.0  # enough for a dropped connection; after that the client's retry takes over
_LOOK_SECONDS = 1.0
_REPORT_SECONDS = 0.2
_CANCEL_SECONDS = 3.0


class Backend:
    def __init__(self, core: Core, settings: GatewaySettings) -> None:
        self.core, self.link, self.settings = core, core.link, settings
        self.turns = Turns(int(settings.max_held_mb * 2**20))
        self.bulk_watcher = Watcher(core.sender)  # so that no short call is read behind thousands
        self.catalog = Catalog({})
        self.workers = self.aggregators = 0
        self.redis_bytes = 0  # its maxmemory, as it was when it last had room; 0 for none
        self.unserved: dict[str, float] = {}  # the partitions with no worker, and since when
        self._loading: dict[str, list[LoadingWorker]] = {}  # for each of those
        self.reachable = self._disk_full = False
        self._outage: tuple[str, str] | None = None  # code, message
        self._outage_since = 0.0
        # Threads of their own: while Redis is away, cancels must not hold up the calls that say so.
        self._cancelling = ThreadPoolExecutor(2, "blockq-cancel")
        self._retry_until = float("inf")
        self._sending = Coalescer(self.turns, self._send_calls)
        self._forgetting = Coalescer(self.turns, self._forget)

    @asynccontextmanager
    async def attending(self) -> AsyncIterator[None]:
        """Meanwhile it knows who serves the queue, and reports its own work there."""
        await self.look()
        loops = asyncio.gather(self._keep_looking(), self._keep_reporting())
        yield
        loops.cancel()
        with suppress(asyncio.CancelledError):
            await loops

    def close(self) -> None:
        """Finish the cancels, which need the core open. They share one wait for an absent Redis."""
        self._retry_until = time.monotonic() + _CANCEL_SECONDS
        self.turns.threads.shutdown(wait=False)
        self.bulk_watcher.close()
        self._cancelling.shutdown()

    async def send(self, requests: Sequence[Outgoing]) -> None:
        """Returns once Redis has them all. If it refuses one, the others are cancelled."""
        visit = Visit.current()
        if not visit.is_tiny:
            await visit.follow_up(partial(self.send_here, requests))
        elif refusal := await self._sending.add(requests):
            raise refusal

    def send_here(self, requests: Sequence[Outgoing]) -> None:
        """Like `send`, for work that is on a thread."""
        if refusal := self._send_calls([requests])[0]:
            raise refusal

    def _send_calls(self, calls: list[Sequence[Outgoing]]) -> list[BlockqError | None]:
        """Returns the first refusal among each call's requests."""
        together = [request for requests in calls for request in requests]
        if not self.reachable:  # so that an outage does not leave each call to be cancelled
            self.retry(self.link.touch)
        try:
            verdicts = iter(self.core.sender.send(together, _REDIS_SECONDS))
        except Unavailable:
            self.cancel_soon(together)  # they may have arrived all the same
            raise
        refusals = []
        for requests in calls:
            own = [next(verdicts) for _ in requests]
            refusals.append(refusal := next(filter(None, own), None))
            if refusal:
                self.cancel_soon([one for one, no in zip(requests, own, strict=True) if not no])
        return refusals

    def cancel(self, requests: Sequence[Outgoing]) -> None:
        seconds = min(_CANCEL_SECONDS, self._retry_until - time.monotonic())
        try:
            self.core.sender.cancel_sent(requests, seconds)
        except BlockqError as error:
            log.warning("request %r was not cancelled: %s", requests[0].id, error)

    def cancel_soon(self, requests: Sequence[Outgoing]) -> None:
        self._cancelling.submit(self.cancel, requests)

    def forget_soon(self, ids: list[str]) -> None:
        """Delete results that have been delivered. If that fails, they expire."""
        self._forgetting.add(ids)

    def _forget(self, calls: list[list[str]]) -> list[None]:
        with suppress(BlockqError, RedisError):
            self.core.sender.forget([request_id for ids in calls for request_id in ids], seconds=0)
        return [None] * len(calls)

    def retry(self, action: Callable[[], T]) -> T:
        """A call that has waited for its turn through an outage is not kept waiting again."""
        visit = Visit.current()
        visit.expect_wait()
        known = 0.0 if self.reachable else time.monotonic() - max(self._outage_since, visit.arrived)
        return self.link.retry(action, max(_REDIS_SECONDS - known, 0.0))

    async def call(self, action: Callable[[], T]) -> T:
        """Run calls to Redis that are safe to repeat, off the event loop."""
        return await self.work(lambda: self.retry(action))

    async def work(self, action: Callable[[], T], size: int = 0) -> T:
        """Off the event loop, in the turn of the caller's tenant. See `Visit.run`."""
        return await Visit.current().run(action, size)

    async def look(self) -> None:
        """Find out who is there, so that each call need not."""
        try:
            await asyncio.to_thread(self.link.retry, self.refresh, 0)
        except (BlockqError, RedisError) as error:
            self.reachable, self.workers, self.aggregators = False, 0, 0
            outage: tuple[str, str] | None = ("unavailable", public_words(error))
            if outage != self._outage:
                log.warning("%s", error)
        else:
            self.reachable = True
            counts = {"worker": self.workers, "aggregator": self.aggregators}
            absent = [role for role, count in counts.items() if not count]
            outage = self._lack_of(absent, DEFAULT_PARTITION) if absent else None
            if absent and self._disk_full:  # then the roles cannot say that they are there
                outage = ("unavailable", DISK_FULL)
        if outage and not self._outage:
            self._outage_since = time.monotonic()
        self._outage = outage

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await self.look()

    async def _keep_reporting(self) -> None:
        name, reported = process_name(), False
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            if (work := self.turns.work()) or reported:
                with suppress(BlockqError, RedisError):  # `look` tells of an outage
                    await asyncio.to_thread(report_work, self.link, name, work)
            reported = bool(work)

    def request_defaults(self, priority: Priority) -> dict[str, Any]:
        """For the fields that a call or a batch row leaves out."""
        limit = self.settings.default_max_tokens
        return {"priority": priority} | ({"max_tokens": limit} if limit else {})

    def check_model(self, request: Request) -> None:
        """Raises InvalidRequest if no model answers it, so that a call fails at once."""
        if request.model is not None and not self.catalog.serves(request.model):
            self.catalog = self.retry(lambda: read_catalog(self.link))  # it may have come just now
        self.catalog.partition_for(request, served_now=bool(self.workers))

    async def model_name(self, request: Request | None = None) -> str:
        """For the reply to that request."""
        if name := self.catalog.answering(request):
            return name
        await self.look()
        return self.catalog.answering(request)

    def patience(self, started: float, request: Request | None) -> float:
        """How long a call may wait before it asks again. Raises once an outage has lasted."""
        seconds, outage, since = self.settings.outage_seconds, self._outage, self._outage_since
        if request and self.unserved and not outage:
            with suppress(InvalidRequest, KeyError):
                partition = self.catalog.partition_for(request)
                since, outage = self.unserved[partition], self._lack_of(["worker"], partition)
        if outage:
            seconds += max(started, since) - time.monotonic()
            if seconds <= 0:
                raise Refusal(503, *outage)
            return seconds
        return max(seconds, _LOOK_SECONDS)

    def refresh(self) -> None:
        self.catalog = read_catalog(self.link)
        workers = {at: len(workers_of(self.link, at)) for at in self.catalog.partitions}
        self.workers, now = sum(workers.values()), time.monotonic()
        self.unserved = {at: self.unserved.get(at, now) for at in workers if not workers[at]}
        self._loading = {at: loading_workers(self.link, at) for at in self.unserved}
        self.aggregators = len(live_aggregators(self.link))
        info = server_info(self.link)
        self._disk_full = not self.aggregators and cannot_save(info)
        used, most = (int(info.get(name, 0)) for name in ("used_memory", "maxmemory"))
        self.redis_bytes = most if not most or used < most else self.redis_bytes

    @property
    def loading(self) -> int:
        """The workers that are loading a model which no worker serves yet."""
        return sum(map(len, self._loading.values()))

    def _lack_of(self, roles: list[str], partition: str) -> tuple[str, str]:
        loading = self._loading.get(partition, [])
        code = "worker_loading" if loading and roles[0] == "worker" else f"no_{roles[0]}"
        return code, absence(self.link.keys, partition, roles, loading)
