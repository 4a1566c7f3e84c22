"""OpenAI's Files API."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.guard import owner
from blockq.producer.gateway.router import LOOKUP, SURVEY, Bound, Router
from blockq.producer.gateway.routes.upload import Upload
from blockq.producer.gateway.wire import (
    Refusal,
    json_response,
    newest_first,
    not_found,
    page,
    whole_number,
)
from blockq.producer.openai.calls import Json
from blockq.protocol.errors import BlockqError, Code, bad_field, shown
from blockq.protocol.request import unknown_field
from blockq.store.batch_api import catalog
from blockq.store.batch_api.adoption import open_account
from blockq.store.batch_api.files import ID_PREFIX, File, Files
from blockq.store.batch_api.quota import quota_for
from blockq.store.batch_api.transaction import OverQuota, Quota

_CHUNKS_PER_READ = 8
_CHUNKS_PER_CHARGE = 16  # an upload's charge lapses unless it is renewed
_FORM_BYTES = 64 << 10  # of a body that are not its file, at most

T = TypeVar("T")


def router(backend: Backend) -> Router:
    routes, files = Router(), Files(backend.link)

    @routes.add("POST /v1/files", Bound("file", at_once=32))
    async def create(request: Request) -> Response:
        file_id = catalog.new_id(ID_PREFIX)
        try:
            file = await _receive(backend, files, request, file_id)
        except Exception:
            with suppress(BlockqError):  # then the chunks expire
                await backend.call(lambda: files.discard(owner(request), file_id))
            raise
        await backend.call(lambda: files.publish(file))
        return json_response(_described(file))

    @routes.add("GET /v1/files", SURVEY)
    async def list_files(request: Request) -> Response:
        after, purpose = request.query_params.get("after"), request.query_params.get("purpose")
        backwards = newest_first(request)

        def read() -> Response:
            found = files.of(owner(request), after, backwards)
            wanted = (_described(file) for file in found if purpose in (None, file.purpose))
            return json_response(page(request, wanted, 10_000, 10_000))

        return await backend.call(read)

    @routes.add("GET /v1/files/{file_id}", LOOKUP)
    async def retrieve(request: Request, file_id: str) -> Response:
        return json_response(_described(await find_file(backend, request, file_id)))

    @routes.add("DELETE /v1/files/{file_id}", LOOKUP)
    async def delete(request: Request, file_id: str) -> Response:
        await backend.call(partial(files.delete, await find_file(backend, request, file_id)))
        return json_response({"id": file_id, "object": "file", "deleted": True})

    @routes.add("GET /v1/files/{file_id}/content", Bound(at_once=32))
    async def content(request: Request, file_id: str) -> Response:
        file = await find_file(backend, request, file_id)

        async def chunks() -> AsyncIterator[bytes]:
            for start in range(0, file.chunks, _CHUNKS_PER_READ):
                indexes = range(start, min(start + _CHUNKS_PER_READ, file.chunks))
                yield await backend.call(partial(files.read, file_id, indexes))

        # A download, never a page: a browser would run it with the dashboard's rights.
        headers = {
            "content-length": str(file.size),
            "content-disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
            "x-content-type-options": "nosniff",
        }
        return StreamingResponse(chunks(), headers=headers, media_type="application/octet-stream")

    return routes


async def find_file(backend: Backend, request: Request, file_id: str) -> File:
    if file := await backend.call(lambda: Files(backend.link).get(owner(request), file_id)):
        return file
    raise not_found("file", file_id)


async def tenants_quota(backend: Backend, request: Request) -> Quota:
    """The caller's account is ready for charges afterwards."""
    await backend.call(lambda: open_account(backend.link, owner(request)))
    return await backend.call(lambda: quota_for(backend.link, backend.settings.max_stored_mb))


async def within_quota(backend: Backend, storing: Callable[[], T]) -> T:
    try:
        return await backend.call(storing)
    except OverQuota as error:
        raise Refusal(413, "quota_exceeded", f"this {error}") from None


def lifetime(field: str, anchor: object, seconds: object) -> int:
    if anchor != "created_at":
        raise bad_field(f"{field}.anchor", f"must be 'created_at', not {shown(anchor)}")
    return whole_number(f"{field}.seconds", seconds, 1, catalog.KEEP_SECONDS)


async def _receive(backend: Backend, files: Files, request: Request, file_id: str) -> File:
    upload, count = Upload(request.headers.get("content-type", "")), 0
    quota = await tenants_quota(backend, request)

    async def reserve(size: int) -> int:
        await within_quota(backend, partial(files.reserve, owner(request), file_id, size, quota))
        return size

    declared = request.headers.get("content-length", "")
    reserved = await reserve(int(declared) - _FORM_BYTES if declared.isdecimal() else 0)
    async for data in request.stream():
        for chunk in await backend.work(partial(upload.feed, data), len(data)):
            if upload.size > reserved or count % _CHUNKS_PER_CHARGE == 0:
                reserved = await reserve(max(upload.size, reserved))
            await backend.call(partial(files.write, file_id, count, chunk))
            count += 1
    fields = upload.finish()
    if (purpose := fields.pop("purpose", None)) != "batch":
        message = f"is {shown(purpose)}; only 'batch' is supported"
        raise bad_field("purpose", message, Code.UNSUPPORTED)
    anchor = fields.pop("expires_after[anchor]", "created_at")
    seconds = fields.pop("expires_after[seconds]", catalog.KEEP_SECONDS)
    if fields:
        raise unknown_field(next(iter(fields)))
    now = int(time.time())
    return File(
        id=file_id,
        tenant=owner(request),
        filename=upload.filename or "",
        purpose="batch",
        created_at=now,
        expires_at=now + lifetime("expires_after", anchor, seconds),
        size=upload.size,
        chunks=count,
    )


def _described(file: File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
        "status_details": None,
    }
