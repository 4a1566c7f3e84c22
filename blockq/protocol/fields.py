"""Every field of a request, declared once, and which fields go with each kind of request.

A field's checks, flag, column, place in digests, way to an upstream server and row in
docs/requests.md all follow from its declaration. After a change, run `make docs`.

Each has a bound: its choices, a range or a length in `Meta`, or `most_items` or `most_bytes`.
`Meta` also judges the requests that a queue holds already, so tighten a bound with the other two.
"""

from collections.abc import Collection, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import UNSET, Meta

from blockq.protocol import limits
from blockq.protocol.chat import Tool
from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.protocol.vectors import Encoding

Kind = Literal["generate", "embed", "rerank", "classify"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Priority = Literal["interactive", "normal", "bulk"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

Role = Literal[
    # These change the answer.
    "input",  # what the model reads. It decides the request's kind
    "answer",  # what is asked of the model. Each engine has code for it
    "chat",  # the same, but only with `messages`
    "sampling",  # a plain value, which an upstream server gets as it is, or else is refused
    # These do not.
    "delivery",  # when and how the answer comes. A resumed run keeps a row if only these differ
    "address",  # whose answer it is. Requests that differ only in these can share one
    "storage",  # how KV or a result is kept. An id may be sent again with other values
]

DEFAULT_TTL = 7 * 86_400
PROMPT_MAX_TOKENS = 256  # for a raw prompt, which a base model would continue for ever


class Field(msgspec.Struct, frozen=True, eq=False):
    """What is declared of a field beside its type, its range and its default."""

    role: Role
    help: str
    kinds: tuple[Kind, ...] = ("generate",)  # of the requests that take it
    unset: str = ""  # what holds without it, in words, where its default does not say
    idle: Any = UNSET  # a value that clients send to ask for nothing; it is dropped

    # Checks beyond its type and range.
    needs: str = ""  # a field that must be given too
    not_with: str = ""  # a field that must not
    within_max_tokens: bool = False
    is_name: bool = False  # it ends up in keys and logs; see `check_name`
    most_items: int | None = None  # of a list
    most_bytes: int | None = None  # of a text, and of anything else as JSON

    # How people write it.
    spelling: str = ""  # OpenAI's name, which is taken everywhere; see `respelled`
    in_responses: str = ""  # its path in a call of the Responses API, if that is not its name
    json_if: tuple[str, ...] = ()  # as text it is JSON if it starts so, and otherwise just text
    flag: Literal["value", "file", "none"] = "value"  # "file" takes a file's name as well
    column: bool = True  # False if a table's column of this name is far more often data

    # What it does.
    adds: str = ""  # a field of the result that comes only on request
    prolongs: bool = False  # with it, an answer takes more work than `max_tokens` of 1 suggests
    ordered: bool = False  # the order of its keys changes the answer

    # The upstream servers that take it, each with its name there, or "" for the same.
    upstream: Mapping[str, str] = {}
    neutral: tuple[float, ...] = ()  # values that change nothing, and so need no server's support

    # These are read from its annotation.
    name: str = ""
    default: Any = None
    type: Any = None  # str, int, float, bool, list, dict or Any; of several, the first
    choices: tuple[str, ...] = ()
    bounds: Meta = Meta()

    @property
    def limit(self) -> float | None:
        """Its largest value, or else length, or else size in bytes."""
        size = limits.NAME_BYTES if self.is_name else self.most_bytes
        return self.bounds.le or self.bounds.max_length or self.most_items or size


def _input(help: str, kind: Kind, most_items: int | None = None) -> Field:
    """A text may fill its request: a worker reads only as much of it as the model has room for."""
    return Field("input", help, (kind,), most_items=most_items, most_bytes=limits.REQUEST_BYTES)


def _at(*servers: str, **renamed: str) -> dict[str, str]:
    return dict.fromkeys(servers, "") | renamed


_EVERY_SERVER = _at("vllm", "sglang", "llamacpp", "ollama", "openai")
_POOLED: tuple[Kind, ...] = ("embed", "rerank", "classify")

_Seconds = Annotated[float, Meta(gt=0, le=limits.SECONDS)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=limits.STOP_LENGTH)]
_Label = Annotated[str, Meta(min_length=1)]
_Tokens = Annotated[int, Meta(ge=0, le=limits.MAX_TOKENS)]
_Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Alternatives = Annotated[int, Meta(ge=0, le=limits.LOGPROBS)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


class RequestFields(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """Stored digests depend on the order of the `ordered` fields, and of those of "delivery"."""

    prompt: Annotated[
        str | None, _input("text to continue, as it is, with no chat template", "generate")
    ] = None
    messages: Annotated[
        list[dict[str, Any]] | None,
        Field(
            "input",
            "a conversation: a JSON list of `role` and `content`",
            most_items=limits.MESSAGES,
            in_responses="input",
        ),
    ] = None
    prompt_token_ids: Annotated[
        list[int] | None,
        Field("input", "token ids to continue, as a JSON list", most_items=limits.TOKEN_IDS),
    ] = None
    embed: Annotated[
        str | list[int] | None,
        _input(
            "text to embed; with a file, a template such as `{text}`", "embed", limits.TOKEN_IDS
        ),
    ] = None
    query: Annotated[
        str | None, _input("what a reranker scores for; with a file, also a template", "rerank")
    ] = None
    document: Annotated[
        str | None, _input("what a reranker scores; with a file, a template", "rerank")
    ] = None
    classify: Annotated[
        str | None, _input("text for a classifier; with a file, a template", "classify")
    ] = None

    model: Annotated[
        Annotated[str, Meta(max_length=1024)] | None,
        Field(
            "answer",
            "the served model, adapter or alias that answers",
            KINDS,
            unset="the first",
            idle="",
            column=False,
        ),
    ] = None
    prefix: Annotated[
        str | None,
        Field("answer", "a named prompt to put first; in a chat, the system message", is_name=True),
    ] = None
    max_tokens: Annotated[
        _Tokens | None,
        Field(
            "answer",
            "the most tokens to make, thoughts included; 0 only with `prompt_logprobs`",
            unset=f"no limit in a chat, else {PROMPT_MAX_TOKENS}",
            spelling="max_completion_tokens",
            in_responses="max_output_tokens",
        ),
    ] = None
    stop: Annotated[
        Annotated[list[_Stop], Meta(max_length=limits.STOPS)],
        Field(
            "answer",
            "text before which the answer ends, or a JSON list; the flag may be repeated",
            idle="",
            json_if=("[",),
        ),
    ] = []
    n: Annotated[
        Annotated[int, Meta(ge=1, le=limits.VARIANTS)],
        Field(
            "answer",
            "variants to make; several are sampled, unless `temperature` is 0",
            not_with="labels",
            adds="choices",
            prolongs=True,
        ),
    ] = 1
    json_schema: Annotated[
        dict[str, Any] | None,
        Field(
            "answer",
            "a JSON schema that the answer follows",
            not_with="labels",
            spelling="response_format",
            most_bytes=limits.SCHEMA_BYTES,
            in_responses="text.format.schema",
            flag="file",
            prolongs=True,
            ordered=True,
        ),
    ] = None
    logprobs: Annotated[
        _Alternatives | None,
        Field(
            "answer",
            "give each token's log-probability, with this many alternatives",
            spelling="top_logprobs",
            in_responses="top_logprobs",
            adds="logprobs",
        ),
    ] = None
    labels: Annotated[
        Annotated[list[_Label], Meta(min_length=1, max_length=limits.LABELS)] | None,
        Field(
            "answer",
            "answers to score in place of generating; in a flag or a cell also as `yes,no`",
            most_bytes=limits.LABELS_BYTES,
            prolongs=True,
        ),
    ] = None
    scores: Annotated[
        bool,
        Field(
            "answer",
            "give the score of each of `labels`; to find only the best one is faster",
            unset="true, but false in `run` and `table`",
        ),
    ] = True
    whole_labels: Annotated[
        bool,
        Field(
            "answer",
            "a label's score includes that the answer ends there, as it always does where one "
            "label begins another",
            needs="labels",
            prolongs=True,
        ),
    ] = False
    prompt_logprobs: Annotated[
        _Alternatives | None,
        Field(
            "answer",
            "give the log-probability of each token of the prompt, with this many alternatives",
            not_with="labels",
            adds="prompt_logprobs",
        ),
    ] = None

    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=100)] | None,
        Field("sampling", "0 is greedy", unset="the model's", upstream=_EVERY_SERVER),
    ] = None
    top_p: Annotated[
        _Share | None,
        Field(
            "sampling",
            "sample from the likeliest tokens that add up to this",
            unset="the model's",
            upstream=_EVERY_SERVER,
        ),
    ] = None
    top_k: Annotated[
        Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None,
        Field(
            "sampling",
            "sample from this many of the likeliest tokens; 0 and -1 mean all",
            unset="the model's",
            upstream=_at("vllm", "sglang", "llamacpp", "ollama"),
            neutral=(0, -1),
        ),
    ] = None
    min_p: Annotated[
        _Share | None,
        Field(
            "sampling",
            "drop tokens below this share of the likeliest",
            unset="the model's",
            upstream=_at("vllm", "sglang", "llamacpp", "ollama"),
            neutral=(0,),
        ),
    ] = None
    seed: Annotated[
        Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None,
        Field("sampling", "makes sampling repeatable", unset="random", upstream=_EVERY_SERVER),
    ] = None
    repetition_penalty: Annotated[
        Annotated[float, Meta(ge=0.01, le=100)] | None,
        Field(
            "sampling",
            "above 1, tokens seen before are less likely",
            unset="the model's",
            upstream=_at("vllm", "sglang", llamacpp="repeat_penalty", ollama="repeat_penalty"),
            neutral=(1,),
        ),
    ] = None
    presence_penalty: Annotated[
        _Penalty | None,
        Field(
            "sampling",
            "taken off the logits of tokens already made",
            unset="the model's",
            upstream=_EVERY_SERVER,
        ),
    ] = None
    frequency_penalty: Annotated[
        _Penalty | None,
        Field(
            "sampling",
            "taken off a token's logit for each time that it was made",
            unset="the model's",
            upstream=_EVERY_SERVER,
        ),
    ] = None
    logit_bias: Annotated[
        Annotated[dict[str, _Bias], Meta(max_length=limits.BIASES)] | None,
        Field(
            "sampling",
            "a JSON object of token ids, each with a number from -100 to 100 to add to its logit",
            idle={},
            not_with="labels",
            upstream=_at("vllm", "sglang", "llamacpp", "openai"),
        ),
    ] = None
    min_tokens: Annotated[
        _Tokens,
        Field(
            "sampling",
            "tokens to make before an end token or a stop string may end the answer",
            not_with="labels",
            within_max_tokens=True,
            prolongs=True,
            upstream=_at("vllm", "sglang"),
        ),
    ] = 0
    ignore_eos: Annotated[
        bool,
        Field(
            "sampling",
            "go on past the model's end tokens",
            upstream=_at("vllm", "sglang", "llamacpp"),
        ),
    ] = False

    tools: Annotated[
        Annotated[list[Tool], Meta(max_length=limits.TOOLS)] | None,
        Field(
            "chat",
            "the functions that the model may call, as a JSON list",
            idle=[],
            most_bytes=limits.TOOLS_BYTES,
            flag="file",
            adds="tool_calls",
            ordered=True,
        ),
    ] = None
    tool_choice: Annotated[
        str | dict[str, Any] | None,
        Field(
            "chat",
            "`auto`, `none`, `required`, or an object that names one function or `allowed_tools`; "
            "in a flag or a cell also a function's name",
            unset="auto",
            idle="auto",
            needs="tools",
            most_bytes=limits.CHOICE_BYTES,
            json_if=("{",),
            prolongs=True,
        ),
    ] = None
    parallel_tool_calls: Annotated[bool, Field("chat", "allow several calls in one answer")] = True
    prefer_strict: Annotated[
        bool,
        Field("chat", "hold a tool that leaves out `strict` to its schema, where that is possible"),
    ] = False
    reasoning_effort: Annotated[
        Effort | None,
        Field(
            "chat",
            "how much to think",
            unset="the model's",
            in_responses="reasoning.effort",
            adds="reasoning",
        ),
    ] = None
    max_reasoning_tokens: Annotated[
        _Tokens | None,
        Field(
            "chat",
            "the most tokens to think for",
            adds="reasoning",
            upstream=_at(vllm="thinking_token_budget", llamacpp="thinking_budget_tokens"),
        ),
    ] = None
    chat_template_kwargs: Annotated[
        dict[str, Any] | None,
        Field(
            "chat",
            "the chat template's variables, as a JSON object",
            idle={},
            most_bytes=limits.VARIABLES_BYTES,
            adds="reasoning",
            ordered=True,
            upstream=_at("vllm", "sglang", "llamacpp"),
        ),
    ] = None
    continue_final_message: Annotated[
        bool,
        Field(
            "chat",
            "go on with the last message, which is the assistant's",
            spelling="add_generation_prompt",
        ),
    ] = False

    dimensions: Annotated[
        _Count | None, Field("answer", "keep only this many numbers of an embedding", ("embed",))
    ] = None
    prompt_name: Annotated[
        Annotated[str, Meta(max_length=limits.NAME_BYTES)] | None,
        Field("answer", "which of an embedder's prompts to put first, as `query`", ("embed",)),
    ] = None
    encoding_format: Annotated[
        Encoding | None,
        # A command decodes a vector whatever its form.
        Field("storage", "the form of an embedding in Redis", ("embed",), "bytes", flag="none"),
    ] = None
    truncate: Annotated[
        Literal["start", "end", "none"] | None,
        Field(
            "answer",
            "what a long text to embed or score loses; with `none` it fails",
            _POOLED,
            unset="the tokenizer's",
            column=False,
        ),
    ] = None
    truncate_prompt_tokens: Annotated[
        _Count | None,
        Field("answer", "cut what is embedded or scored to this many tokens in all", _POOLED),
    ] = None
    max_tokens_per_query: Annotated[
        _Count | None, Field("answer", "cut a reranker's query to this many tokens", ("rerank",))
    ] = None
    max_tokens_per_doc: Annotated[
        _Count | None, Field("answer", "cut a reranker's document to this many tokens", ("rerank",))
    ] = None
    max_chunks_per_doc: Annotated[
        Annotated[int, Meta(ge=1, le=limits.CHUNKS)],
        Field("answer", "score a long document by the best of so many parts", ("rerank",)),
    ] = 1

    id: Annotated[
        str | None,
        Field(
            "address",
            "the same id and content again is the same request",
            KINDS,
            unset="random",
            is_name=True,
        ),
    ] = None
    metadata: Annotated[
        Any,
        Field(
            "address",
            "text or JSON that comes back with the result",
            KINDS,
            most_bytes=limits.METADATA_BYTES,
            json_if=("{", "["),
            adds="metadata",
        ),
    ] = None
    webhook: Annotated[
        Annotated[str, Meta(max_length=2048)] | None,
        Field("address", "a URL to call with the result; its host must be allowed", KINDS),
    ] = None
    priority: Annotated[
        Priority, Field("delivery", "who goes first; the rows of a file are `bulk`", KINDS)
    ] = "normal"
    tenant: Annotated[
        str, Field("delivery", "tenants of one priority get equal shares", KINDS, is_name=True)
    ] = "default"
    timeout: Annotated[
        _Seconds | None,
        Field("delivery", "seconds from acceptance until it expires, waiting or running", KINDS),
    ] = None
    ttl: Annotated[
        _Seconds, Field("delivery", "seconds for which the result stays", KINDS, "7 days")
    ] = DEFAULT_TTL
    stream: Annotated[bool, Field("delivery", "publish the text as it is made")] = False
    cache_salt: Annotated[
        Annotated[str, Meta(min_length=1, max_length=1024)] | None,
        Field(
            "storage",
            "only requests with the same salt reuse each other's KV; all share named prompts",
            KINDS,
            upstream=_at("vllm", "sglang"),
        ),
    ] = None


