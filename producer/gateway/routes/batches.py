"""OpenAI's Batch API. The work itself is done by `blockq jobs`."""

import re
import time
from contextlib import suppress
from typing import Annotated, get_args

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.guard import key_tenant, owner
from blockq.producer.gateway.router import LOOKUP, SURVEY, Router
from blockq.producer.gateway.routes.files import find_file, lifetime, tenants_quota, within_quota
from blockq.producer.gateway.wire import Refusal, json_response, not_found, page
from blockq.producer.openai.batch import batch_endpoint
from blockq.producer.openai.calls import Json, parse_json
from blockq.protocol.errors import BlockqError, Code, InvalidRequest, bad_field, shown
from blockq.protocol.fields import Priority
from blockq.protocol.request import check_text
from blockq.store import leases
from blockq.store.batch_api import catalog
from blockq.store.batch_api.batches import Batches
from blockq.store.batch_api.listed import enlist
from blockq.store.batch_api.record import BATCH_PREFIX, Batch, BatchStatus, Output

MOST_UNFINISHED = 2000  # a status reads the record of each

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": catalog.DAY}
_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class _Creation(msgspec.Struct, forbid_unknown_fields=True):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None
    output_expires_after: Json | None = None
    priority: Priority = "bulk"


def router(backend: Backend) -> Router:
    routes, batches = Router(), Batches(backend.link)

    async def find(request: Request, batch_id: str) -> Batch:
        batch = await backend.call(lambda: batches.get(batch_id))
        if not batch or batch.tenant != owner(request):
            raise not_found("batch", batch_id)
        return batch

    async def tell_the_list(batch: Batch) -> None:
        with suppress(BlockqError):  # the batch is safe, and its runner does this too
            await backend.call(lambda: enlist(backend.link, batch))

    @routes.add("POST /v1/batches", LOOKUP)
    async def create(request: Request) -> Response:
        batch = await _new_batch(backend, request)
        if not await within_quota(backend, lambda: batches.create(batch)):
            raise not_found("file", batch.input.id)
        await tell_the_list(batch)
        return json_response(_described(batch))

    @routes.add("GET /v1/batches", SURVEY)
    async def list_batches(request: Request) -> Response:
        def read() -> Json:
            found = batches.of(owner(request), request.query_params.get("after"))
            return page(request, map(_described, found), 20, 100)

        return json_response(await backend.call(read))

    @routes.add("GET /v1/batches/{batch_id}", LOOKUP)
    async def retrieve(request: Request, batch_id: str) -> Response:
        return json_response(_described(await find(request, batch_id)))

    @routes.add("POST /v1/batches/{batch_id}/cancel", LOOKUP)
    async def cancel(request: Request, batch_id: str) -> Response:
        found = await find(request, batch_id)
        batch = await backend.call(lambda: batches.cancel(batch_id)) or found
        if batch.status not in ("cancelling", "cancelled"):
            message = f"a batch that is {batch.status} cannot be cancelled"
            raise Refusal(409, Code.INVALID_REQUEST, message)
        await tell_the_list(batch)
        return json_response(_described(batch))

    return routes


async def _new_batch(backend: Backend, request: Request) -> Batch:
    try:
        given = msgspec.convert(parse_json(await request.body()), _Creation)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequest(f"the body is not valid: {str(error)[:300]}") from None
    check_text("input_file_id", given.input_file_id)
    check_text("metadata", "".join(map("".join, (given.metadata or {}).items())))
    endpoint = batch_endpoint("endpoint", given.endpoint, code=Code.UNSUPPORTED)
    window, keep = _window(given.completion_window), catalog.KEEP_SECONDS
    if (expiry := given.output_expires_after) is not None:
        keep = lifetime("output_expires_after", expiry.get("anchor"), expiry.get("seconds"))
    file = await find_file(backend, request, given.input_file_id)
    if file.purpose != "batch":
        raise bad_field("input_file_id", "must be a file whose purpose is 'batch'")
    if await backend.call(lambda: leases.offered(backend.link, owner(request))) >= MOST_UNFINISHED:
        message = f"a tenant may have {MOST_UNFINISHED} unfinished batches and jobs: wait for some"
        raise Refusal(413, "quota_exceeded", f"{message} to end, or put more rows into each")
    now, tenant = int(time.time()), key_tenant(request)
    return Batch(
        id=catalog.new_id(BATCH_PREFIX),
        tenant=owner(request),
        endpoint=endpoint,
        input=file,
        completion_window=given.completion_window,
        created_at=now,
        expires_at=now + window,
        output_seconds=keep,
        metadata=given.metadata,
        defaults=backend.request_defaults(given.priority),
        forced={"tenant": tenant} if tenant else {},
        quota=await tenants_quota(backend, request),
        model=backend.catalog.default_name or None,
    )


def _window(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,8})([smhd])", text)
    if found and 0 < (seconds := int(found[1]) * _UNITS[found[2]]) <= catalog.KEEP_SECONDS:
        return seconds
    raise bad_field(
        "completion_window", f"is {shown(text)}; give '24h', or another time up to '30d'"
    )


def _described(batch: Batch) -> Json:
    def published(output: Output) -> str | None:
        return output.file_id if batch.ended and output.rows else None

    later = [status for status in get_args(BatchStatus) if status != "validating"]
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "input_file_id": batch.input.id,
        "completion_window": batch.completion_window,
        "status": batch.status,
        "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
        "output_file_id": published(batch.output),
        "error_file_id": published(batch.error_output),
        "created_at": batch.created_at,
        "expires_at": batch.expires_at,
        **{f"{status}_at": batch.times.get(status) for status in later},
        "request_counts": {
            "total": batch.total,
            "completed": batch.completed,
            "failed": batch.failed,
        },
        "usage": {
            "input_tokens": batch.prompt_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.prompt_tokens + batch.completion_tokens,
        },
        "metadata": batch.metadata,
    }
