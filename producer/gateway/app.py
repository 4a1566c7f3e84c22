"""Puts the routes together."""

import time

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.dashboard import routes as dashboard
from blockq.producer.gateway.door import Door
from blockq.producer.gateway.guard import Guard
from blockq.producer.gateway.router import LOOKUP, Bound, Router, RouteTable
from blockq.producer.gateway.routes import batches, files, inference, responses
from blockq.producer.gateway.wire import json_response
from blockq.producer.openai.calls import Json
from blockq.settings.http import listed


def build_app(backend: Backend) -> ASGIApp:
    door = Door(RouteTable(routers(backend)), backend.settings, backend.turns)
    guarded = Guard(door, backend.settings)
    if origins := listed(backend.settings.allowed_origins):
        return CORSMiddleware(guarded, origins, allow_methods=["*"], allow_headers=["*"])
    return guarded


def routers(backend: Backend) -> list[Router]:
    modules = inference, responses, files, batches, dashboard
    return [_about(backend), *(module.router(backend) for module in modules)]


def _about(backend: Backend) -> Router:
    routes, started = Router(), int(time.time())

    def described(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "blockq"}

    @routes.add("GET HEAD /health", Bound(at_once=4))
    async def health(_: Request) -> Response:
        """A gateway with no worker is still of use: it takes files and batches."""
        await backend.look()
        counts = {"workers": backend.workers, "aggregators": backend.aggregators}
        if not backend.reachable:
            return json_response({"status": "unavailable", **counts}, 503)
        well = all(counts.values()) and not backend.unserved
        if backend.loading:
            counts["loading_workers"] = backend.loading
        return json_response({"status": "ok" if well else "degraded", **counts})

    @routes.add("GET /v1/models", LOOKUP)
    async def list_models(_: Request) -> Response:
        await backend.call(backend.refresh)
        names = [*backend.catalog.names, *backend.catalog.aliases]
        return json_response({"object": "list", "data": list(map(described, names))})

    @routes.add("GET /v1/models/{name:path}", LOOKUP)
    async def retrieve_model(_: Request, name: str) -> Response:
        await backend.call(backend.refresh)
        backend.catalog.check_name(name)
        return json_response(described(name))

    return routes
