"""Keeps the server full, and tells a server's trouble from a request's.

Everything runs on the caller's thread: `step` turns the event loop.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from msgspec import structs

from blockq.protocol.errors import InvalidRequest
from blockq.protocol.images import outline_of
from blockq.protocol.request import Priority
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.contract import (
    EngineInfo,
    EngineLoad,
    Event,
    Failed,
    Room,
    Streamed,
    Task,
)
from blockq.worker.engine.upstream.blame import TRIES, Rations
from blockq.worker.engine.upstream.health import Health
from blockq.worker.engine.upstream.part import Part, finished
from blockq.worker.engine.upstream.pooling import Pooling
from blockq.worker.engine.upstream.scoring import LabelScores, PromptScores
from blockq.worker.engine.upstream.server import Server
from blockq.worker.engine.upstream.throttle import Throttle, delay
from blockq.worker.engine.upstream.trouble import Trouble
from blockq.worker.engine.upstream.variant import CHARACTERS_PER_TOKEN, Variant
from blockq.worker.engine.upstream.waiting import Call, Waiting

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 0.1  # timeouts and pauses end only between steps
_SHORT_PAUSE = 1.0  # a Retry-After that stops all calls with no proof that it is meant for all
_MOST_RESTING = 256  # calls between two tries, beyond which no more requests are taken
_ANY_TOKENS = 1 << 30


class UpstreamEngine:
    def __init__(self, settings: EngineSettings) -> None:
        self._server = Server(settings)
        self._concurrency = settings.upstream_concurrency
        self._throttle, self._rations = Throttle(self._concurrency), Rations()
        self._loop = asyncio.new_event_loop()
        self._bell = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._calls: dict[int, list[Call]] = {}
        self._waiting = Waiting()
        self._flying: set[Call] = set()
        self._resting: set[Call] = set()
        self._events: list[Event] = []
        self._tokens = Counter[str]()
        self._health = Health(self._server, self._spawn, self._fit_to_server)
        self._troubled_at = 0.0
        self._crash: BaseException | None = None
        self._starved = ""  # the "not now" that calls have met for long, with none passing
        identity, path = f"upstream-{settings.model}", f"server at {self._server.address}"
        about = settings.model, identity, "upstream", "auto", "continuous", path
        self.info = EngineInfo(*about, kinds=("generate", "embed", "rerank"), chat=None)
        try:
            self._loop.run_until_complete(self._health.first_contact())
        except BaseException:
            self.close()
            raise

    def prepare(self, task: Task) -> Task:
        """What the server can do is known only once it is reached, so nothing is refused yet."""
        return task

    def add(self, block: Sequence[Task]) -> None:
        for task in block:
            self._server.asked.add(task.request.kind)
            calls = self._calls[task.key] = list(map(Call, _parts(task)))
            single, tokens = structs.replace(task.request, n=1), _prompt_tokens(task)
            for call in calls:
                self._waiting.line.add(call, call, single, tokens)

    def abort(self, key: int) -> None:
        self._events = [event for event in self._events if event.key != key]
        self._forget(key)

    def busy(self) -> bool:
        # Hanging up on a call, and looking for a lost server, need steps as well.
        return bool(self._calls or self._events or self._tasks or self._crash)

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
        if self._health.down or len(self._resting) >= _MOST_RESTING:
            return Room(0, 0)  # the queue's other workers may have a server
        most = self._throttle.most
        wanted = most - len(self._flying) + most // 2 + 1
        return Room(max(wanted - self._waiting.line.waiting(priority).requests, 0), _ANY_TOKENS)

    def load(self) -> EngineLoad:
        cause = self._health.down or (self._calls and self._starved)
        return EngineLoad(
            running=len(self._flying),
            waiting=len(self._waiting) + len(self._resting),
            computed_tokens=self._tokens["computed"],
            generated_tokens=self._tokens["generated"],
            paused=f"the upstream server fails ({cause})" if cause else "",
        )

    def close(self) -> None:
        if not self._loop.is_closed():
            for key in list(self._calls):
                self.abort(key)
            self._loop.run_until_complete(self._hang_up())
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
            self._loop.close()

    async def _hang_up(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._server.close()

    async def _wait(self) -> None:
        self._send()
        timer = self._loop.call_later(0 if self._events else _WAIT_SECONDS, self._bell.set)
        await self._bell.wait()
        self._bell.clear()
        timer.cancel()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        def ended(task: "asyncio.Task[Any]") -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                self._crash = self._crash or task.exception()

        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    def _emit(self, event: Event) -> None:
        if event.key in self._calls:
            self._events.append(event)
            self._bell.set()

    def _send(self) -> None:
        now = time.monotonic()
        allowed = 0 if self._health.in_doubt else self._throttle.allowed(now)
        while len(self._flying) < allowed and (call := self._waiting.pop(self._flying, now)):
            self._flying.add(call)
            call.running = self._spawn(self._run(call))

    async def _run(self, call: Call) -> None:
        key, sent_at = call.part.task.key, time.monotonic()
        try:
            try:
                await call.part.run(self._server, lambda piece: self._emit(Streamed(key, piece)))
            except Trouble as trouble:
                if key in self._calls:
                    await self._rest(call, await self._judge(call, trouble, sent_at))
            else:
                self._flying.discard(call)
                self._starved = ""
                self._throttle.succeeded()
                self._rations.succeeded(call.record, time.monotonic())
                self._finish(key)
        except InvalidRequest as error:
            message = self._server.without_secrets(str(error))
            self._emit(Failed(key, error.error_code, message, error.field))
            self._forget(key)
        self._send()

    async def _rest(self, call: Call, seconds: float) -> None:
        self._flying.discard(call)
        if seconds:
            self._resting.add(call)
            self._send()
            await asyncio.sleep(seconds)
            self._resting.discard(call)
        self._waiting.add_again(call)

    async def _judge(self, call: Call, trouble: Trouble, sent_at: float) -> float:
        """Seconds until the call's next try. Raises InvalidRequest if it has none."""
        if trouble.is_refusal:
            await self._judge_refusal(trouble)
            return 0
        now, record = time.monotonic(), call.record
        overflow = trouble.status >= 500 and trouble.of_context  # of KV memory that calls share
        crowded, self._troubled_at = overflow or self._troubled_at > sent_at, now
        if crowded and trouble.status:
            self._throttle.refused(now, 0, costly=overflow)
        was_alone, rationed = record.alone, trouble.status in (402, 429)
        if rationed:
            self._rations.refused(record, sent_at)
        if rationed or trouble.status == 503:
            if await self._is_full(trouble, first=not (record.failures or record.believed)):
                record.believed = True
                return 0
        elif not await self._health.recovered(trouble) and not (was_alone and not trouble.status):
            record.outages += not trouble.status
            return 0
        self._flying.discard(call)
        record.failures += 1
        # A call that hangs is not tried alone: all others would wait for its timeout.
        record.crowded = not (rationed or trouble.is_timeout)
        renews = trouble.status == 429
        sure = was_alone or trouble.is_timeout
        if rationed:
            sure = self._rations.is_hopeless(record, now, renews)
        no_route = trouble.status in (404, 405, 501) and not trouble.of_model
        if no_route or (sure and record.failures >= TRIES):
            self._starved = ""
            raise trouble.as_error()
        if rationed and record.failures >= TRIES and self._rations.none_pass:
            self._starve(trouble)
        return max(delay(record.failures), trouble.retry_after)

    async def _judge_refusal(self, refusal: Trouble) -> None:
        """It is the request's, unless a call with nothing wrong in it is refused alike."""
        troubles = [] if refusal.of_context else await self._health.probed()
        reasons = [each for each in troubles if each.is_refusal]
        if not troubles or (reasons and not any(map(refusal.is_like, reasons))):
            raise refusal.as_error()
        self._throttle.refused(time.monotonic(), troubles[0].retry_after)
        await self._health.recovered(refusal)

    async def _is_full(self, trouble: Trouble, first: bool) -> bool:
        """Whether a "not now" is meant for every call. If so, all of them wait."""
        now = time.monotonic()
        believed = first and 0 < trouble.retry_after <= _SHORT_PAUSE
        if not believed or self._rations.is_wary(now):
            if not await self._health.probed():
                self._rations.singled_out(now)
                return False
            self._rations.ran_short(now)
        self._throttle.refused(time.monotonic(), trouble.retry_after)
        if self._throttle.refusals >= TRIES:
            self._starve(trouble)
        if trouble.status != 429:
            await self._health.recovered(trouble, trouble.retry_after)
        return True

    def _starve(self, trouble: Trouble) -> None:
        if not self._starved:
            address = self._server.address
            logger.warning("the server at %s keeps answering %s; check its quota", address, trouble)
        self._starved = str(trouble)

    def _fit_to_server(self) -> None:
        # What waits inside the server is beyond the reach of priorities, so little should.
        slots = self._server.slots or self._concurrency
        self._throttle.most = min(slots + max(slots // 4, 2), self._concurrency)
        dialect = self._server.dialect
        path = f"{dialect.name} server at {self._server.address}"
        self.info = replace(self.info, path=path, chat=dialect.takes_chat)

    def _finish(self, key: int) -> None:
        parts = [call.part for call in self._calls.get(key, ())]
        if not parts or not all(part.done for part in parts):
            return
        if isinstance(parts[0], Pooling) and (outcome := parts[0].outcome):
            self._tokens.update(computed=outcome.prompt_tokens)
            self._emit(outcome)
        else:
            event = finished(parts)
            generated = sum(choice["completion_tokens"] for choice in event.choices)
            computed = event.prompt_tokens - event.cached_tokens + generated
            self._tokens.update(computed=computed, generated=generated)
            self._emit(event)
        del self._calls[key]

    def _forget(self, key: int) -> None:
        for call in self._calls.pop(key, ()):
            self._waiting.remove(call)
            self._flying.discard(call)
            self._resting.discard(call)
            if call.running:
                call.running.cancel()  # which closes its connection, and so stops the server


def _parts(task: Task) -> list[Part]:
    request = task.request
    if request.kind != "generate":
        return [Pooling(task)]
    if request.labels:
        return [LabelScores(task)]
    # A call for each variant: servers differ in whether they honour `n`, and up to what.
    variants = [Variant(task, index) for index in range(request.n)]
    return [*variants] if request.prompt_logprobs is None else [*variants, PromptScores(task)]


def _prompt_tokens(task: Task) -> int:
    """An estimate, for the tenants' shares."""
    request = task.request
    texts = [
        task.prefix_text,
        *(text for text in request.inputs.values() if isinstance(text, str)),
        *map(outline_of, request.messages or ()),
    ]
    characters = sum(len(text) for text in texts if text)
    return len(request.prompt_token_ids or ()) + characters // CHARACTERS_PER_TOKEN
