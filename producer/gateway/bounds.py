"""Every route's bound, and the door at which a call is held to it.

A new route needs a line in `BOUNDS`. Its work goes through its `Visit`, or else it sets `at_once`.
"""

import re
from typing import Literal, NamedTuple

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from blockq.producer.gateway.guard import DEFAULT_TENANT
from blockq.producer.gateway.turns import WAITING_CALLS, Allowance, Turns
from blockq.producer.gateway.visit import Visit
from blockq.producer.gateway.wire import Refusal, error_response
from blockq.protocol.errors import Code
from blockq.settings.http import GatewaySettings

SMALL_BYTES = 64 << 10  # also what an upload holds besides its file


class Bound(NamedTuple):
    """Only a small body may be parsed on the event loop. A file is never held whole."""

    body: Literal["small", "json", "file"] = "small"  # 64 KiB, --max-body-mb or --max-file-mb
    at_once: int | None = None  # calls of one tenant; its others wait


_CALL = Bound("json")  # `Visit.prepare` finds out its cost
_LOOKUP = Bound()  # of one record, which is small or is weighed before it is read
_SURVEY = Bound(at_once=2)  # of many records, up to a number that the route sets

BOUNDS = {
    "POST /v1/completions": _CALL,
    "POST /v1/chat/completions": _CALL,
    "POST /v1/embeddings": _CALL,
    "POST /v1/rerank": _CALL,
    "POST /v2/rerank": _CALL,
    "POST /rerank": _CALL,
    "POST /v1/responses": _CALL,
    "POST /v1/responses/input_tokens": _CALL,
    "GET /v1/responses/{response_id}": _LOOKUP,
    "DELETE /v1/responses/{response_id}": _LOOKUP,
    "POST /v1/responses/{response_id}/cancel": _LOOKUP,
    "GET /v1/responses/{response_id}/input_items": _LOOKUP,
    "POST /v1/files": Bound("file", at_once=32),
    "GET /v1/files": _SURVEY,
    "GET /v1/files/{file_id}": _LOOKUP,
    "DELETE /v1/files/{file_id}": _LOOKUP,
    "GET /v1/files/{file_id}/content": Bound(at_once=32),
    "POST /v1/batches": _LOOKUP,
    "GET /v1/batches": _SURVEY,
    "GET /v1/batches/{batch_id}": _LOOKUP,
    "POST /v1/batches/{batch_id}/cancel": _LOOKUP,
    "GET /v1/models": _LOOKUP,
    "GET /v1/models/{name:path}": _LOOKUP,
    "GET /health": Bound(at_once=4),
    "GET /metrics": _SURVEY,
    "GET /": _LOOKUP,
    "GET /dashboard/{asset}": _LOOKUP,  # its scripts, styles and pictures
    "GET /dashboard/state": _SURVEY,
    "GET /dashboard/dead": _SURVEY,
    "POST /dashboard/retry": _SURVEY,
    "POST /dashboard/job": _SURVEY,
}


def _pattern(route: str) -> re.Pattern[str]:
    route = route.replace("{asset}", r"[\w-]+\.(?:js|css|svg)")
    return re.compile(re.sub(r"{\w+}", "[^/]+", re.sub(r"{\w+:path}", ".*", route)))


_PATTERNS = {route: _pattern(route) for route in BOUNDS if "{" in route}


def route_of(method: str, path: str) -> str | None:
    """Its name in `BOUNDS`."""
    called = f"{'GET' if method == 'HEAD' else method} {path}"
    if called in BOUNDS:
        return called
    return next((route for route, like in _PATTERNS.items() if like.fullmatch(called)), None)


class Door:
    def __init__(self, app: ASGIApp, settings: GatewaySettings, turns: Turns) -> None:
        self._app, self._settings, self._turns = app, settings, turns
        self._places = {
            route: Allowance(bound.at_once, most_waiting=WAITING_CALLS)
            for route, bound in BOUNDS.items()
            if bound.at_once
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        route, headers = route_of(scope["method"], scope["path"]), dict(scope["headers"])
        body = BOUNDS[route].body if route else "small"
        most, words = self._limit(body)
        chunked, length = b"transfer-encoding" in headers, int(headers.get(b"content-length", 0))
        size, admitted = 0, False

        async def admit(coming: int) -> None:
            nonlocal admitted
            if coming > most:
                raise Refusal(413, Code.TOO_LARGE, f"the body is over the limit of {words}")
            if body == "json" and coming > SMALL_BYTES and not admitted:
                admitted = True
                await visit.hold(self._turns.bodies, most if chunked else length)

        async def counting() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            await admit(size)
            return message

        tenant = scope.get("state", {}).get("tenant") or DEFAULT_TENANT
        with Visit(self._turns, tenant, counting, chunked or length > 0) as visit:
            try:
                await admit(length if route else 0)  # a wrong path is the better news
                if route in self._places:
                    await visit.hold(self._places[route], 1)
            except (Refusal, ClientDisconnect) as refusal:
                return await error_response(refusal)(scope, receive, send)
            return await self._app(scope, visit.receive, _draining(send))

    def _limit(self, body: str) -> tuple[int, str]:
        """In bytes, and in words."""
        if body == "file":
            megabytes = self._settings.max_file_mb
            return int(megabytes * 2**20) + SMALL_BYTES, f"{megabytes:g} MiB (--max-file-mb)"
        most = int((megabytes := self._settings.max_body_mb) * 2**20)
        if body == "small" and most > SMALL_BYTES:
            return SMALL_BYTES, f"{SMALL_BYTES} bytes for this route"
        return most, f"{megabytes:g} MiB (--max-body-mb)"


def _draining(send: Send) -> Send:
    """The server waits for a slow reader only before it writes. So long, a reply stays charged."""

    async def sending(message: Message) -> None:
        if len(message.get("body", b"")) > SMALL_BYTES and not message.get("more_body"):
            await send({**message, "more_body": True})
            message = {"type": "http.response.body"}
        await send(message)

    return sending
