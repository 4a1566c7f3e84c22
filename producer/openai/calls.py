"""From the body of a call to the fields of its requests."""

import json
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from blockq.protocol import limits
from blockq.protocol.chat import plain_message
from blockq.protocol.cost import answer_logprobs
from blockq.protocol.errors import Code, InvalidRequest, an_object, bad_field, shown, unsupported
from blockq.protocol.fields import FIELDS, PROMPT_FIELDS
from blockq.protocol.request import Request, check_length, respelled, unknown_field
from blockq.protocol.values import json_size, most_values

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
ENDPOINTS = (COMPLETIONS, CHAT, RESPONSES, EMBEDDINGS)
MOST_PROMPTS, MOST_CHOICES, MOST_LOGPROBS = 1024, 4096, 1_000_000  # in one call
_MOST_COPIED_VALUES = 1_000_000

Json = dict[str, Any]
T = TypeVar("T")

_TYPE_WORDS = {bool: "true or false", str: "text", list: "a list", dict: "an object"}
_ROLES = ("system", "developer", "user", "assistant", "tool")
# Clients send a reply back with all its keys. These are the ones that say something.
_MESSAGE_KEYS = (
    *("name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content", "thinking"),
    *("refusal", "function_call", "audio"),
)


class Call(msgspec.Struct, frozen=True):
    """One body. Each prompt is a dict of fields for `parse_request`, with no defaults added."""

    endpoint: str
    requests: list[Json]
    include_usage: bool = False
    echo: bool = False
    settings: Json = {}  # what shapes the reply, or is repeated in it
    items: list[Json] = []  # the input of a call of /v1/responses


def parse_json(content: bytes, what: str = "body", code: str = Code.MALFORMED) -> Any:
    """Unlike msgspec, `json` lets half a surrogate pair through, to be refused with its field."""
    if len(content) > limits.VALUES and json_size(content).is_too_large:
        raise InvalidRequest(f"the {what} is past {most_values()}", Code.TOO_LARGE)
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(content)  # which needs no copy of it all as one text
    try:
        return json.loads(content.decode("utf-8-sig"))
    except RecursionError:
        raise InvalidRequest(f"the {what} is nested too deeply", code) from None
    except ValueError as error:
        raise InvalidRequest(f"the {what} is not JSON in UTF-8: {error}", code) from None


def parse_call(endpoint: str, body: object) -> Call:
    """Of completions or chat. Raises InvalidRequest.

    The values of request fields are left for `parse_request` to check.
    """
    given = given_fields(body)
    options = an_object("stream_options", given.pop("stream_options", {}))
    echo = given.pop("echo", False)
    fields = request_fields(given)
    if echo is not False and not (echo is True and endpoint == COMPLETIONS):
        raise unsupported("echo")
    needed, other = ("messages", "prompt") if endpoint == CHAT else ("prompt", "messages")
    if other in fields:
        raise bad_field(other, f"does not belong to {endpoint}; give {needed!r}")
    prompts: list[Json]
    if needed in fields:
        value = fields.pop(needed)
        prompts = [{"messages": _messages(value)}] if endpoint == CHAT else _prompts(value)
    elif endpoint == COMPLETIONS and "prompt_token_ids" in fields:
        prompts = [{}]
    else:
        raise bad_field(needed, "is missing")
    plain_echo = fields.get("max_tokens") != 0 and all("prompt" in prompt for prompt in prompts)
    if echo and ("logprobs" in fields or not plain_echo):
        # Only a worker knows the text of a token id, and it gives it with the log-probability.
        fields.setdefault("prompt_logprobs", fields.get("logprobs", 0))
    requests = [fields | prompt for prompt in prompts]
    return Call(endpoint, requests, options.get("include_usage") is True, echo)


