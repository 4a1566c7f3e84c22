"""A streamed response of the Responses API."""

from collections.abc import Awaitable, Callable, Sequence

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.exchange import EventStream, Outlet
from blockq.producer.gateway.wire import explain
from blockq.producer.openai.calls import Json
from blockq.producer.openai.response_events import ResponseEvents
from blockq.producer.sdk.core import succeeded
from blockq.producer.sdk.ticket import Ticket
from blockq.protocol.errors import BlockqError
from blockq.protocol.result import Result
from blockq.protocol.values import json_line


class ResponseStream(EventStream):
    """`finish` makes the last form of the response. The reader has had `skipped` events before."""

    def __init__(
        self,
        backend: Backend,
        unfinished: Json,
        finish: Callable[[Result], Awaitable[Json]],
        skipped: int,
    ) -> None:
        self._backend, self._unfinished = backend, unfinished
        self._finish, self._skipped = finish, skipped
        self._events = ResponseEvents(unfinished)

    async def follow(self, outlet: Outlet, position: int, ticket: Ticket) -> None:
        background = self._unfinished["background"]
        if background:  # the caller needs its id now, to come back later
            await outlet.write(await self._opening())
        async for pieces in ticket.pieces_async(None):
            if pieces:
                opening = await self._opening()
                events = [event for piece in pieces for event in self._events.of_piece(piece)]
                await outlet.write(opening + self._encoded(events))
        assert ticket.result
        if not background:
            succeeded(ticket.result)

    async def ending(self, results: Sequence[Result]) -> bytes:
        opening = await self._opening()
        return opening + self._encoded(self._events.closing(await self._finish(results[0])))

    def failure(self, error: BlockqError) -> bytes:
        body = explain(error)[1]  # OpenAI's client raises for an event that holds `error`
        return _encoded(self._events.event("error", **body["error"], **body))

    async def _opening(self) -> bytes:
        self._unfinished["model"] = self._unfinished["model"] or await self._backend.model_name()
        return self._encoded(self._events.opening())

    def _encoded(self, events: list[Json]) -> bytes:
        return b"".join(_encoded(e) for e in events if e["sequence_number"] >= self._skipped)


def _encoded(event: Json) -> bytes:
    return b"event: %s\ndata: %s\n" % (event["type"].encode(), json_line(event))
