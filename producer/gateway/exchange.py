"""A call's way through the queue: its requests go in, and its answer goes out as they finish."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.call_ticket import CallTicket
from blockq.producer.gateway.streams import EventStream
from blockq.producer.gateway.visit import Visit
from blockq.producer.gateway.wire import Refusal, error_response
from blockq.producer.openai.calls import Call, check_expansion
from blockq.producer.openai.tenants import within_tenant
from blockq.producer.sdk.core import succeeded
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol.cost import result_bytes
from blockq.protocol.errors import BlockqError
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
        requests.append(outgoing := Outgoing.of(within_tenant(fields, tenant), caller))
        if index == 0 and "model" in fields:
            backend.check_model(requests[0].request)
        if index == 0 and (several or call.echo):
            most_bytes = int(settings.max_body_mb * 2**20)
            visit.expect_copies(*check_expansion(call, outgoing.request, most_bytes))
        visit.expect(len(outgoing.packed) + result_bytes(outgoing.request, len(outgoing.packed)))
    return requests


def send_all(backend: Backend, requests: Sequence[Outgoing]) -> list[CallTicket]:
    """If the queue refuses one, the others are cancelled."""
    # Unlike the SDK, say soon that Redis is away: the caller holds a connection, and will retry.
    backend.retry(backend.link.touch)
    refusals = backend.core.sender.send(requests)
    if refusal := next(filter(None, refusals), None):
        backend.cancel([one for one, no in zip(requests, refusals, strict=True) if not no])
        raise refusal
    watcher = backend.bulk_watcher if len(requests) > _MANY_REQUESTS else backend.core.watcher
    return [CallTicket(backend.core.sender, watcher, one.id, one) for one in requests]


Whole = Callable[[Sequence[Result]], Awaitable[Response]]


class Exchange(Response):
    """The answer to a call. However it ends, the requests that its tickets have sent end too."""

    def __init__(
        self,
        backend: Backend,
        tickets: list[CallTicket],
        answer: EventStream | Whole,
        private: bool = False,
    ) -> None:
        self._private = private  # see `is_private`
        self._backend, self._tickets, self._answer = backend, tickets, answer
        self.background = None  # FastAPI looks at this

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._answer
        if isinstance(answer, EventStream):
            work = answer.start(send, self._tickets)
        else:
            work = [asyncio.ensure_future(_await_result(ticket)) for ticket in self._tickets]
        try:
            if not await self._finished(work, Visit.current().gone):
                return
            results = [ticket.result for ticket in self._tickets if ticket.result]
            if isinstance(answer, EventStream):
                await answer.write(await answer.ending(results), last=True)
                return
            response = await answer(results)
        except ClientDisconnect:
            return
        except (BlockqError, asyncio.CancelledError) as cause:
            # Only the server cancels this task, and it does nothing more with it.
            stopped = Refusal(503, "unavailable", _STOPPING)
            error = (cause if isinstance(cause, BlockqError) else stopped).with_traceback(None)
            if isinstance(answer, EventStream) and answer.started:
                await answer.write(answer.failure(error), last=True)
                return
            response = error_response(error)
        finally:
            self._give_up(work)
        await response(scope, receive, send)

    async def _finished(self, work: list[asyncio.Task[None]], gone: asyncio.Future[Any]) -> bool:
        """False if the client has gone. Raises the first failure."""
        started = time.monotonic()
        together: asyncio.Future[Any] = work[0] if len(work) == 1 else asyncio.gather(*work)
        together.add_done_callback(lambda done: done.cancelled() or done.exception())
        first = self._tickets[0].outgoing
        while not together.done():
            if gone.done():
                return False
            seconds = self._backend.patience(started, first.request if first else None)
            await asyncio.wait([together, gone], timeout=seconds, return_when="FIRST_COMPLETED")
        together.result()
        return True

    def _give_up(self, tasks: list[asyncio.Task[None]]) -> None:
        for task in tasks:
            task.cancel()
        if unfinished := [t.outgoing for t in self._tickets if t.outgoing and not t.result]:
            self._backend.cancel_soon(unfinished)
        first = self._tickets[0].outgoing
        # Vectors and scores come by the thousand each second.
        pooled = first and first.request.kind != "generate"
        if self._private and (pooled or Visit.current().received > _KEPT_BYTES):
            self._backend.forget_soon([ticket.id for ticket in self._tickets if ticket.result])


async def _await_result(ticket: CallTicket) -> None:
    succeeded(await ticket.wait_async())
