"""The routes of embeddings and reranking."""

import asyncio
import os
from collections.abc import Sequence

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.exchange import Exchange, identify, requests_of, send_all
from blockq.producer.gateway.guard import key_tenant
from blockq.producer.openai.calls import RERANK, Json, parse_json
from blockq.producer.openai.embeddings import PARSERS, pooled_reply
from blockq.protocol.result import Result

_INTERACTIVE_TEXTS = 128  # a larger call is a corpus, which a user's query should overtake
_OTHER_PATHS = {RERANK: ("/v2/rerank", "/rerank")}  # of Cohere's newer client, and of vLLM's


def router(backend: Backend) -> APIRouter:
    routes = APIRouter()
    for endpoint in PARSERS:

        async def answer(request: Request, endpoint: str = endpoint) -> Response:
            content, tenant = await request.body(), key_tenant(request)
            return await asyncio.to_thread(_submit, backend, endpoint, content, tenant)

        for path in (endpoint, *_OTHER_PATHS.get(endpoint, ())):
            routes.add_route(path, answer, ["POST"])
    return routes


def _submit(backend: Backend, endpoint: str, content: bytes, tenant: str | None) -> Exchange:
    call = PARSERS[endpoint](parse_json(content))
    reply_id, defaults, caller = identify(call, "pool-" + os.urandom(12).hex())
    private = bool(defaults)
    if len(call.requests) > _INTERACTIVE_TEXTS:
        defaults["priority"] = "normal"
    requests = requests_of(backend, call, reply_id, tenant, defaults, caller)

    async def whole(results: Sequence[Result]) -> Json:
        if private:  # vectors are large, and come by the thousand each second
            backend.forget_soon([outgoing.id for outgoing in requests])
        model = await backend.model_name(requests[0].request)
        return await asyncio.to_thread(pooled_reply, call, results, model, reply_id)

    return Exchange(backend, send_all(backend, requests), whole)
