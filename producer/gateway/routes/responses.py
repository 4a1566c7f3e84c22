"""The routes of the Responses API."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import dropwhile

import msgspec
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.exchange import Exchange, requests_of, send_all
from blockq.producer.gateway.guard import key_tenant, owner
from blockq.producer.gateway.streams import ResponseStream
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
    unfinished_response,
    with_own_name,
)
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol.errors import BlockqError, Code, InvalidRequest, bad_field, shown, unsupported
from blockq.protocol.fields import DEFAULT_TTL, Priority, with_trait
from blockq.protocol.request import check_text
from blockq.protocol.result import Result, error_result
from blockq.store.batch_api.catalog import new_id
from blockq.store.queue import results
from blockq.store.responses import Responses, StoredResponse

_GONE = "the result has expired, or Redis has lost the request"


def router(backend: Backend) -> APIRouter:
    routes = APIRouter()
    one = RESPONSES + "/{response_id}"

    def route(method: str, path: str, action: Callable[["_ResponseHandler"], Response]) -> None:
        async def handle(request: Request) -> Response:
            handler = _ResponseHandler(backend, request, await request.body())
            try:
                return await asyncio.to_thread(action, handler)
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
    """Serves one call, on a thread that may wait for Redis."""

    def __init__(self, backend: Backend, request: Request, content: bytes) -> None:
        self._backend, self._request, self._content = backend, request, content
        self._store = Responses(backend.link, owner(request))

    def create(self) -> Response:
        stored, outgoing = self._new_response()
        if stored.background:
            return self._start_in_background(stored, outgoing)

        async def finish(result: Result) -> Json:
            done = msgspec.structs.replace(stored, model=self._model(stored), result=result)
            if stored.settings["store"]:
                await asyncio.to_thread(self._keep, done)
            return finished_response(self._unfinished(done), result)

        async def whole(results: Sequence[Result]) -> Json:
            await self._backend.model_name()
            return await finish(results[0])

        tickets = send_all(self._backend, [outgoing])
        if not outgoing.request.stream:
            return Exchange(self._backend, tickets, whole)
        stream = ResponseStream(self._backend, self._unfinished(stored), finish)
        return Exchange(self._backend, tickets, stream)

    def count_input_tokens(self) -> Response:
        """Only a worker knows what its template and its images make of a chat, so it runs it."""
        call = self._parse(request_id := new_id("count_"))
        if "webhook" in call.requests[0]:
            raise unsupported("webhook", " when tokens are counted")
        call.requests[0] |= dict.fromkeys(with_trait("within_max_tokens"))
        call.requests[0] |= {"max_tokens": 1, "stream": False}
        call.settings["background"] = False
        requests = requests_of(self._backend, call, request_id, key_tenant(self._request))

        async def whole(results: Sequence[Result]) -> Json:
            return {"object": "response.input_tokens", "input_tokens": results[0].prompt_tokens}

        return Exchange(self._backend, send_all(self._backend, requests), whole)

    def retrieve(self) -> Response:
        stored, query = self._find(), self._request.query_params
        if query.get("stream", "").lower() != "true":
            return json_response(self._described(stored))
        if not stored.background:
            raise bad_field("stream", "needs a response that was created with 'background'")
        after = query.get("starting_after")
        skipped = whole_number("starting_after", after, 0, 2**31) + 1 if after else 0
        return self._follow(stored, skipped)

    def cancel(self) -> Response:
        if not (stored := self._find()).background:
            raise InvalidRequest(
                "only a response that was created with 'background' can be cancelled"
            )
        self._backend.core.sender.cancel(stored.request_id)
        return json_response(self._described(stored))

    def delete(self) -> Response:
        stored, sender = self._find(), self._backend.core.sender
        if stored.background:
            sender.cancel(stored.request_id)
        sender.forget([stored.request_id])
        self._backend.retry(lambda: self._store.delete(stored))
        return json_response({"id": stored.id, "object": "response", "deleted": True})

    def input_items(self) -> Response:
        items = self._find().items
        if newest_first(self._request):
            items = items[::-1]
        if after := self._request.query_params.get("after"):
            items = list(dropwhile(lambda item: item["id"] != after, items))[1:]
        return json_response(page(self._request, items, 20, 100))

    def _parse(self, response_id: str) -> Call:
        body = given_fields(parse_json(self._content))
        if "id" in body:
            raise unsupported("id", f" by {RESPONSES}")
        return parse_response_call(body, response_id, self._conversation(body), cache(self._items))

    def _new_response(self) -> tuple[StoredResponse, Outgoing]:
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
            items=call.items,
        )
        return stored, outgoing

    def _conversation(self, body: Json) -> list[Json]:
        """The items up to the end of the previous response."""
        field = "previous_response_id"
        if field not in body:
            return []
        check_text(field, previous_id := body[field])
        if not (previous := self._backend.retry(lambda: self._store.get(previous_id))):
            problem = f"is {shown(previous_id)}, which is not stored, or no longer"
            raise bad_field(field, problem, "previous_response_not_found")
        described = self._described(previous)
        if described["status"] not in ("completed", "incomplete"):
            raise bad_field(field, f"names a response that is {described['status']}")
        return [*previous.items, *described["output"]]

    def _items(self, response_id: str) -> list[Json]:
        stored = self._backend.retry(lambda: self._store.get(response_id))
        return [*stored.items, *self._described(stored)["output"]] if stored else []

    def _start_in_background(self, stored: StoredResponse, outgoing: Outgoing) -> Response:
        if not self._keep(stored):
            message = (
                f"the background responses of tenant {shown(owner(self._request))} are at the "
                "limit of --max-responses-mb: delete those that you have read"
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
        return json_response(self._unfinished(stored) | {"status": "queued"})

    def _follow(self, stored: StoredResponse, skipped: int) -> Response:
        """The ticket has not sent the request, so a disconnect leaves it running."""

        async def finish(result: Result) -> Json:
            return finished_response(self._unfinished(stored), result)

        ticket = self._backend.core.ticket(stored.request_id)
        stream = ResponseStream(self._backend, self._unfinished(stored), finish, skipped)
        return Exchange(self._backend, [ticket], stream)

    def _find(self) -> StoredResponse:
        response_id = self._request.path_params["response_id"]
        if stored := self._backend.retry(lambda: self._store.get(response_id)):
            return stored
        raise not_found("response", response_id)

    def _keep(self, stored: StoredResponse) -> bool:
        most_bytes = int(self._backend.settings.max_responses_mb * 2**20)
        return self._backend.retry(lambda: self._store.keep(stored, most_bytes))

    def _described(self, stored: StoredResponse) -> Json:
        unfinished, result, link = self._unfinished(stored), stored.result, self._backend.link
        if not result:
            progress = self._backend.retry(lambda: results.progress(link, stored.request_id))
            if progress in ("waiting", "running"):
                return unfinished | {"status": "queued"} if progress == "waiting" else unfinished
            (result,) = self._backend.core.sender.results([stored.request_id])
        return finished_response(
            unfinished, result or error_result(stored.id, Code.NOT_FOUND, _GONE)
        )

    def _unfinished(self, stored: StoredResponse) -> Json:
        model = self._model(stored)
        return unfinished_response(stored.id, stored.created_at, model, stored.settings)

    def _model(self, stored: StoredResponse) -> str:
        """No worker may have come when it was created."""
        return stored.model or self._backend.catalog.default_name
