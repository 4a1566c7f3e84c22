"""A request, and the one place that decides whether its fields are valid."""

import difflib
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from numbers import Integral
from typing import Any

import msgspec

from blockq.protocol import chat, limits
from blockq.protocol.cost import GUESSED_TOKENS, check_cost, check_filled
from blockq.protocol.errors import (
    Code,
    InvalidRequest,
    a_text,
    an_object,
    bad_field,
    shown,
    unsupported,
)
from blockq.protocol.fields import (
    DEFAULT_TTL,
    FIELDS,
    INPUTS,
    PROMPT_MAX_TOKENS,
    SPELLINGS,
    Field,
    Kind,
    RequestFields,
    check_kind,
)
from blockq.protocol.images import check_images, has_images
from blockq.protocol.values import (
    PlainValues,
    check_count,
    json_size,
    plain_text,
    too_deep,
    too_many_values,
)

_IDLE = {name: field.idle for name, field in FIELDS.items() if field.idle is not msgspec.UNSET}
_COUNTED = {
    name: field
    for name, field in FIELDS.items()
    if field.most_items or (field.bounds.max_length and field.type is not str)
}
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_LOCATION = re.compile(r" - at `(?:key` in `)?\$\.?(.*)`$")

# Of OpenAI's fields, an answer is as right without these: they are about cost, speed, accounting
# or style.
_HINTS = frozenset(
    {"user", "safety_identifier", "service_tier", "prediction", "verbosity"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
# What blockq cannot do, with the values that ask for none of it.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "store": (False,),
    "suffix": ("",),
    "web_search_options": (),
}
_OPENAI_FIELDS = frozenset({*SPELLINGS, *_HINTS, *_UNSUPPORTED})
KNOWN_NAMES = _OPENAI_FIELDS.union(FIELDS)  # all that a request may use
_check_kind = lru_cache(256)(check_kind)


class Request(RequestFields, frozen=True):
    """Valid fields, as `parse_request` returns them. A sampling field of None is the model's."""

    @property
    def kind(self) -> Kind:
        if self.embed is not None:
            return "embed"
        if self.query is not None:
            return "rerank"
        return "generate" if self.classify is None else "classify"

    @property
    def inputs(self) -> dict[str, Any]:
        """The fields that hold what the model reads."""
        names = INPUTS[self.kind]
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def open_ended(self) -> bool:
        """Whether only the model, its context or a loop ends the answer."""
        return self.messages is not None and self.max_tokens is None

    @property
    def output_limit(self) -> int:
        """The most tokens of one variant, thoughts included, if the context has room for them."""
        if self.max_tokens is not None:
            return self.max_tokens
        return limits.MAX_TOKENS if self.open_ended else PROMPT_MAX_TOKENS

    @property
    def charged_output(self) -> int:
        """The tokens that a tenant's share is charged for output, until the result is known."""
        if self.kind != "generate":
            return 0
        most = self.max_tokens
        return self.n * (GUESSED_TOKENS if most is None else min(most, GUESSED_TOKENS))

    @property
    def callable_tools(self) -> list[chat.Tool]:
        """Those that `tool_choice` lets the model call."""
        choice, tools = self.tool_choice, self.tools or []
        if isinstance(choice, dict):
            return [t for t in tools if t["function"]["name"] == choice["function"]["name"]]
        return [] if choice == "none" else tools

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "none")

    def uses(self, name: str) -> bool:
        """Whether that field differs from its default."""
        return bool(getattr(self, name) != FIELDS[name].default)

    def fields(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        if fields.get("ttl") == DEFAULT_TTL:  # msgspec omits a default by identity, not by value
            del fields["ttl"]
        return fields

    def __reduce__(self) -> tuple[Any, ...]:
        """With only the fields that it uses, which takes a third of the time."""
        return _request, (self.fields(),)


def _request(fields: dict[str, Any]) -> Request:
    return Request(**fields)


def parse_request(given: Mapping[Any, Any]) -> Request:
    """Check fields that have their types already (Python, JSON, msgpack). None means left out."""
    for name in given:
        if name not in KNOWN_NAMES:
            raise unknown_field(name)
    plain, spelled = PlainValues(), respelled(given)
    for name in _COUNTED.keys() & spelled.keys():
        check_length(name, spelled[name])
    if isinstance(biases := spelled.get("logit_bias"), dict):
        spelled["logit_bias"] = {_token_key(token): bias for token, bias in biases.items()}
    fields = {
        name: value for name, raw in spelled.items() if (value := plain.of(name, raw)) is not None
    }
    _accept_shorthands(fields)
    _drop_idle(fields)
    try:
        request = msgspec.convert(fields, Request)
    except msgspec.ValidationError as error:
        raise _name_the_field(str(error), fields) from None
    used = [name for name in fields if getattr(request, name) != FIELDS[name].default]
    _check_kind(tuple(used))
    _check_inputs(request)
    for name in used:
        _check_declared(request, FIELDS[name])
    _check_chat(request)
    _check_combination(request)
    if request.logprobs is not None or request.prompt_logprobs is not None:
        check_cost(request)
    return request


def check_length(name: str, given: object) -> None:
    """Of a field that is a list or an object, before any work is done for each of its items."""
    if not isinstance(given, list | tuple | dict):
        return
    field = _COUNTED[name]
    if field.most_items:
        check_count(name, given, field.most_items)
    elif field.limit and len(given) > field.limit:  # past a range, as a number may be
        raise bad_field(name, f"holds {len(given)} items; the limit is {field.limit}")
    if field.most_bytes and not field.most_items:
        with suppress(TypeError, UnicodeError, RecursionError, OverflowError):  # named later
            _check_size(field, given)


def respelled(given: Mapping[Any, Any]) -> dict[str, Any]:
    """With OpenAI's names turned into blockq's. Raises InvalidRequest.

    `parse_request` does this too. Call it first where one set of fields overrides another.
    """
    fields = {name: value for name, value in given.items() if value is not None}
    if _OPENAI_FIELDS.isdisjoint(fields):
        return fields
    if fields.get("best_of") == fields.get("n", 1):
        del fields["best_of"]
    # vLLM wants this false beside `continue_final_message`, so its clients send both.
    opens_a_turn = not fields.get("continue_final_message")
    if fields.pop("add_generation_prompt", opens_a_turn) != opens_a_turn:
        raise unsupported(
            "add_generation_prompt", ", but as the opposite of 'continue_final_message'"
        )
    if top := fields.pop("top_logprobs", 0):
        if not fields.get("logprobs"):
            raise bad_field("top_logprobs", "needs 'logprobs' to be true")
        fields["logprobs"] = top
    if (schema := _schema(fields.pop("response_format", {"type": "text"}))) is not None:
        fields["json_schema"] = schema
    if isinstance(caching := fields.get("prompt_cache_options"), dict) and caching.get("prewarm"):
        raise unsupported("prompt_cache_options.prewarm")  # no hint: it asks for no answer
    for name in [name for name in fields if name in _OPENAI_FIELDS]:
        value = fields.pop(name)
        if name in SPELLINGS:  # it is only another name; those above have other values too
            fields[SPELLINGS[name].name] = value
        elif name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            raise unsupported(name)
    return fields


def typed_fields(texts: Mapping[str, str]) -> dict[str, Any]:
    """Give types to fields that came as text (XADD, CSV cells, flags), for `parse_request`."""
    return {name: _typed(name, text) for name, text in texts.items()}


def closest_field(name: str) -> str | None:
    """The request field that `name` is probably a misspelling of."""
    matches = difflib.get_close_matches(name[:64].lower(), FIELDS, n=1, cutoff=0.75)
    return matches[0] if matches else None


def unknown_field(name: object) -> InvalidRequest:
    meant = closest_field(name) if isinstance(name, str) else None
    field = bad_field(name, "").field if isinstance(name, str) else None
    hint = f"; did you mean {meant!r}?" if meant else ""
    return InvalidRequest(f"unknown field {shown(name)}{hint}", Code.UNKNOWN_FIELD, field)


def check_name(field: str, name: str) -> None:
    """Names end up in keys and logs, so they are short and hold no control characters."""
    check_text(field, name)
    size = len(name.encode())
    if not 0 < size <= limits.NAME_BYTES or _CONTROL.search(name):
        raise bad_field(
            field,
            f"must be 1 to {limits.NAME_BYTES} bytes with no control characters, not {shown(name)}",
        )


def check_text(field: str, text: object) -> None:
    plain_text(field, a_text(field, text))


def _schema(response_format: object) -> object:
    if isinstance(response_format, type):  # a Pydantic class, as OpenAI's client takes it
        return response_format
    given = an_object("response_format", response_format)
    kind = given.get("type")
    if kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if kind != "json_schema":
        raise unsupported("response_format.type", f" as {shown(kind)}")
    wrapper = an_object("response_format.json_schema", given.get("json_schema"))
    return an_object("response_format.json_schema.schema", wrapper.get("schema"))


def _typed(name: str, text: str) -> Any:
    field = FIELDS.get(name) or SPELLINGS.get(name)
    if field is None or (field.type is str and not field.json_if):
        return text
    if field.type is bool:
        return _BOOLEANS.get(text.strip().lower(), text)
    if field.json_if and not text.lstrip().startswith(field.json_if):
        return text
    if len(text) > limits.VALUES and json_size(text.encode(errors="replace")).is_too_large:
        raise too_many_values(name)
    try:
        return msgspec.json.decode(text)
    except RecursionError:
        raise too_deep(name) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        if field.json_if:
            return text
        if field.type in (list, dict):
            raise bad_field(name, f"is not JSON: {error}", Code.MALFORMED) from None
    try:
        return float(text)  # spellings that JSON lacks, such as ".5"
    except ValueError:
        return _BOOLEANS.get(text.strip().lower(), text)


def _accept_shorthands(fields: dict[str, Any]) -> None:
    if type(fields.get("id")) is int:
        fields["id"] = str(fields["id"])
    if isinstance(stop := fields.get("stop"), str) and stop:
        fields["stop"] = [stop]
    for name in ("logprobs", "prompt_logprobs"):
        if isinstance(fields.get(name), bool):
            fields[name] = 0 if fields[name] else None
    if isinstance(tools := fields.get("tools"), list):
        fields["tools"] = [chat.plain_tool(f"tools[{at}]", tool) for at, tool in enumerate(tools)]
    if isinstance(fields.get("tool_choice"), dict):
        fields |= chat.with_allowed_tools(fields.get("tools"), fields["tool_choice"])
    match fields:
        case {"prompt": [int(), *_]} if "prompt_token_ids" not in fields:
            fields["prompt_token_ids"] = fields.pop("prompt")
        case {"messages": [*turns]} if all(isinstance(turn, dict) for turn in turns):
            fields["messages"] = [
                chat.plain_message(f"messages[{at}]", turn) for at, turn in enumerate(turns)
            ]
    for name, value in fields.items():
        whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        if whole and FIELDS[name].type is int:
            fields[name] = int(value)  # data frames write 8 as 8.0 in a column with gaps


def _token_key(token: object) -> str:
    digits = str(token) if isinstance(token, Integral) and 0 <= int(token) < 2**31 else token
    if isinstance(digits, str) and re.fullmatch(r"[0-9]{1,10}", digits) and int(digits) < 2**31:
        return str(int(digits))
    raise bad_field("logit_bias", f"has the key {shown(token)}, which is not a token id")


def _drop_idle(fields: dict[str, Any]) -> None:
    """Clients send values that ask for nothing. A request is the same one without them."""
    for name in _IDLE.keys() & fields.keys():
        if fields[name] == _IDLE[name]:
            del fields[name]
    if "messages" not in fields:
        if fields.get("reasoning_effort") == "none":
            del fields["reasoning_effort"]
        if fields.get("max_tokens") == PROMPT_MAX_TOKENS:
            del fields["max_tokens"]
    if "labels" not in fields and fields.get("scores") is False:
        del fields["scores"]
    if "tools" not in fields:
        fields.pop("parallel_tool_calls", None)
        fields.pop("prefer_strict", None)
        if fields.get("tool_choice") == "none":
            del fields["tool_choice"]


def _name_the_field(message: str, fields: Mapping[str, Any]) -> InvalidRequest:
    location = _LOCATION.search(message)
    if not location:
        return InvalidRequest(message[:200])
    path = location[1].removesuffix("[...]")  # some value of a map
    if path in FIELDS and FIELDS[path].choices:
        reason = f"expected one of {', '.join(FIELDS[path].choices)}"
    else:
        reason = message[: location.start()].replace("`", "").replace(" | null", "")
        reason = reason[0].lower() + reason[1:]
    value = f"is {shown(fields[path])}" if path in fields else ""
    return bad_field(path, f"{value}: {reason}")


def _check_inputs(request: Request) -> None:
    for name, value in request.inputs.items():
        # An empty document gets a score: a search that finds one must still be ranked.
        if not value and name != "document" and not (request.prefix and name == "prompt"):
            raise bad_field(name, "is empty", Code.EMPTY_PROMPT)
        if isinstance(value, list) and name != "messages":
            if not 0 <= min(value) <= max(value) < 2**31:
                raise bad_field(name, "holds an id outside the vocabulary", Code.INVALID_TOKEN)
            if request.prompt_name is not None:
                raise bad_field("prompt_name", "needs text in 'embed', not token ids")


def _check_declared(request: Request, field: Field) -> None:
    """Of a field that the request uses."""
    name, value = field.name, getattr(request, field.name)
    if field.needs and not request.uses(field.needs):
        raise bad_field(name, f"needs {field.needs!r}")
    if field.role == "chat" and request.messages is None:
        raise bad_field(name, "needs 'messages': a plain prompt has no chat template")
    if field.not_with and request.uses(field.not_with):
        raise bad_field(field.not_with, f"cannot be combined with {name!r}")
    if field.within_max_tokens and value > request.output_limit:
        raise bad_field(name, f"is {value}, more than 'max_tokens' of {request.output_limit}")
    if field.is_name:
        check_name(name, value)
    if isinstance(value, str) and len(value) > limits.LONG_TEXT:
        check_filled(field.name, value)
    _check_size(field, value)


def _check_size(field: Field, value: object) -> None:
    if (most := field.most_bytes) and _is_larger(value, most):
        raise bad_field(field.name, f"is over the limit of {most} bytes", Code.TOO_LARGE)


def _is_larger(value: object, most_bytes: int) -> bool:
    if isinstance(value, str):
        short = value.isascii() or 4 * len(value) <= most_bytes
        return len(value if short else value.encode()) > most_bytes
    return len(msgspec.json.encode(value)) > most_bytes


def _check_chat(request: Request) -> None:
    if request.messages is None:
        return
    if request.tools:
        chat.check_tools(request.tools, request.tool_choice)
    for index, turn in enumerate(request.messages):
        chat.check_message(f"messages[{index}]", turn)
    if has_images(request.messages):
        check_images(request.messages)
    chat.check_template_variables(request.chat_template_kwargs or {})
    if request.continue_final_message:
        last = request.messages[-1]
        if last["role"] != "assistant" or last.get("tool_calls"):
            problem = "needs a last message from the assistant, with no calls"
            raise bad_field("continue_final_message", problem)
        if request.must_call:
            raise bad_field("continue_final_message", "cannot be combined with a required call")


def _check_combination(request: Request) -> None:
    if request.max_tokens == 0 and request.prompt_logprobs is None:
        raise bad_field("max_tokens", "is 0: expected int >= 1, unless with 'prompt_logprobs'")
    if request.prefix and request.prompt_token_ids:
        raise bad_field("prefix", "needs 'prompt' or 'messages', not 'prompt_token_ids'")
    if request.labels:
        if len(set(request.labels)) < len(request.labels):
            raise bad_field("labels", "holds the same label twice")
        if request.callable_tools:
            raise bad_field("labels", "cannot be combined with 'tools' that may be called")
    if request.webhook is not None and not request.webhook.startswith(("http://", "https://")):
        raise bad_field("webhook", f"must be an http(s) URL: {shown(request.webhook)}")
