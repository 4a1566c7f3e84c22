"""The lines of a Batch file, and of its output."""

import time
from collections.abc import Sequence

from blockq.producer.openai.calls import EMBEDDINGS, ENDPOINTS, RESPONSES, Call, Json, parse_call
from blockq.producer.openai.embeddings import parse_embeddings_call, pooled_reply
from blockq.producer.openai.replies import failure, reply
from blockq.producer.openai.responses import (
    finished_response,
    parse_response_call,
    unfinished_response,
)
from blockq.protocol.errors import Code, InvalidRequest, an_object, bad_field, shown, unsupported
from blockq.protocol.result import Result


def parse_batch_row(row: object, endpoint: str | None = None) -> Call:
    """The call in a row of a Batch file, not streamed. Raises InvalidRequest.

    It is one request, unless it embeds several texts.
    """
    check_batch_row(row, endpoint)
    assert isinstance(row, dict)
    if (url := batch_endpoint("url", row["url"])) == EMBEDDINGS:
        return parse_embeddings_call(row["body"])
    if url == RESPONSES:
        if row["body"].get("previous_response_id"):
            raise unsupported("previous_response_id", " in a batch: give the whole conversation")
        call = parse_response_call(row["body"] | {"store": False, "background": False}, "")
    else:
        call = parse_call(url, row["body"])
    if len(call.requests) > 1:
        raise unsupported("prompt", " as a list in a batch: give each prompt its own row")
    call.requests[0].pop("stream", None)
    return call


def check_batch_row(row: object, endpoint: str | None = None) -> str:
    """Check all of a row but what is inside its body, and return its `custom_id`."""
    if not isinstance(row, dict):
        raise InvalidRequest(f"a row must be a JSON object, not {shown(row)}")
    custom_id, method, url = row.get("custom_id"), row.get("method", "POST"), row.get("url")
    if not isinstance(custom_id, str) or not custom_id:
        raise bad_field("custom_id", f"must be text, not {shown(custom_id)}")
    if method not in ("POST", "post"):
        raise bad_field("method", f"must be 'POST', not {shown(method)}")
    batch_endpoint("url", url, (endpoint,) if endpoint else ENDPOINTS)
    an_object("body", row.get("body"))
    return custom_id


def batch_endpoint(
    field: str, url: object, allowed: Sequence[str] = ENDPOINTS, code: str = Code.INVALID_REQUEST
) -> str:
    """Files and programs that were written for Azure leave out the `/v1`."""
    for endpoint in allowed:
        if url in (endpoint, endpoint.removeprefix("/v1")):
            return endpoint
    raise bad_field(field, f"must be {' or '.join(allowed)}, not {shown(url)}", code)


def verdict(results: Sequence[Result]) -> Result:
    """Of a row's results, the one that gives it its status."""
    return next((result for result in results if result.status != "done"), results[0])


def batch_line(
    custom_id: str | None, results: Sequence[Result], call: Call | None, model: str
) -> Json:
    """A row of a Batch output or error file. Only a failure can do without its `call`."""
    result = verdict(results)
    if call and result.status == "done":
        status, body, error = 200, _body(call, results, model), None
    else:
        status, body = failure(result.error_code or "", result.error or "", result.error_field)
        error = {"code": result.error_code, "message": result.error}
        if result.text:
            error["partial_text"] = result.text
    response = {"status_code": status, "request_id": result.id, "body": body}
    line_id = f"batch_req_{result.id}"
    return {"id": line_id, "custom_id": custom_id, "response": response, "error": error}


def _body(call: Call, results: Sequence[Result], model: str) -> Json:
    result = results[0]
    if call.endpoint == EMBEDDINGS:
        return pooled_reply(call, results, model, result.id)
    if call.endpoint != RESPONSES:
        return reply(call, results, model)
    created_at = int(time.time()) - round((result.total_ms or 0) / 1000)
    unfinished = unfinished_response(f"resp_{result.id}", created_at, model, call.settings)
    return finished_response(unfinished, result)
