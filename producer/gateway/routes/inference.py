"""The routes of completions, chat, embeddings and reranking."""

import asyncio
import os
from collections.abc import Sequence

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.exchange import Exchange, is_private, requests_of, send_all
from blockq.producer.gateway.guard import key_tenant
from blockq.producer.gateway.streams import ChunkStream
from blockq.producer.openai.calls import (
    CHAT,
    COMPLETIONS,
    RERANK,
    Call,
    Json,
    parse_call,
    parse_json,
)
from blockq.producer.openai.embeddings import PARSERS, pooled_reply
from blockq.producer.openai.replies import reply
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol.fields import Priority
from blockq.protocol.result import Result

_INTERACTIVE_TEXTS = 128  # a larger call is a corpus, which a user's query should overtake
_OTHER_PATHS = {RERANK: ("/v2/rerank", "/rerank")}  # of Cohere's newer client, and of vLLM's


def router(backend: Backend) -> APIRouter:
    routes = APIRouter()
    for endpoint in (COMPLETIONS, CHAT, *PARSERS):

        async def answer(request: Request, endpoint: str = endpoint) -> Response:
            content, tenant = await request.body(), key_tenant(request)
            submit = _embed_or_rerank if endpoint in PARSERS else _generate
            return await asyncio.to_thread(submit, backend, endpoint, content, tenant)

        for path in (endpoint, *_OTHER_PATHS.get(endpoint, ())):
            routes.add_route(path, answer, ["POST"])
    return routes


def _generate(backend: Backend, endpoint: str, content: bytes, tenant: str | None) -> Exchange:
    call = parse_call(endpoint, parse_json(content))
    reply_id = _reply_id(call, "chatcmpl-" if endpoint == CHAT else "cmpl-")
    requests = requests_of(backend, call, reply_id, tenant)

    async def whole(results: Sequence[Result]) -> Json:
        return reply(call, results, await backend.model_name(requests[0].request), reply_id)

    answer = ChunkStream(backend, call, reply_id) if requests[0].request.stream else whole
    return Exchange(backend, send_all(backend, requests), answer)


def _embed_or_rerank(
    backend: Backend, endpoint: str, content: bytes, tenant: str | None
) -> Exchange:
    call = PARSERS[endpoint](parse_json(content))
    reply_id = _reply_id(call, "pool-")
    priority: Priority = "normal" if len(call.requests) > _INTERACTIVE_TEXTS else "interactive"
    requests = requests_of(backend, call, reply_id, tenant, priority)

    async def whole(results: Sequence[Result]) -> Json:
        if is_private(call):  # vectors are large, and come by the thousand each second
            backend.forget_soon([outgoing.id for outgoing in requests])
        model = await backend.model_name(requests[0].request)
        return await asyncio.to_thread(pooled_reply, call, results, model, reply_id)

    return Exchange(backend, send_all(backend, requests), whole)


def _reply_id(call: Call, prefix: str) -> str:
    if "id" in call.requests[0]:
        return Outgoing.of({"prompt": "-", "id": call.requests[0]["id"]}).id
    return prefix + os.urandom(12).hex()
