"""A call's way through the queue: its requests go in, and its answer goes out as they finish."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.call_ticket import CallTicket
from blockq.producer.gateway.streams import EventStream
from blockq.producer.gateway.visit import Visit
from blockq.producer.gateway.wire import Refusal, error_response
from blockq.producer.openai.calls import Call, Json, check_expansion
from blockq.producer.openai.tenants import within_tenant
from blockq.producer.sdk.core import succeeded
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol import codec
from blockq.protocol.cost import result_bytes
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.fields import Priority, over_defaults
from blockq.protocol.result import Result

_PRIVATE_TTL = 600
_KEPT_BYTES = 256 << 10  # of a private call's results. Larger ones go once they are delivered
_REQUEST_COST = 16 << 10  # of its ticket, its task and its watch
_MANY_REQUESTS = 64
_STOPPING = "the gateway is stopping, and has given up the call; send it again"


def is_private(call: Call) -> bool:
    """Whether nobody but the call itself is going to ask for its results."""
    background = call.settings.get("background")
    return not background and call.requests[0].keys().isdisjoint(("id", "webhook"))


def requests_of(
    backend: Backend,
    call: Call,
    reply_id: str,
    tenant: str | None,
    priority: Priority = "interactive",
) -> list[Outgoing]:
    """Within `Visit.prepare`. Raises InvalidRequest."""
    settings, several, visit = backend.settings, len(call.requests) > 1, Visit.current()
    visit.expect(_REQUEST_COST * len(call.requests))
    defaults = backend.request_defaults(priority)
    if is_private(call):
        defaults["ttl"] = _PRIVATE_TTL
    caller = os.urandom(8).hex() if "id" in call.requests[0] else ""  # others may choose it too
    base = f"{tenant}/{reply_id}" if tenant else reply_id
    requests: list[Outgoing] = []
    for index, given in enumerate(call.requests):
        fields = over_defaults(given, defaults) | {"id": f"{base}-{index}" if several else base}
        requests.append(outgoing := _outgoing(within_tenant(fields, tenant), caller))
        if index == 0 and "model" in fields:
            backend.check_model(requests[0].request)
        if index == 0 and (several or call.echo):
            most_bytes = int(settings.max_body_mb * 2**20)
            visit.expect_copies(*check_expansion(call, outgoing.request, most_bytes))
        visit.expect(len(outgoing.packed) + result_bytes(outgoing.request, len(outgoing.packed)))
    return requests


def _outgoing(fields: Json, caller: str) -> Outgoing:
    """Small calls differ mostly in their texts, and the reader of inboxes checks the rest once."""
    if Visit.current().is_tiny:
        with suppress(InvalidRequest, OverflowError, UnicodeError, RecursionError):  # named below
            request = codec.decode_entry([codec.PACKED_FIELD, msgspec.msgpack.encode(fields)])
            return Outgoing(fields["id"], request, codec.encode_entry(request), caller)
    return Outgoing.of(fields, caller)


Whole = Callable[[Sequence[Result]], Awaitable[Response]]


class Exchange(Response):
    """The answer to a call. It sends the requests, and however it ends, they end too.

    Given only an id, it follows a request that has been sent, and leaves it running.
    """

    def __init__(
        self,
        backend: Backend,
        requests: Sequence[Outgoing] | str,
        answer: EventStream | Whole,
        private: bool = False,
    ) -> None:
        self._private = private  # see `is_private`
        self._backend, self._requests, self._answer = backend, requests, answer
        self._tickets: list[CallTicket] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answered(send)
        except asyncio.CancelledError:  # only the server does that, and nothing more with this task
            response = await self._failed(Refusal(503, "unavailable", _STOPPING))
        except Exception as error:
            response = await self._failed(error)
            error.__traceback__ = None  # which would keep the call in a cycle
        finally:
            self._give_up()
        if response:
            await response(scope, receive, send)

    async def _answered(self, send: Send) -> Response | None:
        """None for a stream, which has written itself."""
        answer, self._tickets = self._answer, await self._send()
        if not isinstance(answer, EventStream):
            return await answer(await self._results(list(map(_await_result, self._tickets))))
        results = await self._results(answer.start(send, self._tickets))
        await answer.write(await answer.ending(results), last=True)
        return None

    async def _failed(self, error: Exception) -> Response | None:
        if isinstance(self._answer, EventStream) and self._answer.started:
            await self._answer.write(self._answer.failure(error), last=True)
            return None
        return error_response(error)

    async def _send(self) -> list[CallTicket]:
        backend, requests, core = self._backend, self._requests, self._backend.core
        if isinstance(requests, str):
            return [CallTicket(core.sender, core.watcher, requests)]
        await backend.send(requests)
        watcher = backend.bulk_watcher if len(requests) > _MANY_REQUESTS else core.watcher
        return [CallTicket(core.sender, watcher, one.id, one) for one in requests]

    async def _results(self, waits: list[Coroutine[None, None, None]]) -> list[Result]:
        """Raises the first failure, or ClientDisconnect."""
        first = self._tickets[0].outgoing
        request = first.request if first else None
        patience = partial(self._backend.patience, time.monotonic(), request)
        with _Watchdog(Visit.current().gone, patience):
            await (waits[0] if len(waits) == 1 else _all(waits))
        return [ticket.result for ticket in self._tickets if ticket.result]

    def _give_up(self) -> None:
        if not self._tickets:
            return
        if unfinished := [t.outgoing for t in self._tickets if t.outgoing and not t.result]:
            self._backend.cancel_soon(unfinished)
        first = self._tickets[0].outgoing
        # Vectors and scores come by the thousand each second.
        pooled = first and first.request.kind != "generate"
        if self._private and (pooled or Visit.current().received > _KEPT_BYTES):
            self._backend.forget_soon([ticket.id for ticket in self._tickets if ticket.result])


class _Watchdog:
    """Ends the wait inside it once the caller has gone, or `patience` raises.

    That gives the seconds until it is asked again. A task that watched would cost each call more.
    """

    def __init__(self, gone: asyncio.Future[None], patience: Callable[[], float]) -> None:
        self._gone, self._patience, self._task = gone, patience, asyncio.current_task()
        self._cause: Exception | None = None

    def __enter__(self) -> None:
        self._gone.add_done_callback(self._on_gone)
        self._ask()

    def __exit__(self, *_: object) -> None:
        self._gone.remove_done_callback(self._on_gone)
        self._timer.cancel()
        self._task = None
        if self._cause:
            try:
                raise self._cause from None
            finally:
                self._cause = None  # or it would keep the call in a cycle

    def _ask(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            self._timer: asyncio.Handle = loop.call_later(self._patience(), self._ask)
        except Refusal as refusal:
            self._timer = loop.call_soon(self._interrupt, refusal.with_traceback(None))

    def _on_gone(self, _: object) -> None:
        self._interrupt(ClientDisconnect())

    def _interrupt(self, cause: Exception) -> None:
        if self._task and not self._cause:
            self._cause = cause
            self._task.cancel()


async def _all(waits: list[Coroutine[None, None, None]]) -> None:
    tasks = list(map(asyncio.create_task, waits))
    try:
        await asyncio.gather(*tasks)
    finally:
        while tasks:
            tasks.pop().cancel()


async def _await_result(ticket: CallTicket) -> None:
    succeeded(await ticket.wait_async())
