"""JSON in and out, with every failure in OpenAI's error shape."""

import logging
from collections.abc import Iterable, Mapping
from itertools import islice

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from blockq.monitor.outages import public_words
from blockq.producer.openai.calls import Json
from blockq.producer.openai.replies import failure
from blockq.protocol.errors import BlockqError, Code, InvalidRequest, QueueFull, bad_field, shown
from blockq.protocol.result import RequestFailed

log = logging.getLogger(__name__)

_LATER = {"retry-after": "2"}
_NEVER = {"x-should-retry": "false"}  # OpenAI's clients otherwise repeat a 409 and any 5xx


class Refusal(BlockqError):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def not_found(kind: str, name: str) -> Refusal:
    return Refusal(404, Code.NOT_FOUND, f"no such {kind}: {shown(name)}")


def explain(error: Exception) -> tuple[int, Json]:
    match error:
        case Refusal():
            return failure(error.code, str(error), status=error.status)
        case InvalidRequest():
            return failure(error.error_code, str(error), error.field)
        case RequestFailed(result=result):
            return failure(result.error_code or "", result.error or "", result.error_field)
        case QueueFull():
            return failure(Code.QUEUE_FULL, public_words(error))
        case BlockqError():
            return failure("unavailable", public_words(error), status=503)
        case ClientDisconnect():
            return failure(Code.CANCELLED, "the client has gone")
    log.error("a call failed", exc_info=error)
    return failure("internal_error", "the gateway failed; its log has the cause", status=500)


def error_response(error: Exception) -> Response:
    status, body = explain(error)
    if status == 409 or body["error"]["code"] in (Code.EXPIRED, Code.WORKER_CRASHED):
        return json_response(body, status, _NEVER)
    return json_response(body, status, _LATER if status in (429, 503) else None)


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def whole_number(field: str, given: object, least: int, most: int) -> int:
    """From JSON, or from the text of a form or a query."""
    if isinstance(given, str) and given.isascii() and given.isdigit() and len(given) < 20:
        given = int(given)
    if type(given) is not int or not least <= given <= most:
        message = f"must be a whole number from {least} to {most}"
        raise bad_field(field, f"{message}, not {shown(given)}")
    return given


def newest_first(request: Request) -> bool:
    if (order := request.query_params.get("order", "desc")) not in ("asc", "desc"):
        raise bad_field("order", f"must be 'asc' or 'desc', not {shown(order)}")
    return order == "desc"


def page(request: Request, items: Iterable[Json], default_limit: int, most: int) -> Json:
    limit = whole_number("limit", request.query_params.get("limit", default_limit), 1, most)
    found = list(islice(items, limit + 1))
    data = found[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    more = len(found) > limit
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": more}
