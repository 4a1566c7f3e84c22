"""The routes of completions and chat."""

import asyncio
import os
from collections.abc import Sequence

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.events import ChunkStream
from blockq.producer.gateway.exchange import Exchange, identify, requests_of, send_all
from blockq.producer.gateway.guard import key_tenant
from blockq.producer.openai.calls import CHAT, COMPLETIONS, Json, parse_call, parse_json
from blockq.producer.openai.replies import reply
from blockq.protocol.result import Result


def router(backend: Backend) -> APIRouter:
    routes = APIRouter()
    for endpoint in (COMPLETIONS, CHAT):

        async def complete(request: Request, endpoint: str = endpoint) -> Response:
            content, tenant = await request.body(), key_tenant(request)
            return await asyncio.to_thread(_submit, backend, endpoint, content, tenant)

        routes.add_route(endpoint, complete, ["POST"])
    return routes


def _submit(backend: Backend, endpoint: str, content: bytes, tenant: str | None) -> Exchange:
    call = parse_call(endpoint, parse_json(content))
    random_id = ("chatcmpl-" if endpoint == CHAT else "cmpl-") + os.urandom(12).hex()
    reply_id, defaults, caller = identify(call, random_id)
    requests = requests_of(backend, call, reply_id, tenant, defaults, caller)

    async def whole(results: Sequence[Result]) -> Json:
        return reply(call, results, await backend.model_name(requests[0].request), reply_id)

    answer = ChunkStream(backend, call, reply_id) if requests[0].request.stream else whole
    return Exchange(backend, send_all(backend, requests), answer)
