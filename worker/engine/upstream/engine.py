"""Keeps the server full, and tries failed calls again as the `RetryPolicy` says.

Everything runs on the caller's thread: `step` turns the event loop.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import uvloop
from msgspec import structs

from blockq.protocol.errors import InvalidRequest
from blockq.protocol.fields import Priority
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.contract import (
    EngineInfo,
    EngineLoad,
    Event,
    Failed,
    Room,
    Task,
)
from blockq.worker.engine.upstream.connections import most_connections
from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.upstream.flow.capacity import Capacity
from blockq.worker.engine.upstream.flow.send_queue import SendQueue
from blockq.worker.engine.upstream.flow.sizes import SizedTask, sized
from blockq.worker.engine.upstream.health import HealthMonitor
from blockq.worker.engine.upstream.retry import Action, RetryPolicy, RetryState
from blockq.worker.engine.upstream.server import OwnServer, UpstreamServer
from blockq.worker.engine.upstream.subtasks.base import Subtask, finished
from blockq.worker.engine.upstream.subtasks.generation import Generation
from blockq.worker.engine.upstream.subtasks.pooling import Pooling
from blockq.worker.engine.upstream.subtasks.scoring import LabelScoring, PromptScoring

_WAIT_SECONDS = 0.1  # timeouts and pauses end only between steps
_MOST_DELAYED = 256  # calls between two tries, beyond which no more requests are taken
_ANY_TOKENS = 1 << 30


class UpstreamEngine:
    def __init__(self, settings: EngineSettings, own: OwnServer | None = None) -> None:
        self._server = UpstreamServer(settings, own)
        self._capacity = Capacity(self._server, most_connections())
        self._policy = RetryPolicy(self._capacity.slots.most, self._server.is_own)
        self._loop = uvloop.new_event_loop()
        self._bell = asyncio.Event()
        self._background: set[asyncio.Task[Any]] = set()
        self._subtasks: dict[int, list[Subtask]] = {}
        self._waiting = SendQueue()
        self._flying: set[Subtask] = set()
        self._delayed: set[Subtask] = set()
        self._events: list[Event] = []
        self._tokens = Counter[str]()
        self._health = HealthMonitor(self._server, self._spawn, self._fit_to_server)
        self._crash: BaseException | None = None
        identity, path = f"upstream-{settings.model}", f"server at {self._server.address}"
        about = settings.model, identity, "upstream", "auto", "continuous", path
        self.info = EngineInfo(*about, kinds=("generate", "embed", "rerank"), chat=None)
        try:
            self._loop.run_until_complete(self._health.first_contact())
        except BaseException:
            self.close()
            raise

    def prepare(self, task: Task) -> SizedTask:
        """What the server can do is known only once it is reached, so that refuses nothing yet."""
        return sized(task)

    def add(self, block: Sequence[SizedTask]) -> None:
        for task, tokens, size in block:
            self._health.kinds.add(task.request.kind)
            subtasks = self._subtasks[task.key] = self._split(task)
            single = structs.replace(task.request, n=1)
            for subtask in subtasks:
                subtask.size = size
                self._waiting.line.add(subtask, subtask, single, tokens)

    def abort(self, key: int) -> None:
        self._events = [event for event in self._events if event.key != key]
        self._forget(key)

    def busy(self) -> bool:
        # Hanging up on a call, and looking for a lost server, need steps as well.
        return bool(self._subtasks or self._events or self._background or self._crash)

    def step(self) -> list[Event]:
        self._loop.run_until_complete(self._wait())
        if self._crash:
            raise self._crash
        events, self._events = self._events, []
        return events

    def wake(self) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._bell.set)

    def room(self, priority: Priority) -> Room:
        if self._health.down or len(self._delayed) >= _MOST_DELAYED:
            return Room(0, 0)  # the queue's other workers may have a server
        most = self._capacity.slots.limit(priority)
        wanted = most - len(self._flying) + most // 2 + 1
        return Room(max(wanted - self._waiting.line.waiting(priority).requests, 0), _ANY_TOKENS)

    def load(self) -> EngineLoad:
        cause = self._health.down or (self._subtasks and self._policy.starved)
        return EngineLoad(
            running=len(self._flying),
            waiting=len(self._waiting) + len(self._delayed),
            kv_tokens=self._server.kv_tokens,
            kv_owner=self._server.identity,
            computed_tokens=self._tokens["computed"],
            generated_tokens=self._tokens["generated"],
            paused=f"the upstream server fails ({cause})" if cause else "",
        )

    def close(self) -> None:
        if not self._loop.is_closed():
            for key in list(self._subtasks):
                self.abort(key)
            self._loop.run_until_complete(self._hang_up())
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
            self._loop.close()

    def _split(self, task: Task) -> list[Subtask]:
        server, request = self._server, task.request
        if request.kind != "generate":
            return [Pooling(server, task)]
        if request.labels:
            return [LabelScoring(server, task)]
        # A call for each variant: servers differ in whether they honour `n`, and up to what.
        variants = [Generation(server, task, index, self._emit) for index in range(request.n)]
        scoring = [] if request.prompt_logprobs is None else [PromptScoring(server, task)]
        return [*variants, *scoring]

    async def _hang_up(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        await self._server.close()

    async def _wait(self) -> None:
        self._send()
        if self._waiting and self._capacity.wants_look(time.monotonic()):
            self._spawn(self._capacity.look(len(self._flying)))
        timer = self._loop.call_later(0 if self._events else _WAIT_SECONDS, self._bell.set)
        await self._bell.wait()
        self._bell.clear()
        timer.cancel()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        def ended(task: "asyncio.Task[Any]") -> None:
            self._background.remove(task)
            if not task.cancelled():
                self._crash = self._crash or task.exception()

        task = self._loop.create_task(work)
        self._background.add(task)
        task.add_done_callback(ended)
        return task

    def _emit(self, event: Event) -> None:
        if event.key in self._subtasks:
            self._events.append(event)
            self._bell.set()

    def _send(self) -> None:
        now, slots, waiting = time.monotonic(), self._capacity.slots, self._waiting
        self._policy.throttle.resize(slots.most)
        allowed = 0 if self._health.in_doubt else self._policy.throttle.allowed(now)
        while len(self._flying) < min(allowed, slots.limit(waiting.most_urgent)):
            if not (subtask := waiting.pop(self._flying, now)):
                return
            self._flying.add(subtask)
            subtask.running = self._spawn(self._run(subtask))

    async def _run(self, subtask: Subtask) -> None:
        key, sent_at = subtask.task.key, time.monotonic()
        try:
            try:
                await subtask.run()
            except UpstreamError as error:
                if key in self._subtasks:
                    delay = await self._retry_delay(subtask.retries, error, sent_at)
                    await self._retry(subtask, delay)
            else:
                self._flying.discard(subtask)
                self._policy.succeeded(subtask.retries, time.monotonic())
                self._capacity.finished += 1
                self._finish(key)
        except InvalidRequest as error:
            message = self._server.without_secrets(str(error))
            self._emit(Failed(key, error.error_code, message, error.field))
            self._forget(key)
        self._bell.set()  # the next step fills all the gaps together

    async def _retry_delay(self, call: RetryState, error: UpstreamError, sent_at: float) -> float:
        """Find out what the policy needs to know. Raises InvalidRequest if it gives up."""
        action, delay = self._policy.failed(call, error, sent_at, time.monotonic())
        if action is Action.PROBE:
            met = await self._health.probe()
            action, delay = self._policy.probed(call, error, met, time.monotonic())
        if action is Action.AWAIT_SERVER:
            was_down = await self._health.wait_until_up(error, delay)
            action, delay = self._policy.server_works(call, error, was_down, time.monotonic())
        if action is Action.GIVE_UP:
            raise error.for_request(crashes=call.crashes > 0)
        return delay

    async def _retry(self, subtask: Subtask, delay: float) -> None:
        self._flying.discard(subtask)
        if delay:
            self._delayed.add(subtask)
            self._bell.set()
            await asyncio.sleep(delay)
            self._delayed.discard(subtask)
        self._waiting.add_retry(subtask)

    def _fit_to_server(self) -> None:
        self._capacity.fit()
        self.info = replace(self.info, path=self._path(), chat=self._server.dialect.takes_chat)

    def _path(self) -> str:
        return f"{self._server.dialect.name} server at {self._server.address}"

    def _finish(self, key: int) -> None:
        subtasks = self._subtasks.get(key)
        if not subtasks or not all(subtask.done for subtask in subtasks):
            return
        if isinstance(subtasks[0], Pooling) and (outcome := subtasks[0].outcome):
            self._tokens.update(computed=outcome.prompt_tokens)
            self._emit(outcome)
        else:
            event = finished(subtasks)
            generated = sum(choice["completion_tokens"] for choice in event.choices)
            computed = event.prompt_tokens - event.cached_tokens + generated
            self._tokens.update(computed=computed, generated=generated)
            self._emit(event)
        del self._subtasks[key]

    def _forget(self, key: int) -> None:
        for subtask in self._subtasks.pop(key, ()):
            self._waiting.remove(subtask)
            self._flying.discard(subtask)
            self._delayed.discard(subtask)
            if subtask.running:
                subtask.running.cancel()  # which closes its connection, and so stops the server