def check_expansion(call: Call, first: Request, most_bytes: int) -> tuple[int, int]:
    """Refuse a small call that stands for a huge one. `first` is its first request, as parsed.

    Returns the bytes and the values of what is copied.
    """
    count = len(call.requests)
    if count * first.n > MOST_CHOICES:
        message = f"is {first.n} for each of {count} prompts; above {MOST_CHOICES} choices"
        raise bad_field("n", f"{message}, use a batch", Code.TOO_LARGE)
    own = (*PROMPT_FIELDS, "embed", "document")
    shared = {name: value for name, value in first.fields().items() if name not in own}
    texts = {name: msgspec.json.encode(value) for name, value in shared.items()}
    sizes = {name: count * len(text) for name, text in texts.items()}
    values = {name: count * json_size(text).values for name, text in texts.items()}
    if (copied_values := sum(values.values())) > _MOST_COPIED_VALUES:
        message = f"goes with each prompt, which makes {copied_values} values in lists and objects"
        problem = f"{message}; the limit is {_MOST_COPIED_VALUES}"
        raise bad_field(max(values, key=values.__getitem__), problem, Code.TOO_LARGE)
    if (entries := count * answer_logprobs(first)) > MOST_LOGPROBS:
        message = f"asks for {entries} log-probabilities; above {MOST_LOGPROBS}, use several calls"
        raise bad_field("logprobs", message, Code.TOO_LARGE)
    prompts = [one.get("prompt") or one.get("prompt_token_ids") for one in call.requests]
    if first.prompt_logprobs is not None and count * first.n > 1:
        entries = sum(map(_guessed_tokens, prompts)) * (first.prompt_logprobs + 1) * first.n
        if entries > MOST_LOGPROBS:
            message = f"asks for about {entries} log-probabilities; above {MOST_LOGPROBS}"
            field = "echo" if call.echo else "prompt_logprobs"
            raise bad_field(field, f"{message}, use several calls", Code.TOO_LARGE)
    if call.echo:
        sizes["echo"] = first.n * sum(len(str(one).encode(errors="replace")) for one in prompts)
    if (size := sum(sizes.values())) > most_bytes:
        field = max(sizes, key=sizes.__getitem__)
        copied = "copies each prompt to its choices" if field == "echo" else "goes with each prompt"
        message = f"{copied}, which makes the call {size} bytes; the limit is {most_bytes}"
        raise bad_field(field, message, Code.TOO_LARGE)
    return size, copied_values


def of_type(kind: type[T], path: str, value: object) -> T:
    """Raises InvalidRequest."""
    if not isinstance(value, kind):
        raise bad_field(path, f"must be {_TYPE_WORDS[kind]}, not {shown(value)}")
    return value


def given_fields(body: object) -> Json:
    """Null means left out."""
    if not isinstance(body, dict):
        raise InvalidRequest(f"the body must be a JSON object, not {shown(body)}")
    return {name: value for name, value in body.items() if value is not None}


def request_fields(given: Json) -> Json:
    """With blockq's names for OpenAI's. It refuses a name that is neither."""
    fields = respelled(given)
    if fields.get("stop") in ("", []):
        del fields["stop"]
    if fields.get("logprobs") is False:
        del fields["logprobs"]
    for name in fields:
        if name not in FIELDS:
            raise unknown_field(name)
    return fields


def _guessed_tokens(prompt: object) -> int:
    return len(prompt) if isinstance(prompt, list) else len(str(prompt)) // 4


def _prompts(prompt: object) -> list[Json]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several and isinstance(prompt, list) else [prompt]
    if len(prompts) > MOST_PROMPTS:
        message = f"holds {len(prompts)} prompts; above {MOST_PROMPTS}, use a batch"
        raise bad_field("prompt", message, Code.TOO_LARGE)
    return [
        {"prompt_token_ids": one} if one and isinstance(one, list) else {"prompt": one}
        for one in prompts
    ]


def _messages(messages: object) -> list[Json]:
    check_length("messages", messages)
    turns = []
    for index, message in enumerate(of_type(list, "messages", messages)):
        path = f"messages[{index}]"
        given = an_object(path, message)
        if given.get("role") not in _ROLES:
            raise unsupported(f"{path}.role", f" as {shown(given.get('role'))}")
        turn = {"role": given["role"], "content": given.get("content")}
        if turn == {"role": "assistant", "content": None}:
            turn["content"] = ""
        turn |= {key: given[key] for key in _MESSAGE_KEYS if given.get(key)}
        turns.append(plain_message(path, turn))
    return turns
