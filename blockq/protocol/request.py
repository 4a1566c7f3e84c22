"""A request, and the one place that decides whether its fields are valid."""

import difflib
import re
from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from blockq.protocol import chat, limits
from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.protocol.errors import shown as shown
from blockq.protocol.images import check_images, has_images
from blockq.protocol.kinds import INPUTS, Kind, check_kind
from blockq.protocol.kinds import PROMPT_FIELDS as PROMPT_FIELDS
from blockq.protocol.spellings import OPENAI_FIELDS, plain_message, respelled
from blockq.protocol.spellings import SPELLINGS as SPELLINGS
from blockq.protocol.values import PlainValues, plain_text, too_deep, too_many_containers
from blockq.protocol.vectors import Encoding

Priority = Literal["interactive", "normal", "bulk"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Truncate = Literal["start", "end", "none"]

DEFAULT_TTL = 7 * 86_400
PROMPT_MAX_TOKENS = 256  # for a raw prompt, which a base model would continue for ever
_GUESSED_OUTPUT = 256  # a huge limit usually means "until the end", and is not reached
_MOST_CHUNKS = 1000

_Seconds = Annotated[float, Meta(gt=0, le=limits.SECONDS)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=limits.STOP_LENGTH)]
_Label = Annotated[str, Meta(min_length=1)]
_Tokens = Annotated[int, Meta(ge=0, le=limits.MAX_TOKENS)]
_Count = Annotated[int, Meta(ge=1, lt=2**31)]
_Alternatives = Annotated[int, Meta(ge=0, le=limits.LOGPROBS)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


class Request(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """Valid fields, as `parse_request` returns them. A sampling field of None is the model's."""

    id: str | None = None
    model: Annotated[str, Meta(max_length=1024)] | None = None  # see blockq/protocol/catalog.py
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    prompt_token_ids: list[int] | None = None
    prefix: str | None = None

    embed: str | list[int] | None = None
    dimensions: _Count | None = None
    prompt_name: Annotated[str, Meta(max_length=limits.NAME_BYTES)] | None = None
    encoding_format: Encoding | None = None  # of the vector in Redis; None is bytes
    query: str | None = None
    document: str | None = None
    classify: str | None = None

    truncate: Truncate | None = None  # what a long input loses; None is the tokenizer's choice
    truncate_prompt_tokens: _Count | None = None  # in all, special tokens included
    max_tokens_per_query: _Count | None = None
    max_tokens_per_doc: _Count | None = None
    max_chunks_per_doc: Annotated[int, Meta(ge=1, le=_MOST_CHUNKS)] = 1

    tools: Annotated[list[chat.Tool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: str | dict[str, Any] | None = None  # None is "auto"
    parallel_tool_calls: bool = True
    prefer_strict: bool = False  # tools that do not say `strict` are held to it where they can be
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    max_reasoning_tokens: _Tokens | None = None

    max_tokens: _Tokens | None = None  # see `output_limit`; 0 only with `prompt_logprobs`
    min_tokens: _Tokens = 0
    stop: Annotated[list[_Stop], Meta(max_length=limits.STOPS)] = []
    ignore_eos: bool = False

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None  # 0 and -1 turn it off
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    # The keys are token ids, as text.
    logit_bias: Annotated[dict[str, _Bias], Meta(max_length=limits.BIASES)] | None = None

    stream: bool = False
    n: Annotated[int, Meta(ge=1, le=limits.VARIANTS)] = 1
    logprobs: _Alternatives | None = None
    prompt_logprobs: _Alternatives | None = None
    labels: Annotated[list[_Label], Meta(min_length=1, max_length=limits.LABELS)] | None = None
    whole_labels: bool = False  # a label's score includes that the answer ends after it
    json_schema: dict[str, Any] | None = None

    priority: Priority = "normal"
    tenant: str = "default"
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    timeout: _Seconds | None = None
    ttl: _Seconds = DEFAULT_TTL
    metadata: Any = None
    webhook: Annotated[str, Meta(max_length=2048)] | None = None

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
        values = ((name, getattr(self, name)) for name in INPUTS[self.kind])
        return {name: value for name, value in values if value is not None}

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
        return self.n * min(self.output_limit, _GUESSED_OUTPUT) if self.kind == "generate" else 0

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
        return bool(getattr(self, name) != getattr(_DEFAULTS, name))

    def fields(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        if fields.get("ttl") == DEFAULT_TTL:  # msgspec omits a default by identity, not by value
            del fields["ttl"]
        return fields


_DEFAULTS = Request()
FIELDS = frozenset(Request.__struct_fields__)
_TEXT_FIELDS = frozenset(
    {"id", "prompt", "prefix", "priority", "tenant", "cache_salt", "webhook", "reasoning_effort"}
    | {"embed", "prompt_name", "encoding_format", "query", "document", "classify", "model"}
    | {"truncate"}
)
_BOOLEAN_FIELDS = frozenset(
    {"ignore_eos", "stream", "parallel_tool_calls", "continue_final_message", "whole_labels"}
    | {"add_generation_prompt", "prefer_strict"}
)
_JSON_FIELDS = frozenset(
    {"messages", "prompt_token_ids", "labels", "json_schema", "response_format"}
    | {"tools", "chat_template_kwargs", "logit_bias"}
)
_WHOLE_FIELDS = frozenset(
    {"max_tokens", "min_tokens", "max_reasoning_tokens", "top_k", "seed", "n"}
    | {"logprobs", "prompt_logprobs", "dimensions", "truncate_prompt_tokens"}
    | {"max_tokens_per_query", "max_tokens_per_doc", "max_chunks_per_doc"}
)
_CHAT_FIELDS = frozenset(
    {"tools", "chat_template_kwargs", "continue_final_message"}
    | {"reasoning_effort", "max_reasoning_tokens"}
)
_WORDS = {"priority": PRIORITIES, "reasoning_effort": get_args(Effort)}
_WORDS |= {"encoding_format": get_args(Encoding), "truncate": get_args(Truncate)}
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_LOCATION = re.compile(r" - at `(?:key` in `)?\$\.?(.*)`$")


def parse_request(given: Mapping[Any, Any]) -> Request:
    """Check fields that have their types already (Python, JSON, msgpack). None means left out."""
    for name in given:
        if name not in FIELDS and name not in OPENAI_FIELDS:
            raise unknown_field(name)
    plain, spelled = PlainValues(), respelled(given)
    if isinstance(biases := spelled.get("logit_bias"), dict):
        spelled["logit_bias"] = {_token_key(token): bias for token, bias in biases.items()}
    plain_fields = ((name, plain.of(name, value)) for name, value in spelled.items())
    fields = {name: value for name, value in plain_fields if value is not None}
    _accept_shorthands(fields)
    _drop_idle(fields)
    try:
        request = msgspec.convert(fields, Request)
    except msgspec.ValidationError as error:
        raise _name_the_field(str(error), fields) from None
    check_kind([name for name in fields if request.uses(name)])
    _check_inputs(request)
    _check_chat(request, fields)
    _check_lengths(request)
    _check_combination(request)
    for name in ("id", "tenant", "prefix"):
        if name in fields:
            check_name(name, fields[name])
    return request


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
    if not isinstance(text, str):
        raise bad_field(field, f"must be text, not {shown(text)}")
    plain_text(field, text)


def _typed(name: str, text: str) -> Any:
    if name in _TEXT_FIELDS or not (name in FIELDS or name in SPELLINGS):
        return text
    if name in _BOOLEAN_FIELDS:
        return _BOOLEANS.get(text.strip().lower(), text)
    opening = {"stop": ("[",), "metadata": ("{", "["), "tool_choice": ("{",)}.get(name)
    if opening and not text.lstrip().startswith(opening):
        return text
    if len(text) > limits.CONTAINERS and text.count("[") + text.count("{") > limits.CONTAINERS:
        raise too_many_containers(name)
    try:
        return msgspec.json.decode(text)
    except RecursionError:
        raise too_deep(name) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        if name in _JSON_FIELDS:
            raise bad_field(name, f"is not JSON: {error}", Code.MALFORMED) from None
    if opening:
        return text
    try:
        return float(text)  # spellings that JSON lacks, such as ".5"
    except ValueError:
        return _BOOLEANS.get(text.strip().lower(), text)


def _accept_shorthands(fields: dict[str, Any]) -> None:
    if type(fields.get("id")) is int:
        fields["id"] = str(fields["id"])
    if fields.get("stop") == "":
        del fields["stop"]
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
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
            fields["messages"] = [plain_message(f"messages[{at}]", t) for at, t in enumerate(turns)]
    for name in _WHOLE_FIELDS.intersection(fields):
        value = fields[name]
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            fields[name] = int(value)  # data frames write 8 as 8.0 in a column with gaps


def _token_key(token: object) -> str:
    digits = str(token) if isinstance(token, Integral) and 0 <= int(token) < 2**31 else token
    if isinstance(digits, str) and re.fullmatch(r"[0-9]{1,10}", digits) and int(digits) < 2**31:
        return str(int(digits))
    raise bad_field("logit_bias", f"has the key {shown(token)}, which is not a token id")


def _drop_idle(fields: dict[str, Any]) -> None:
    """Clients send values that ask for nothing. A request is the same one without them."""
    idle: dict[str, Any] = {"tools": [], "chat_template_kwargs": {}, "logit_bias": {}}
    idle |= {"tool_choice": "auto", "model": ""}
    if "messages" not in fields:
        idle |= {"reasoning_effort": "none", "max_tokens": PROMPT_MAX_TOKENS}
    for name in idle.keys() & fields.keys():
        if fields[name] == idle[name]:
            del fields[name]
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
    if path in _WORDS:
        reason = f"expected one of {', '.join(_WORDS[path])}"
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


def _check_chat(request: Request, fields: Mapping[str, Any]) -> None:
    if request.tools or request.tool_choice is not None:
        chat.check_tools(request.tools or (), request.tool_choice)
        if not request.tools:
            raise bad_field("tool_choice", "needs 'tools'")
    if request.messages is None:
        for name in filter(request.uses, sorted(_CHAT_FIELDS.intersection(fields))):
            raise bad_field(name, "needs 'messages': a plain prompt has no chat template")
        return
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


def _check_lengths(request: Request) -> None:
    if request.max_tokens == 0 and request.prompt_logprobs is None:
        raise bad_field("max_tokens", "is 0: expected int >= 1, unless with 'prompt_logprobs'")
    if request.min_tokens > request.output_limit:
        problem = f"is {request.min_tokens}, more than 'max_tokens' of {request.output_limit}"
        raise bad_field("min_tokens", problem)


def _check_combination(request: Request) -> None:
    if request.prefix and request.prompt_token_ids:
        raise bad_field("prefix", "needs 'prompt' or 'messages', not 'prompt_token_ids'")
    if request.labels:
        if request.n > 1 or request.json_schema is not None:
            raise bad_field("labels", "cannot be combined with 'n' or 'json_schema'")
        if len(set(request.labels)) < len(request.labels):
            raise bad_field("labels", "holds the same label twice")
        for name in filter(request.uses, ("prompt_logprobs", "logit_bias", "min_tokens")):
            raise bad_field("labels", f"cannot be combined with {name!r}")
        if request.callable_tools:
            raise bad_field("labels", "cannot be combined with 'tools' that may be called")
    elif request.whole_labels:
        raise bad_field("whole_labels", "needs 'labels'")
    if request.webhook is not None and not request.webhook.startswith(("http://", "https://")):
        raise bad_field("webhook", f"must be an http(s) URL: {shown(request.webhook)}")
    metadata = request.metadata
    if metadata is not None and len(msgspec.json.encode(metadata)) > limits.METADATA_BYTES:
        message = f"is over the limit of {limits.METADATA_BYTES} bytes"
        raise bad_field("metadata", message, Code.TOO_LARGE)
