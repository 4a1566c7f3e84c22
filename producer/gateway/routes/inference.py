"""The routes of completions, chat, embeddings and reranking."""

import os
from collections.abc import Sequence
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.exchange import Exchange, Whole, is_private, requests_of
from blockq.producer.gateway.guard import key_tenant
from blockq.producer.gateway.router import MODEL_CALL, Router
from blockq.producer.gateway.streams import ChunkStream
from blockq.producer.gateway.visit import Visit
from blockq.producer.gateway.wire import json_response
from blockq.producer.openai.calls import (
    CHAT,
    COMPLETIONS,
    RERANK,
    Call,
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


def router(backend: Backend) -> Router:
    async def answer(endpoint: str, request: Request) -> Response:
        content, tenant = await request.body(), key_tenant(request)
        parse = _embed_or_rerank if endpoint in PARSERS else _generate
        work = partial(parse, backend, endpoint, content, tenant)
        return await Visit.current().prepare(work, content)

    routes = Router()
    for endpoint in (COMPLETIONS, CHAT, *PARSERS):
        for path in (endpoint, *_OTHER_PATHS.get(endpoint, ())):
            routes.add(f"POST {path}", MODEL_CALL)(partial(answer, endpoint))
    return routes


def _generate(backend: Backend, endpoint: str, content: bytes, tenant: str | None) -> Exchange:
    call = parse_call(endpoint, parse_json(content))
    reply_id = _reply_id(call, "chatcmpl-" if endpoint == CHAT else "cmpl-")
    requests = requests_of(backend, call, reply_id, tenant)

    whole = _whole(backend, call, requests[0], reply_id)
    answer = ChunkStream(backend, call, reply_id) if requests[0].request.stream else whole
    return Exchange(backend, requests, answer, is_private(call))


def _embed_or_rerank(
    backend: Backend, endpoint: str, content: bytes, tenant: str | None
) -> Exchange:
    call = PARSERS[endpoint](parse_json(content))
    reply_id = _reply_id(call, "pool-")
    priority: Priority = "normal" if len(call.requests) > _INTERACTIVE_TEXTS else "interactive"
    requests = requests_of(backend, call, reply_id, tenant, priority)
    whole = _whole(backend, call, requests[0], reply_id)
    return Exchange(backend, requests, whole, is_private(call))


def _whole(backend: Backend, call: Call, first: Outgoing, reply_id: str) -> Whole:
    make, visit = pooled_reply if call.endpoint in PARSERS else reply, Visit.current()
    repeated = visit.given if call.echo or "documents" in call.settings else 0

    async def whole(results: Sequence[Result]) -> Response:
        model = await backend.model_name(first.request)
        return await visit.convert(
            lambda: json_response(make(call, results, model, reply_id)), repeated + visit.received
        )

    return whole


def _reply_id(call: Call, prefix: str) -> str:
    if "id" in call.requests[0]:
        return Outgoing.of({"prompt": "-", "id": call.requests[0]["id"]}).id
    return prefix + os.urandom(12).hex()
