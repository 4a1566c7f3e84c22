"""What a request asks for, and which fields go with each kind."""

from collections.abc import Collection, Mapping
from typing import Any

from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.protocol.fields import FIELDS, KINDS, with_role
from blockq.protocol.fields import Kind as Kind

INPUT_FIELDS = with_role("input")
# A request has one prompt, or all the inputs of another kind.
INPUTS = {
    kind: tuple(name for name in INPUT_FIELDS if kind in FIELDS[name].kinds) for kind in KINDS
}
PROMPT_FIELDS = INPUTS["generate"]
POOLED_FIELDS = tuple(name for name in INPUT_FIELDS if name not in PROMPT_FIELDS)

_WORDS: dict[Kind, tuple[str, str]] = {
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
            needs = _WORDS[owner(name)][1]
            raise bad_field(name, f"goes with {needs}, not with {given[0]!r}")


def wrong_model(
    model: str, able: Collection[str], asked: Kind, field: str, others: Collection[str] = ()
) -> InvalidRequest:
    """`others` are served models that can do what is asked."""
    can = "; or ".join("to {}, give {}".format(*_WORDS[kind]) for kind in KINDS if kind in able)
    way_out = f"Set 'model' to {' or '.join(map(repr, others))}" if others else "Serve one that can"
    message = f"the model {model!r} cannot {_WORDS[asked][0]}. {way_out}, or, {can}"
    return InvalidRequest(message, Code.UNSUPPORTED, field)
