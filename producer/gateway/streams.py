"""Answers in server-sent events: the chunks of a completion or a chat, and a response's events."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from functools import partial

from starlette.types import Send

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.call_ticket import CallTicket
from blockq.producer.gateway.visit import Visit
from blockq.producer.gateway.wire import explain
from blockq.producer.openai.calls import CHAT, Call, Json
from blockq.producer.openai.replies import (
    characters,
    echoed,
    extras,
    finish_reason,
    logprobs,
    usage,
)
from blockq.producer.openai.response_events import ResponseEvents
from blockq.producer.sdk.core import succeeded
from blockq.protocol.request import Request
from blockq.protocol.result import Piece, PromptLogprob, Result, TokenLogprob, variants
from blockq.protocol.values import json_line

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_DONE = b"data: [DONE]\n\n"


class EventStream(ABC):
    """Its headers wait for its first event, so that an early failure gets its status."""

    started = False

    def start(self, send: Send, tickets: Sequence[CallTicket]) -> list[Coroutine[None, None, None]]:
        """The work for each of the call's prompts."""
        self._send, self._visit = send, Visit.current()
        return [self._follow(*pair) for pair in enumerate(tickets)]

    async def write(self, events: bytes, last: bool = False) -> None:
        if not self.started:
            self.started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    @abstractmethod
    async def _follow(self, position: int, ticket: CallTicket) -> None:
        """Pass on the pieces of the call's prompt number `position`."""

    @abstractmethod
    async def ending(self, results: Sequence[Result]) -> bytes:
        """The last events."""

    @abstractmethod
    def failure(self, error: Exception) -> bytes:
        """The last events, after a failure."""


class ChunkStream(EventStream):
    def __init__(self, backend: Backend, call: Call, reply_id: str) -> None:
        self._backend, self._call = backend, call
        self._chat = call.endpoint == CHAT
        self._envelope: Json = {
            "id": reply_id,
            "object": "chat.completion.chunk" if self._chat else "text_completion",
            "created": int(time.time()),
        }
        if call.include_usage:
            self._envelope["usage"] = None
        self._offsets: dict[int, int] = {}  # for each choice that has begun, its tokens' length
        self._tool_calls = Counter[int]()  # how many each choice has made

    async def _follow(self, position: int, ticket: CallTicket) -> None:
        assert ticket.outgoing
        request = ticket.outgoing.request
        first = position * request.n
        if self._call.echo and request.prompt_logprobs is not None:
            succeeded(await ticket.wait_async())  # what comes first is only in the result
        async for pieces in ticket.pieces_async(None):
            if filled := [p for p in pieces if p.text or p.logprobs or p.reasoning or p.tool_calls]:
                opens = any(first + piece.index not in self._offsets for piece in filled)
                choices = partial(self._of_pieces, position, first, filled, ticket.result)
                await self._write_choices(request, choices, ticket.latest_bytes, opens)
        assert ticket.result
        choices = partial(self._of_result, position, first, succeeded(ticket.result))
        await self._write_choices(request, choices, ticket.latest_bytes, opens=True)

    def _of_pieces(
        self, position: int, first: int, pieces: list[Piece], result: Result | None
    ) -> Iterator[Json]:
        for piece in pieces:
            yield from self._opening(position, first + piece.index, result)
            yield self._carrying(first + piece.index, piece)

    def _of_result(self, position: int, first: int, result: Result) -> Iterator[Json]:
        for variant in variants(result):
            index = first + variant["index"]
            yield from self._opening(position, index, result)
            last = self._carrying(index, Piece("")) | extras(self._call, result, variant)
            yield last | {"finish_reason": finish_reason(variant["finish_reason"])}

    async def ending(self, results: Sequence[Result]) -> bytes:
        totals = self._envelope | {"choices": [], "usage": usage(results)}
        return (_event(totals) if self._call.include_usage else b"") + _DONE

    def failure(self, error: Exception) -> bytes:
        return _event(explain(error)[1]) + _DONE

    def _opening(self, position: int, index: int, result: Result | None) -> list[Json]:
        """What opens a choice, unless it has begun."""
        if index in self._offsets:
            return []
        self._offsets[index] = 0
        if self._chat:
            return [self._choice(index, {"delta": {"role": "assistant", "content": ""}})]
        if not self._call.echo:
            return []
        text, tokens = echoed(self._call.requests[position], result)
        return [self._choice(index, {"text": text}, tokens)]

    def _carrying(self, index: int, piece: Piece) -> Json:
        if not self._chat:
            return self._choice(index, {"text": piece.text}, piece.logprobs)
        numbered = enumerate(piece.tool_calls, self._tool_calls[index])
        self._tool_calls[index] += len(piece.tool_calls)
        parts = {
            "reasoning": piece.reasoning,
            "content": piece.text,
            "tool_calls": [{"index": number, **call} for number, call in numbered],
        }
        delta = {name: part for name, part in parts.items() if part}
        return self._choice(index, {"delta": delta}, piece.logprobs)

    def _choice(
        self,
        index: int,
        content: Json,
        tokens: Sequence[TokenLogprob | PromptLogprob] | None = None,
    ) -> Json:
        scored = logprobs(self._call.endpoint, tokens or None, self._offsets[index])
        self._offsets[index] += sum(map(characters, tokens or ()))
        return {"index": index, **content, "logprobs": scored, "finish_reason": None}

    async def _write_choices(
        self, request: Request, choices: Callable[[], Iterator[Json]], size: int, opens: bool
    ) -> None:
        def events() -> bytes:
            return b"".join(_event(self._envelope | {"choices": [one]}) for one in choices())

        if not self.started:
            self._envelope["model"] = await self._backend.model_name(request)
        if opens and self._call.echo:
            size += self._visit.given + self._visit.received
        await self.write(await self._visit.convert(events, size))


