"""Puts the routes together."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import APIRouter, FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.bounds import Door
from blockq.producer.gateway.dashboard import routes as dashboard
from blockq.producer.gateway.guard import Guard
from blockq.producer.gateway.routes import batches, files, inference, responses
from blockq.producer.gateway.wire import EXPECTED, Refusal, error_response, json_response
from blockq.producer.openai.calls import Json
from blockq.protocol.errors import Code, shown
from blockq.settings.http import listed


def build_app(backend: Backend) -> ASGIApp:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await backend.look()
        loops = asyncio.gather(backend.keep_looking(), backend.keep_reporting())
        yield
        loops.cancel()
        with suppress(asyncio.CancelledError):
            await loops

    async def answer(_: Request, error: Exception) -> Response:
        return error_response(error)

    async def unknown(request: Request, _: Exception) -> Response:
        message = f"{request.method} {shown(request.url.path)} is not supported"
        return error_response(Refusal(404, Code.NOT_FOUND, message))

    # No pages of API docs: they load their scripts from another site.
    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, answer)
    app.add_exception_handler(404, unknown)
    for router in routers(backend):
        app.include_router(router)

    guarded = Guard(Door(app, backend.settings, backend.turns), backend.settings)
    if origins := listed(backend.settings.allowed_origins):
        return CORSMiddleware(guarded, origins, allow_methods=["*"], allow_headers=["*"])
    return guarded


def routers(backend: Backend) -> list[APIRouter]:
    makers = [inference.router, responses.router, _about, files.router, batches.router]
    return [*(make(backend) for make in makers), dashboard.router(backend.link)]


def _about(backend: Backend) -> APIRouter:
    routes, started = APIRouter(), int(time.time())

    def described(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "blockq"}

    @routes.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        """A gateway with no worker is still of use: it takes files and batches."""
        await backend.look()
        counts = {"workers": backend.workers, "aggregators": backend.aggregators}
        if not backend.reachable:
            return json_response({"status": "unavailable", **counts}, 503)
        well = all(counts.values()) and not backend.unserved
        return json_response({"status": "ok" if well else "degraded", **counts})

    @routes.get("/v1/models")
    async def list_models() -> Response:
        await backend.call(backend.refresh)
        names = [*backend.catalog.names, *backend.catalog.aliases]
        return json_response({"object": "list", "data": list(map(described, names))})

    @routes.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        await backend.call(backend.refresh)
        backend.catalog.check_name(name)
        return json_response(described(name))

    return routes
