"""The routes of the Responses API."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.coalescer import Coalescer
from blockq.producer.gateway.exchange import Exchange, is_private, requests_of
from blockq.producer.gateway.guard import key_tenant, owner
from blockq.producer.gateway.router import LOOKUP, MODEL_CALL, Bound, Router
from blockq.producer.gateway.routes.conversations import Conversations, item_ids
from blockq.producer.gateway.streams import ResponseStream
from blockq.producer.gateway.visit import TINY_BYTES, Visit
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
from blockq.store.responses import Responses, ResponseWrite, StoredResponse, write_responses

T = TypeVar("T")

_FOLLOWER_COST = 256 << 10  # the pieces that it reads ahead of its caller
_POOLS_IN_REDIS = 8  # at least so many of a tenant's pools of responses fit its maxmemory
_ITEM_COST = 1024  # as it is stored, and as a message


def router(backend: Backend) -> Router:
    def write(writes: list[ResponseWrite]) -> list[bool]:
        return backend.retry(lambda: write_responses(backend.link, writes))

    routes, writing = Router(), Coalescer(backend.turns, write)
    one = RESPONSES + "/{response_id}"

    def route(name: str, bound: Bound, action: Callable[..., Response]) -> None:
        @routes.add(name, bound)
        async def handle(request: Request, **parts: str) -> Response:
            handler = _ResponseHandler(backend, writing, request, content := await request.body())
            try:
                return await Visit.current().prepare(partial(action, handler, **parts), content)
            except InvalidRequest as error:
                raise with_own_name(error) from None

    route(f"POST {RESPONSES}", MODEL_CALL, _ResponseHandler.create)
    route(f"POST {RESPONSES}/input_tokens", MODEL_CALL, _ResponseHandler.count_input_tokens)
    route(f"GET {one}", LOOKUP, _ResponseHandler.retrieve)
    route(f"DELETE {one}", LOOKUP, _ResponseHandler.delete)
    route(f"POST {one}/cancel", LOOKUP, _ResponseHandler.cancel)
    route(f"GET {one}/input_items", LOOKUP, _ResponseHandler.input_items)
    return routes


class _ResponseHandler:
    """Serves one call within `Visit.prepare`."""

    def __init__(
        self,
        backend: Backend,
        writing: Coalescer[ResponseWrite, bool],
        request: Request,
        content: bytes,
    ) -> None:
        self._backend, self._request, self._content = backend, request, content
        self._writing = writing
        self._store = Responses(backend.link, owner(request))
        self._stored, self._visit = Conversations(backend, self._store), Visit.current()

    def create(self) -> Response:
        stored, outgoing, private = self._new_response()
        if stored.background:
            return self._start_in_background(stored, outgoing)

        async def finish(result: Result) -> Json:
            done = msgspec.structs.replace(stored, model=self._stored.model(stored), result=result)
            if stored.settings["store"]:
                await self._keep_finished(done)
            return await self._convert(finished_response, self._stored.unfinished(done), result)

        async def whole(results: Sequence[Result]) -> Response:
            await self._backend.model_name()
            return await self._convert(json_response, await finish(results[0]))

        if not outgoing.request.stream:
            return Exchange(self._backend, [outgoing], whole, private)
        stream = ResponseStream(self._backend, self._stored.unfinished(stored), finish)
        return Exchange(self._backend, [outgoing], stream, private)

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

        return Exchange(self._backend, requests, whole)

    def retrieve(self, response_id: str) -> Response:
        stored, query = self._find(response_id), self._request.query_params
        if query.get("stream", "").lower() != "true":
            return json_response(self._stored.described(stored))
        if not stored.background:
            raise bad_field("stream", "needs a response that was created with 'background'")
        after = query.get("starting_after")
        skipped = whole_number("starting_after", after, 0, 2**31) + 1 if after else 0
        self._visit.expect(_FOLLOWER_COST + stored.result_bytes)
        return self._follow(stored, skipped)

    def cancel(self, response_id: str) -> Response:
        if not (stored := self._find(response_id)).background:
            raise InvalidRequest(
                "only a response that was created with 'background' can be cancelled"
            )
        self._cancel(stored)  # which is safe to repeat in a heavy turn
        return json_response(self._stored.described(stored))

    def delete(self, response_id: str) -> Response:
        if (stored := self._find(response_id)).background:
            self._cancel(stored)
        self._backend.core.sender.forget([stored.request_id])
        self._backend.retry(lambda: self._store.delete(stored))
        return json_response({"id": stored.id, "object": "response", "deleted": True})

    def input_items(self, response_id: str) -> Response:
        items = self._find(response_id).items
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
            self._backend.send_here([outgoing])
        except BlockqError:
            with suppress(BlockqError):
                self._store.delete(stored)
            raise
        if outgoing.request.stream:
            return self._follow(stored, 0)
        return json_response(self._stored.unfinished(stored) | {"status": "queued"})

    def _follow(self, stored: StoredResponse, skipped: int) -> Response:
        async def finish(result: Result) -> Json:
            return await self._convert(finished_response, self._stored.unfinished(stored), result)

        stream = ResponseStream(self._backend, self._stored.unfinished(stored), finish, skipped)
        return Exchange(self._backend, stored.request_id, stream)

    def _cancel(self, stored: StoredResponse) -> None:
        """To cancel an id that the queue does not know would search all its inboxes."""
        if self._stored.progress(stored) in ("waiting", "running"):
            self._backend.core.sender.cancel(stored.request_id)

    def _find(self, response_id: str) -> StoredResponse:
        if stored := self._stored.find(response_id):
            return stored
        raise not_found("response", response_id)

    async def _convert(self, make: Callable[..., T], *given: object) -> T:
        """Of the call, and of its result."""
        visit = self._visit
        return await visit.convert(partial(make, *given), visit.given + visit.received)

    async def _keep_finished(self, stored: StoredResponse) -> None:
        size = self._visit.given + self._visit.received
        if size > TINY_BYTES:
            await self._visit.run(partial(self._keep, stored), size)
        else:
            await self._writing.add(self._store.keeping(stored, self._most_bytes()))

    def _keep(self, stored: StoredResponse) -> bool:
        return self._backend.retry(lambda: self._store.keep(stored, self._most_bytes()))

    def _most_bytes(self) -> int:
        most_bytes = int(self._backend.settings.max_responses_mb * 2**20)
        redis_bytes = self._backend.redis_bytes
        return min(most_bytes, redis_bytes // _POOLS_IN_REDIS) if redis_bytes else most_bytes
