"""/metrics and the dashboard. The gateway mounts them behind its own guard."""

import html
from functools import partial
from importlib.resources import files
from string import Template
from typing import Literal, TypeVar

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import Response

from blockq.monitor.jobs import NoSuchJob, find_job
from blockq.monitor.metrics import render_metrics
from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.dashboard.panels import dashboard_state, dead_letter_excerpts
from blockq.producer.gateway.router import LOOKUP, SURVEY, Router
from blockq.producer.gateway.wire import json_response
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.fields import Priority
from blockq.store.jobs import controls
from blockq.store.link import Link
from blockq.store.queue.dead import retry as retry_letter

T = TypeVar("T")

_SWITCHES = {"pause": controls.pause, "resume": controls.resume, "cancel": controls.cancel}
_STATIC = files(__package__) / "static"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Should a user's text ever reach the page as markup, the browser still runs none of it.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_LOGIN = (
    "This gateway needs one of its API keys. Reload the page to log in: "
    "type any name, and the key as the password."
)


class _Retry(msgspec.Struct):
    id: str


class _JobControl(msgspec.Struct):
    id: str
    action: Literal["pause", "resume", "cancel", "priority"]
    priority: Priority = "bulk"


def router(backend: Backend) -> Router:
    routes, link = Router(), backend.link

    @routes.add("GET /metrics", SURVEY)
    async def metrics(request: Request) -> Response:
        content = await backend.work(partial(render_metrics, link, request.state.viewer))
        return Response(content, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @routes.add("GET /dashboard/state", SURVEY)
    async def state(request: Request) -> Response:
        found = await backend.work(partial(dashboard_state, link, request.state.viewer))
        return json_response(found, headers=_HEADERS)

    @routes.add("GET /dashboard/dead", SURVEY)
    async def dead(request: Request) -> Response:
        found = await backend.call(partial(dead_letter_excerpts, link, request.state.viewer))
        return json_response(found, headers=_HEADERS)

    @routes.add("POST /dashboard/retry", SURVEY)
    async def retry(request: Request) -> Response:
        chosen = (await _body(request, _Retry)).id
        retried = await backend.call(partial(retry_letter, link, chosen, request.state.viewer))
        return json_response({"retried": retried}, headers=_HEADERS)

    @routes.add("POST /dashboard/job", SURVEY)
    async def steer(request: Request) -> Response:
        control = await _body(request, _JobControl)
        await backend.call(partial(_steer, link, control, request.state.viewer))
        return json_response({}, headers=_HEADERS)

    for asset in _STATIC.iterdir():
        if kind := _TYPES.get(asset.name.rpartition(".")[2]):
            path = "/" if asset.name == "index.html" else f"/dashboard/{asset.name}"
            routes.add(f"GET HEAD {path}", LOOKUP)(partial(_serve, asset.read_bytes(), kind))
    return routes


def refusal_page(status: int, message: str) -> Response:
    """For a browser that the gateway's guard turns away. It can load no other file."""
    title, text = ("Login refused", _LOGIN) if status == 401 else ("Refused", message)
    page = (_STATIC / "refused.template").read_text()
    content = Template(page).substitute(title=title, text=html.escape(text))
    policy = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
    return Response(content, status, _HEADERS | {"Content-Security-Policy": policy}, "text/html")


async def _body(request: Request, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.body(), type=shape)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"the body is not valid: {error}") from None


def _steer(link: Link, control: _JobControl, tenant: str | None) -> None:
    try:
        job = find_job(link, control.id, tenant)
        if control.action == "priority":
            controls.set_priority(link, job, control.priority)
        else:
            _SWITCHES[control.action](link, job)
    except (NoSuchJob, controls.JobHasEnded) as error:
        raise InvalidRequest(str(error)) from None


async def _serve(content: bytes, kind: str, _: Request) -> Response:
    return Response(content, media_type=kind, headers=_HEADERS)
