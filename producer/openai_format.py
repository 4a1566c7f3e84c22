"""OpenAI's request bodies, replies and Batch lines, in terms of requests and results."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from blockq.errors import Code, InvalidRequest
from blockq.request import FIELDS, shown, unknown_field
from blockq.result import Alternative, Choice, Result, TokenLogprob

COMPLETIONS, CHAT = ENDPOINTS = ("/v1/completions", "/v1/chat/completions")
PROMPTS = 1024  # in one call

Json = dict[str, Any]

# These change nothing in the answer.
_HINTS = frozenset(
    {"model", "user", "safety_identifier", "service_tier", "parallel_tool_calls"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
# What blockq cannot do, with the values that ask for none of it.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "prediction": (),
    "reasoning_effort": ("none",),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_STATUSES: dict[str, int] = {
    Code.TOO_LARGE: 413,
    Code.ID_CONFLICT: 409,
    Code.CANCELLED: 499,
    Code.QUEUE_FULL: 429,
    Code.EXPIRED: 504,
    Code.UPSTREAM_ERROR: 502,
    **dict.fromkeys((Code.NOT_FOUND, Code.LOST, Code.WORKER_CRASHED, Code.ENGINE_ERROR), 500),
}
_FIELD = re.compile(r"field '([^']+)'")


class Call(msgspec.Struct, frozen=True):
    """One body. Each prompt is a dict of fields for `parse_request`, with no defaults added."""

    endpoint: str
    requests: list[Json]
    include_usage: bool = False
    echo: bool = False


def parse_call(endpoint: str, body: object) -> Call:
    """Raises InvalidRequest. The values of request fields are left for `parse_request` to check."""
    if not isinstance(body, dict):
        raise InvalidRequest(f"the body must be a JSON object, not {shown(body)}")
    fields = {name: value for name, value in body.items() if value is not None}
    if fields.get("best_of") == fields.get("n", 1):
        del fields["best_of"]
    options = _object("stream_options", fields.pop("stream_options", {}))
    echo = fields.pop("echo", False)
    _translate(fields)
    if echo is not False and not (echo is True and endpoint == COMPLETIONS):
        raise _unsupported("echo")
    needed, other = ("messages", "prompt") if endpoint == CHAT else ("prompt", "messages")
    if other in fields:
        raise InvalidRequest(f"field {other!r} does not belong to {endpoint}; give {needed!r}")
    prompts: list[Json]
    if needed in fields:
        given = fields.pop(needed)
        prompts = [{"messages": _messages(given)}] if endpoint == CHAT else _prompts(given)
    elif endpoint == COMPLETIONS and "prompt_token_ids" in fields:
        prompts = [{}]
    else:
        raise InvalidRequest(f"field {needed!r} is missing")
    if echo and ("logprobs" in fields or not all("prompt" in prompt for prompt in prompts)):
        raise _unsupported("echo", " with 'logprobs' or with token ids")
    requests = [fields | prompt for prompt in prompts]
    return Call(endpoint, requests, options.get("include_usage") is True, echo)


def parse_batch_row(row: object, endpoint: str | None = None) -> Call:
    """The call in a row of a Batch file: one request, not streamed. Raises InvalidRequest."""
    check_batch_row(row, endpoint)
    assert isinstance(row, dict)
    call = parse_call(row["url"], row["body"])
    if len(call.requests) > 1:
        raise _unsupported("prompt", " as a list in a batch: give each prompt its own row")
    call.requests[0].pop("stream", None)
    return call


def check_batch_row(row: object, endpoint: str | None = None) -> str:
    """Check all of a row but what is inside its body, and return its `custom_id`."""
    if not isinstance(row, dict):
        raise InvalidRequest(f"a row must be a JSON object, not {shown(row)}")
    custom_id, method, url = row.get("custom_id"), row.get("method", "POST"), row.get("url")
    if not isinstance(custom_id, str) or not custom_id:
        raise InvalidRequest(f"field 'custom_id' must be text, not {shown(custom_id)}")
    if method not in ("POST", "post"):
        raise InvalidRequest(f"field 'method' must be 'POST', not {shown(method)}")
    if url not in (allowed := (endpoint,) if endpoint else ENDPOINTS):
        raise InvalidRequest(f"field 'url' must be {' or '.join(allowed)}, not {shown(url)}")
    _object("body", row.get("body"))
    return custom_id


def batch_line(custom_id: str | None, result: Result, call: Call | None, model: str) -> Json:
    """A row of a Batch output or error file. Only a failure can do without its `call`."""
    if call and result.status == "done":
        status, body, error = 200, reply(call, [result], model), None
    else:
        status, body = failure(result.error_code or "", result.error or "")
        error = {"code": result.error_code, "message": result.error}
    response = {"status_code": status, "request_id": result.id, "body": body}
    line_id = f"batch_req_{result.id}"
    return {"id": line_id, "custom_id": custom_id, "response": response, "error": error}


def reply(call: Call, results: Sequence[Result], model: str, reply_id: str | None = None) -> Json:
    """The body for results that are all `done`."""
    choices: list[Json] = []
    for fields, result in zip(call.requests, results, strict=True):
        for variant in variants(result):
            text = fields["prompt"] + variant["text"] if call.echo else variant["text"]
            choice: Json = {"index": len(choices)}
            if call.endpoint == CHAT:
                choice["message"] = {"role": "assistant", "content": text, "refusal": None}
            else:
                choice["text"] = text
            choice["logprobs"] = logprobs(call.endpoint, variant.get("logprobs"))
            choice["finish_reason"] = variant["finish_reason"]
            if result.scores is not None:
                choice["scores"] = result.scores
            choices.append(choice)
    body = {
        "id": reply_id or results[0].id,
        "object": "chat.completion" if call.endpoint == CHAT else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": usage(results),
    }
    return body if results[0].metadata is None else body | {"metadata": results[0].metadata}


def variants(result: Result) -> list[Choice]:
    if result.choices:
        return result.choices
    only = Choice(
        index=0,
        text=result.text,
        finish_reason=result.finish_reason or "stop",
        completion_tokens=result.completion_tokens,
    )
    if result.logprobs is not None:
        only["logprobs"] = result.logprobs
    return [only]


def usage(results: Sequence[Result]) -> Json:
    prompt = sum(result.prompt_tokens for result in results)
    completion = sum(result.completion_tokens for result in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in results)},
    }


def logprobs(endpoint: str, tokens: Sequence[TokenLogprob] | None, offset: int = 0) -> Json | None:
    if tokens is None:
        return None
    if endpoint == CHAT:
        content = [_token(t) | {"top_logprobs": list(map(_token, t["top"]))} for t in tokens]
        return {"content": content, "refusal": None}
    offsets = []
    for token in tokens:
        offsets.append(offset)
        offset += len(token["token"])
    return {
        "tokens": [token["token"] for token in tokens],
        "token_logprobs": [token["logprob"] for token in tokens],
        "top_logprobs": [_by_text([*token["top"], token]) for token in tokens],
        "text_offset": offsets,
    }


def failure(code: str, message: str, status: int | None = None) -> tuple[int, Json]:
    """The HTTP status and the body of an error."""
    status = status or _STATUSES.get(code, 400)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if status == 429 else kind
    error = {"message": message, "type": kind, "param": named_field(message), "code": str(code)}
    return status, {"error": error}


def named_field(message: str) -> str | None:
    found = _FIELD.search(message)
    return found[1] if found else None


def _translate(fields: Json) -> None:
    """Turn OpenAI's fields into blockq's, in place."""
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if fields.get("stop") in ("", []):
        del fields["stop"]
    if fields.get("logprobs") is False:
        del fields["logprobs"]
    if top := fields.pop("top_logprobs", 0):
        if fields.get("logprobs") is not True:
            raise InvalidRequest("field 'top_logprobs' needs 'logprobs' to be true")
        fields["logprobs"] = top
    if (schema := _schema(fields.pop("response_format", {"type": "text"}))) is not None:
        fields["json_schema"] = schema
    for name in [name for name in fields if name not in FIELDS]:
        value = fields.pop(name)
        if name in _UNSUPPORTED:
            if value not in _UNSUPPORTED[name]:
                raise _unsupported(name)
        elif name not in _HINTS:
            raise unknown_field(name)


def _schema(response_format: object) -> Json | None:
    given = _object("response_format", response_format)
    kind = given.get("type")
    if kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if kind != "json_schema":
        raise _unsupported("response_format.type", f" as {shown(kind)}")
    wrapper = _object("response_format.json_schema", given.get("json_schema"))
    return _object("response_format.json_schema.schema", wrapper.get("schema"))


def _prompts(prompt: object) -> list[Json]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several and isinstance(prompt, list) else [prompt]
    if len(prompts) > PROMPTS:
        message = f"field 'prompt' holds {len(prompts)} prompts; above {PROMPTS}, use a batch"
        raise InvalidRequest(message, Code.TOO_LARGE)
    return [
        {"prompt_token_ids": one} if one and isinstance(one, list) else {"prompt": one}
        for one in prompts
    ]


def _messages(messages: object) -> list[Json]:
    if not isinstance(messages, list):
        raise InvalidRequest(f"field 'messages' must be a list, not {shown(messages)}")
    turns = []
    for index, message in enumerate(messages):
        path = f"messages[{index}]"
        given = _object(path, message)
        role, content = given.get("role"), given.get("content")
        if not isinstance(role, str) or role not in _ROLES:
            raise _unsupported(f"{path}.role", f" as {shown(role)}")
        for name in ("tool_calls", "function_call", "audio"):
            if given.get(name):
                raise _unsupported(f"{path}.{name}")
        if isinstance(content, list):
            parts = (_text(f"{path}.content[{at}]", part) for at, part in enumerate(content))
            content = "\n".join(parts)
        turn = {"role": _ROLES[role], "content": content}
        turns.append(turn | {"name": given["name"]} if given.get("name") else turn)
    return turns


def _text(path: str, part: object) -> str:
    given = _object(path, part)
    if given.get("type") != "text":
        raise _unsupported(f"{path}.type", f" as {shown(given.get('type'))}; only 'text' is")
    if not isinstance(text := given.get("text"), str):
        raise InvalidRequest(f"field '{path}.text' must be text, not {shown(text)}")
    return text


def _object(path: str, value: object) -> Json:
    if not isinstance(value, dict):
        raise InvalidRequest(f"field {path!r} must be an object, not {shown(value)}")
    return value


def _unsupported(name: str, detail: str = "") -> InvalidRequest:
    return InvalidRequest(f"field {name!r} is not supported{detail}", Code.UNSUPPORTED)


def _token(token: Alternative) -> Json:
    text = token["token"]
    # A part of a character is shown as U+FFFD, whose bytes are not the token's.
    raw = None if "\ufffd" in text else list(text.encode())
    return {"token": text, "logprob": token["logprob"], "bytes": raw}


def _by_text(tokens: Sequence[Alternative]) -> Mapping[str, float]:
    likeliest: dict[str, float] = {}
    for token in tokens:
        likeliest.setdefault(token["token"], token["logprob"])
    return likeliest
