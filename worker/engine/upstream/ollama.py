"""Ollama's own routes. Its OpenAI routes put a chat template around a plain prompt, and silently
cut whatever does not fit the context."""

import base64
import re
from typing import Any

import msgspec

from blockq.protocol.fields import with_role
from blockq.protocol.images import images_of
from blockq.worker.engine.text.parsing.asking import with_definitions
from blockq.worker.engine.upstream.dialects import OLLAMA, Body

_SAMPLING = [OLLAMA.extra[name] for name in with_role("sampling") if name in OLLAMA.extra]
_OPTIONS = {"max_tokens": "num_predict"} | {n: n for n in (*_SAMPLING, "stop", "repeat_last_n")}
_REPEATS = re.compile(r"(.+?)\1{28}")  # it ends an answer that says one token some 30 times


def native_call(body: Body, stream: bool) -> tuple[str, Body]:
    """The route and the body, for a body in OpenAI's form."""
    options = {"num_predict": -1}  # no limit, whatever the Modelfile says
    options |= {theirs: body[ours] for ours, theirs in _OPTIONS.items() if ours in body}
    native: Body = {"model": body["model"], "stream": stream, "options": options}
    native |= {"truncate": False, "shift": False}
    if "think" in body:
        native["think"] = body["think"]
    if "tools" in body:
        native["tools"] = with_definitions(body["tools"])  # it drops a `$ref`, and so the type
    if "response_format" in body:
        native["format"] = body["response_format"]["json_schema"]["schema"]
    if "logprobs" in body:
        native |= {"logprobs": True, "top_logprobs": body.get("top_logprobs", body["logprobs"])}
    if "messages" in body:
        return "api/chat", native | {"messages": _messages(body["messages"])}
    return "api/generate", native | {"prompt": body["prompt"], "raw": True}


def standard_reply(native: Any) -> Any:
    """A whole answer, or one line of a streamed one, in OpenAI's form."""
    if not isinstance(native, dict) or "error" in native:
        return native
    choice = {
        "text": native.get("response"),
        "message": native.get("message"),
        "logprobs": {"content": native.get("logprobs")},
        "finish_reason": native.get("done_reason"),
    }
    usage = {
        "prompt_tokens": native.get("prompt_eval_count"),
        "completion_tokens": native.get("eval_count"),
    }
    return {"choices": [choice], "usage": usage if native.get("done") else None}


def gave_up(tail: str) -> bool:
    """Whether an answer with no end, which stops with `tail`, is one that Ollama cut on purpose."""
    return bool(_REPEATS.match(re.sub(r"\s", " ", tail)[::-1]))


def _messages(messages: list[Body]) -> list[Body]:
    """Its templates know whose answer a tool's message is by `tool_name`, and not by the id."""
    natives = list(map(_message, messages))
    unanswered: list[Body] = []
    for native in natives:
        if native["role"] != "tool":
            unanswered = list(native.get("tool_calls") or ())
            continue
        id, name = native.get("tool_call_id"), native.get("tool_name") or native.get("name")
        calls = [call for call in unanswered if id and call["id"] == id] or unanswered
        if calls:  # with no id, answers come in the order of their calls
            unanswered.remove(call := calls[0])
            name = name or call["function"]["name"]
        native["tool_name"] = name or ""
    return natives


def _message(message: Body) -> Body:
    native = message | {"thinking": message.get("reasoning", "")}
    if images := [base64.b64encode(each.content()).decode() for each in images_of([message])]:
        texts = (part["text"] for part in message["content"] if "text" in part)
        native |= {"content": "\n".join(texts), "images": images}
    if calls := message.get("tool_calls"):
        native["tool_calls"] = [call | {"function": _function(call["function"])} for call in calls]
    return native


def _function(function: Body) -> Body:
    try:
        return function | {"arguments": msgspec.json.decode(function["arguments"])}
    except (msgspec.DecodeError, RecursionError):
        return function  # the server says what is wrong with it