def _read(name: str, annotation: Any, default: Any) -> Field:
    held, *notes = get_args(annotation)
    if get_origin(held) in (Union, UnionType):
        held = get_args(held)[0]
    if get_origin(held) is Annotated:
        held, *bounds = get_args(held)
        notes = bounds + notes
    *bounds, field = notes
    choices = get_args(held) if get_origin(held) is Literal else ()
    read: Field = msgspec.structs.replace(
        field,
        name=name,
        default=default,
        type=str if choices else get_origin(held) or held,
        choices=choices,
        bounds=bounds[0] if bounds else Meta(),
    )
    return read


FIELDS = {
    name: _read(name, RequestFields.__annotations__[name], default)
    for name, default in msgspec.structs.asdict(RequestFields()).items()
}
SPELLINGS = {field.spelling: field for field in FIELDS.values() if field.spelling}


def with_role(*roles: Role) -> tuple[str, ...]:
    """The names of those fields, in the order of their declarations."""
    return tuple(name for name, field in FIELDS.items() if field.role in roles)


def with_trait(trait: str) -> tuple[str, ...]:
    """The names of the fields that set this attribute of `Field`, in that order too."""
    return tuple(name for name, field in FIELDS.items() if getattr(field, trait))


INPUT_FIELDS = with_role("input")
# A request has one prompt, or all the inputs of another kind.
INPUTS = {
    kind: tuple(name for name in INPUT_FIELDS if kind in FIELDS[name].kinds) for kind in KINDS
}
PROMPT_FIELDS = INPUTS["generate"]
POOLED_FIELDS = tuple(name for name in INPUT_FIELDS if name not in PROMPT_FIELDS)