class ResponseStream(EventStream):
    """`finish` makes the last form of the response. The reader has had `skipped` events before."""

    def __init__(
        self,
        backend: Backend,
        unfinished: Json,
        finish: Callable[[Result], Awaitable[Json]],
        skipped: int = 0,
    ) -> None:
        self._backend, self._unfinished = backend, unfinished
        self._finish, self._skipped = finish, skipped
        self._events = ResponseEvents(unfinished)

    async def _follow(self, position: int, ticket: CallTicket) -> None:
        background = self._unfinished["background"]
        if background:  # the caller needs its id now, to come back later
            await self.write(await self._opening())
        async for pieces in ticket.pieces_async(None):
            if pieces:
                opening = await self._opening()
                events = partial(self._of_pieces, pieces)
                await self.write(opening + await self._visit.convert(events, ticket.latest_bytes))
        assert ticket.result
        if not background:
            succeeded(ticket.result)

    async def ending(self, results: Sequence[Result]) -> bytes:
        opening, response = await self._opening(), await self._finish(results[0])
        return await self._visit.convert(
            lambda: opening + self._encoded(self._events.closing(response)),
            self._visit.given + self._visit.received,
        )

    def failure(self, error: Exception) -> bytes:
        body = explain(error)[1]  # OpenAI's client raises for an event that holds `error`
        return _named_event(self._events.event("error", **body["error"], **body))

    async def _opening(self) -> bytes:
        self._unfinished["model"] = self._unfinished["model"] or await self._backend.model_name()
        if not (events := self._events.opening()):
            return b""
        return await self._visit.convert(partial(self._encoded, events), self._visit.given)

    def _of_pieces(self, pieces: list[Piece]) -> bytes:
        return self._encoded([event for piece in pieces for event in self._events.of_piece(piece)])

    def _encoded(self, events: list[Json]) -> bytes:
        return b"".join(_named_event(e) for e in events if e["sequence_number"] >= self._skipped)


def _named_event(event: Json) -> bytes:
    return b"event: %s\ndata: %s\n" % (event["type"].encode(), json_line(event))


def _event(data: Json) -> bytes:
    return b"data: " + json_line(data) + b"\n"
