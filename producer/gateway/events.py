"""A streamed completion or chat."""

import time
from collections import Counter
from collections.abc import Sequence

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.exchange import EventStream, Outlet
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
from blockq.producer.sdk.core import succeeded
from blockq.producer.sdk.ticket import Ticket
from blockq.protocol.errors import BlockqError
from blockq.protocol.request import Request
from blockq.protocol.result import Piece, PromptLogprob, Result, TokenLogprob, variants
from blockq.protocol.values import json_line

_DONE = b"data: [DONE]\n\n"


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

    async def follow(self, outlet: Outlet, position: int, ticket: Ticket) -> None:
        assert ticket.outgoing
        request = ticket.outgoing.request
        first = position * request.n
        if self._call.echo and request.prompt_logprobs is not None:
            succeeded(await ticket.wait_async())  # what comes first is only in the result
        async for pieces in ticket.pieces_async(None):
            choices = []
            for piece in pieces:
                if piece.text or piece.logprobs or piece.reasoning or piece.tool_calls:
                    choices += self._opening(position, first + piece.index, ticket.result)
                    choices.append(self._carrying(first + piece.index, piece))
            if choices:
                await self._write(outlet, request, choices)
        assert ticket.result
        result, choices = succeeded(ticket.result), []
        for variant in variants(result):
            index = first + variant["index"]
            choices += self._opening(position, index, result)
            last = self._carrying(index, Piece("")) | extras(self._call, result, variant)
            choices.append(last | {"finish_reason": finish_reason(variant["finish_reason"])})
        await self._write(outlet, request, choices)

    async def ending(self, results: Sequence[Result]) -> bytes:
        totals = self._envelope | {"choices": [], "usage": usage(results)}
        return (_event(totals) if self._call.include_usage else b"") + _DONE

    def failure(self, error: BlockqError) -> bytes:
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

    async def _write(self, outlet: Outlet, request: Request, choices: list[Json]) -> None:
        if not outlet.started:
            self._envelope["model"] = await self._backend.model_name(request)
        await outlet.write(b"".join(_event(self._envelope | {"choices": [c]}) for c in choices))


def _event(data: Json) -> bytes:
    return b"data: " + json_line(data) + b"\n"
