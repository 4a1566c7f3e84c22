"""The routes of the Responses API."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.call_ticket import CallTicket
from blockq.producer.gateway.exchange import Exchange, is_private, requests_of, send_all
from blockq.producer.gateway.guard import key_tenant, owner
from blockq.producer.gateway.routes.conversations import Conversations, item_ids
from blockq.producer.gateway.streams import ResponseStream
from blockq.producer.gateway.visit import Visit
from blockq.producer.gateway.wire import (
    Refusal,
    json_response,
    newest_first,
    not_found,
    page,
    whole_number,
)
from blockq.producer.openai.calls import RESPONSES, Call, Json, given_fields, parse_json
from blockq.producer.openai.responses import (
    finished_response,
    parse_response_call,
    with_own_name,
)
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol.cost import result_bytes
from blockq.protocol.errors import BlockqError, InvalidRequest, bad_field, shown, unsupported
from blockq.protocol.fields import DEFAULT_TTL, Priority, with_trait
from blockq.protocol.result import Result
from blockq.store.batch_api.catalog import new_id
from blockq.store.responses import Responses, StoredResponse

T = TypeVar("T")

_FOLLOWER_COST = 256 << 10  # the pieces that it reads ahead of its caller
_POOLS_IN_REDIS = 8  # at least so many of a tenant's pools of responses fit its maxmemory
_ITEM_COST = 1024  # as it is stored, and as a message


def router(backend: Backend) -> APIRouter:
    routes = APIRouter()
    one = RESPONSES + "/{response_id}"

    def route(method: str, path: str, action: Callable[["_ResponseHandler"], Response]) -> None:
        async def handle(request: Request) -> Response:
            handler = _ResponseHandler(backend, request, content := await request.body())
            try:
                return await Visit.current().prepare(partial(action, handler), content)
            except InvalidRequest as error:
                raise with_own_name(error) from None

        routes.add_api_route(path, handle, methods=[method])

    route("POST", RESPONSES, _ResponseHandler.create)
    route("POST", f"{RESPONSES}/input_tokens", _ResponseHandler.count_input_tokens)
    route("GET", one, _ResponseHandler.retrieve)
    route("DELETE", one, _ResponseHandler.delete)
    route("POST", f"{one}/cancel", _ResponseHandler.cancel)
    route("GET", f"{one}/input_items", _ResponseHandler.input_items)
    return routes


class _ResponseHandler:
    """Serves one call within `Visit.prepare`, on a thread that may wait for Redis."""

    def __init__(self, backend: Backend, request: Request, content: bytes) -> None:
        self._backend, self._request, self._content = backend, request, content
        self._store = Responses(backend.link, owner(request))
        self._stored, self._visit = Conversations(backend, self._store), Visit.current()

    def create(self) -> Response:
        stored, outgoing, private = self._new_response()
        if stored.background:
            return self._start_in_background(stored, outgoing)

        async def finish(result: Result) -> Json:
            done = msgspec.structs.replace(stored, model=self._stored.model(stored), result=result)
            if stored.settings["store"]:
                size = self._visit.given + self._visit.received
                await self._visit.run(partial(self._keep, done), size)
            return await self._convert(finished_response, self._stored.unfinished(done), result)

        async def whole(results: Sequence[Result]) -> Response:
            await self._backend.model_name()
            return await self._convert(json_response, await finish(results[0]))

        tickets = send_all(self._backend, [outgoing])
        if not outgoing.request.stream:
            return Exchange(self._backend, tickets, whole, private)
        stream = ResponseStream(self._backend, self._stored.unfinished(stored), finish)
        return Exchange(self._backend, tickets, stream, private)

    def count_input_tokens(self) -> Response:
        """Only a worker knows what its template and its images make of a chat, so it runs it."""
        call = self._parse(request_id := new_id("count_"))
        if "webhook" in call.requests[0]:
            raise unsupported("webhook", " when tokens are counted")
        call.requests[0] |= dict.fromkeys(with_trait("within_max_tokens"))
        call.requests[0] |= {"max_tokens": 1, "stream": False}
        call.settings["background"] = False
        requests = requests_of(self._backend, call, request_id, key_tenant(self._request))

        async def whole(results: Sequence[Result]) -> Response:
            count = results[0].prompt_tokens
            return json_response({"object": "response.input_tokens", "input_tokens": count})

        return Exchange(self._backend, send_all(self._backend, requests), whole)

    def retrieve(self) -> Response:
        stored, query = self._find(), self._request.query_params
        if query.get("stream", "").lower() != "true":
            return json_response(self._stored.described(stored))
        if not stored.background:
            raise bad_field("stream", "needs a response that was created with 'background'")
        after = query.get("starting_after")
        skipped = whole_number("starting_after", after, 0, 2**31) + 1 if after else 0
        self._visit.expect(_FOLLOWER_COST + stored.result_bytes)
        return self._follow(stored, skipped)

    def cancel(self) -> Response:
        if not (stored := self._find()).background:
            raise InvalidRequest(
                "only a response that was created with 'background' can be cancelled"
            )
        self._cancel(stored)  # which is safe to repeat in a heavy turn
        return json_response(self._stored.described(stored))

    def delete(self) -> Response:
        if (stored := self._find()).background:
            self._cancel(stored)
        self._backend.core.sender.forget([stored.request_id])
        self._backend.retry(lambda: self._store.delete(stored))
        return json_response({"id": stored.id, "object": "response", "deleted": True})

    def input_items(self) -> Response:
        items = self._find().items
        if newest_first(self._request):
            items = items[::-1]
        if after := self._request.query_params.get("after"):
            later = (at for at, item_id in enumerate(item_ids(items), 1) if item_id == after)
            items = items[next(later, len(items)) :]
        listed = map(msgspec.json.decode, items)
        return json_response(page(self._request, listed, 20, 100))

    def _parse(self, response_id: str) -> Call:
        body = given_fields(parse_json(self._content))
        if "id" in body:
            raise unsupported("id", f" by {RESPONSES}")
        previous = "previous_response_id"
        earlier = self._stored.up_to(body[previous]) if previous in body else []
        call = parse_response_call(body, response_id, earlier, self._stored.items)
        self._visit.expect(_ITEM_COST * len(call.items))
        return call

    def _new_response(self) -> tuple[StoredResponse, Outgoing, bool]:
        call = self._parse(response_id := new_id("resp_"))
        if call.settings["background"] and not call.settings["store"]:
            raise bad_field("background", "needs 'store' to be true")
        priority: Priority = "normal" if call.settings["background"] else "interactive"
        tenant, now = key_tenant(self._request), int(time.time())
        (outgoing,) = requests_of(self._backend, call, response_id, tenant, priority)
        stored = StoredResponse(
            id=response_id,
            request_id=outgoing.id,
            created_at=now,
            expires_at=now + DEFAULT_TTL,
            model=self._backend.catalog.answering(outgoing.request),
            settings=call.settings,
            items=[msgspec.Raw(msgspec.json.encode(item)) for item in call.items],
            result_bytes=result_bytes(outgoing.request, len(outgoing.packed)),
        )
        return stored, outgoing, is_private(call)

    def _start_in_background(self, stored: StoredResponse, outgoing: Outgoing) -> Response:
        if not self._keep(stored):
            message = (
                f"the background responses of tenant {shown(owner(self._request))} are at the "
                "limit of --max-responses-mb, or of an eighth of Redis's memory: "
                "delete those that you have read"
            )
            raise Refusal(413, "quota_exceeded", message)
        try:
            send_all(self._backend, [outgoing])
        except BlockqError:
            with suppress(BlockqError):
                self._store.delete(stored)
            raise
        if outgoing.request.stream:
            return self._follow(stored, 0)
        return json_response(self._stored.unfinished(stored) | {"status": "queued"})

    def _follow(self, stored: StoredResponse, skipped: int) -> Response:
        """The ticket has not sent the request, so a disconnect leaves it running."""

        async def finish(result: Result) -> Json:
            return await self._convert(finished_response, self._stored.unfinished(stored), result)

        core = self._backend.core
        ticket = CallTicket(core.sender, core.watcher, stored.request_id)
        stream = ResponseStream(self._backend, self._stored.unfinished(stored), finish, skipped)
        return Exchange(self._backend, [ticket], stream)

    def _cancel(self, stored: StoredResponse) -> None:
        """To cancel an id that the queue does not know would search all its inboxes."""
        if self._stored.progress(stored) in ("waiting", "running"):
            self._backend.core.sender.cancel(stored.request_id)

    def _find(self) -> StoredResponse:
        response_id = self._request.path_params["response_id"]
        if stored := self._stored.find(response_id):
            return stored
        raise not_found("response", response_id)

    async def _convert(self, make: Callable[..., T], *given: object) -> T:
        """Of the call, and of its result."""
        visit = self._visit
        return await visit.convert(partial(make, *given), visit.given + visit.received)

    def _keep(self, stored: StoredResponse) -> bool:
        most_bytes = int(self._backend.settings.max_responses_mb * 2**20)
        if redis_bytes := self._backend.redis_bytes:
            most_bytes = min(most_bytes, redis_bytes // _POOLS_IN_REDIS)
        return self._backend.retry(lambda: self._store.keep(stored, most_bytes))