_KIND_WORDS: dict[Kind, tuple[str, str]] = {
    "generate": ("generate text", "'prompt' or 'messages'"),
    "embed": ("embed texts", "'embed'"),
    "rerank": ("score documents", "'query' and 'document'"),
    "classify": ("classify texts", "'classify'"),
}


def kind_of(names: Collection[str]) -> Kind:
    """Of a request that has these fields. With no input at all, it is one that lacks its prompt."""
    return next((owner(name) for name in INPUT_FIELDS if name in names), "generate")


def owner(name: str) -> Kind:
    """A kind of request that can have this field."""
    return FIELDS[name].kinds[0] if name in FIELDS else "generate"


def applies(name: str, kind: Kind) -> bool:
    """A name that is no field's is one of OpenAI's, which are for generating."""
    return kind in FIELDS[name].kinds if name in FIELDS else kind == "generate"


def over_defaults(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A job may hold several kinds, and a row takes only the defaults that fit its own."""
    merged = {**defaults, **fields}
    kind = kind_of(merged)
    return {name: v for name, v in merged.items() if name in fields or applies(name, kind)}


def check_kind(used: Collection[str]) -> None:
    """`used` are the fields that differ from their defaults."""
    kind = kind_of(used)
    given = [name for name in INPUT_FIELDS if name in used]
    if given in (["query"], ["document"]):
        raise bad_field(given[0], f"needs {'document' if 'query' in used else 'query'!r}")
    if len(given) != (2 if kind == "rerank" else 1) or owner(given[-1]) != kind:
        raise InvalidRequest(
            "give exactly one of the fields 'prompt', 'messages' and 'prompt_token_ids', "
            "or else 'embed', 'classify', or 'query' with 'document'"
            + (f", not {' and '.join(map(repr, given))}" if given else "")
        )
    for name in used:
        if not applies(name, kind):
            needs = _KIND_WORDS[owner(name)][1]
            raise bad_field(name, f"goes with {needs}, not with {given[0]!r}")


def wrong_model(
    model: str, able: Collection[str], asked: Kind, field: str, others: Collection[str] = ()
) -> InvalidRequest:
    """`others` are served models that can do what is asked."""
    can = "; or ".join(
        "to {}, give {}".format(*_KIND_WORDS[kind]) for kind in KINDS if kind in able
    )
    way_out = f"Set 'model' to {' or '.join(map(repr, others))}" if others else "Serve one that can"
    message = f"the model {model!r} cannot {_KIND_WORDS[asked][0]}. {way_out}, or, {can}"
    return InvalidRequest(message, Code.UNSUPPORTED, field)
