"""The Responses API: from the body of a call to a chat request, and from its result to a body."""

import re
from collections.abc import Sequence

from blockq.producer.openai.calls import (
    RESPONSES,
    Call,
    Json,
    given_fields,
    of_type,
    request_fields,
)
from blockq.producer.openai.items import (
    StoredItems,
    check_conversation,
    input_items,
    messages_of,
    output_items,
)
from blockq.producer.openai.replies import failure, finish_reason
from blockq.protocol.errors import InvalidRequest, an_object, bad_field, shown, unsupported
from blockq.protocol.fields import FIELDS
from blockq.protocol.result import Result
from blockq.protocol.values import PlainValues

# What a response repeats of its call, with the values that hold where the call says nothing.
_SETTINGS: Json = {
    "background": False,
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": None,
}
_TYPES: dict[str, type] = {
    **dict.fromkeys(("background", "store"), bool),
    **dict.fromkeys(("instructions", "previous_response_id"), str),
    **dict.fromkeys(("include", "tools"), list),
    **dict.fromkeys(("reasoning", "text"), dict),
}
# A long input is refused whatever `truncation` says. `max_tool_calls` is about hosted tools.
_HINTS = (
    *("access_programs", "background_options", "image", "max_tool_calls", "personality"),
    *("storage_routing", "stream_options", "truncation"),
)
_UNSUPPORTED = (
    *("context_management", "conversation"),
    *("messages", "n", "prompt", "prompt_logprobs", "prompt_token_ids"),
)
# Chat nests what this API keeps flat.
_WRAPPERS = re.compile(r"(?<=\d\])\.function\b|(?<=^tool_choice)\.allowed_tools")


def parse_response_call(
    body: object, response_id: str, earlier: Sequence[Json] = (), stored: StoredItems | None = None
) -> Call:
    """`earlier` holds the items of the conversation so far. Raises InvalidRequest."""
    if isinstance(listed := given_fields(body).get("input"), list):
        check_conversation("input", len(earlier) + len(listed))
    plain = PlainValues()  # the settings go back to the caller, so they are checked as they came
    fields = {name: plain.of(name, value) for name, value in given_fields(body).items()}
    for name, kind in _TYPES.items():
        if name in fields:
            of_type(kind, name, fields[name])
    for name in _UNSUPPORTED:
        if fields.get(name) not in (None, [], 1):
            raise unsupported(name, f" by {RESPONSES}")
    if "input" not in fields and not earlier:
        raise bad_field("input", "is missing")
    settings = {name: fields.get(name, default) for name, default in _SETTINGS.items()}
    items = [*earlier, *input_items(fields.pop("input", []), response_id, stored)]
    for name in (*_HINTS, *_UNSUPPORTED, "background", "previous_response_id", "store"):
        fields.pop(name, None)
    instructions = fields.pop("instructions", "")
    system = [{"role": "system", "content": instructions}] if instructions else []
    chat = request_fields(_in_chat_spelling(fields)) | {"messages": system + messages_of(items)}
    return Call(RESPONSES, [chat], settings=settings, items=items)


def with_own_name(error: InvalidRequest) -> InvalidRequest:
    """An error of the chat request, with the field as a call of this API spells it."""
    field = error.field or ""
    own = (field in FIELDS and FIELDS[field].in_responses) or _WRAPPERS.sub("", field)
    message = str(error).replace(f"field {field!r}", f"field {own!r}", 1)
    return InvalidRequest(message, error.error_code, own or None)


def unfinished_response(response_id: str, created_at: int, model: str, settings: Json) -> Json:
    return {
        "id": response_id,
        "object": "response",
        "created_at": created_at,
        "completed_at": None,
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "truncation": "disabled",
        **settings,
    }


def finished_response(unfinished: Json, result: Result) -> Json:
    if result.status == "cancelled":
        return unfinished | {"status": "cancelled"}
    if result.status != "done":
        status, body = failure(result.error_code or "", result.error or "", result.error_field)
        code = "server_error" if status >= 500 else "invalid_prompt"  # clients know only these
        error = body["error"] | {"code": code, "type": result.error_code}
        return unfinished | {"status": "failed", "error": error}
    response = unfinished | {
        "output": output_items(result, unfinished["id"]),
        "usage": {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": result.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": result.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens or 0},
            "total_tokens": result.prompt_tokens + result.completion_tokens,
        },
    }
    if result.scores is not None:
        response["scores"] = result.scores
    if finish_reason(result.finish_reason) == "length":
        details = {"reason": "max_output_tokens"}
        return response | {"status": "incomplete", "incomplete_details": details}
    completed_at = unfinished["created_at"] + round((result.total_ms or 0) / 1000)
    return response | {"status": "completed", "completed_at": completed_at}


def _in_chat_spelling(given: Json) -> Json:
    fields = dict(given)
    if "max_output_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_output_tokens")
    if effort := fields.pop("reasoning", {}).get("effort"):
        fields["reasoning_effort"] = effort
    if "message.output_text.logprobs" in fields.pop("include", ()) or fields.get("top_logprobs"):
        fields["logprobs"] = True
    text = fields.pop("text", {})
    if (schema := _schema(text.get("format") or {"type": "text"})) is not None:
        fields["json_schema"] = schema
    if "tools" in fields:
        fields["tools"] = _tools("tools", fields["tools"])
        fields.setdefault("prefer_strict", True)  # in this API, unlike in chat, it is the default
    if isinstance(choice := fields.get("tool_choice"), dict):
        fields["tool_choice"] = _tool_choice(choice)
    return fields


def _tools(path: str, given: object) -> list[Json]:
    tools = (an_object(f"{path}[{at}]", tool) for at, tool in enumerate(of_type(list, path, given)))
    return [{"type": tool.get("type"), "function": _function(tool)} for tool in tools]


def _function(tool: Json) -> Json:
    return {key: value for key, value in tool.items() if key not in ("type", "output_schema")}


def _tool_choice(choice: Json) -> Json:
    kind = choice.get("type")
    if kind == "allowed_tools":
        tools = _tools("tool_choice.tools", choice.get("tools"))
        return {"type": kind, kind: {"mode": choice.get("mode"), "tools": tools}}
    if kind != "function" or not isinstance(choice.get("name"), str):
        kinds = """auto, none, required, {"type": "function", "name": ...} or 'allowed_tools'"""
        raise bad_field("tool_choice", f"has the type {shown(kind)}, and must be {kinds}")
    return {"type": kind, kind: {"name": choice["name"]}}


def _schema(text_format: object) -> Json | None:
    given = an_object("text.format", text_format)
    match kind := given.get("type"):
        case "text":
            return None
        case "json_object":
            return {"type": "object"}
        case "json_schema":
            return an_object("text.format.schema", given.get("schema"))
    raise unsupported("text.format.type", f" as {shown(kind)}")
