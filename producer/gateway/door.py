"""Takes a call to its route, and holds it to that route's bound."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from blockq.producer.gateway.guard import DEFAULT_TENANT
from blockq.producer.gateway.router import RouteTable
from blockq.producer.gateway.turns import WAITING_CALLS, Allowance, Turns
from blockq.producer.gateway.visit import Visit
from blockq.producer.gateway.wire import Refusal, error_response
from blockq.protocol.errors import Code
from blockq.settings.http import GatewaySettings

SMALL_BYTES = 64 << 10  # also what an upload holds besides its file


class Door:
    def __init__(self, table: RouteTable, settings: GatewaySettings, turns: Turns) -> None:
        self._table, self._settings, self._turns = table, settings, turns
        self._limits = {route.bound.body: self._limit(route.bound.body) for route in table.routes}
        self._places = {
            route: Allowance(route.bound.at_once, most_waiting=WAITING_CALLS)
            for route in table.routes
            if route.bound.at_once
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["state"]
        with Visit(self._turns, state.get("tenant") or DEFAULT_TENANT, state["gone"]) as visit:
            try:
                response = await self._answer(visit, scope, receive)
            except Exception as error:
                response = error_response(error)
            await response(scope, receive, _draining(send))

    async def _answer(self, visit: Visit, scope: Scope, receive: Receive) -> Response:
        route, parts = self._table.find(scope["method"], scope["path"])
        (most, words), headers = self._limits[route.bound.body], dict(scope["headers"])
        chunked, length = b"transfer-encoding" in headers, int(headers.get(b"content-length", 0))
        size, admitted = 0, False

        async def admit(coming: int) -> None:
            nonlocal admitted
            if coming > most:
                raise Refusal(413, Code.TOO_LARGE, f"the body is over the limit of {words}")
            if route.bound.body == "json" and coming > SMALL_BYTES and not admitted:
                admitted = True
                await visit.hold(self._turns.bodies, most if chunked else length)

        async def counting() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            await admit(size)
            return message

        await admit(length)
        if route.bound.at_once:
            await visit.hold(self._places[route], 1)
        return await route.handle(Request(scope, counting), **parts)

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
