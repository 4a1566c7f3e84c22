"""The options that clients of vLLM, Cohere, Jina, Voyage and NVIDIA add to embed or to rerank."""

from typing import Any

from blockq.producer.openai.calls import Json
from blockq.protocol.errors import bad_field, shown, unsupported

_QUERY, _DOCUMENT = {"prompt_name": "query"}, {"prompt_name": "document"}
_START, _END, _NONE = ({"truncate": side} for side in ("start", "end", "none"))

# For each option, the values that blockq can honour, and what they are in its own fields.
Options = dict[str, dict[Any, Json]]
_OF_BOTH: Options = {
    "truncation_side": {"left": _START, "right": _END},
    "truncate": {"start": _START, "end": _END, "none": _NONE, True: {}, False: _NONE}
    | {"left": _START, "right": _END},
    "truncation": {True: {}, False: _NONE},
    "padding": {"do_not_pad": {}},
    "add_special_tokens": {True: {}},
}
EMBEDDING_OPTIONS: Options = _OF_BOTH | {
    "input_type": dict.fromkeys(("query", "search_query"), _QUERY)
    | dict.fromkeys(("document", "search_document", "passage"), _DOCUMENT),
    "task": {"retrieval.query": _QUERY, "retrieval.passage": _DOCUMENT},
    "encoding_type": {name: {"encoding_format": name} for name in ("float", "base64")},
    **{name: {True: {"normalize": True}} for name in ("normalize", "normalized", "use_activation")},
    "embed_dtype": {"float32": {}},
    "output_dtype": {"float": {}},
    "endianness": {"little": {}, "native": {}},
    "late_chunking": {False: {}},
}
RERANK_OPTIONS: Options = _OF_BOTH | {"use_activation": {True: {}}}

# The numbers with which vLLM's clients ask for nothing.
_IDLE = {"truncate_prompt_tokens": -1, "max_tokens_per_query": 0, "max_tokens_per_doc": 0}
_IDLE["priority"] = 0
_REFUSED = {
    "messages": "give text in 'input' or 'documents'; the model's own template is applied",
    "max_tokens": "to cut long texts, give 'truncate_prompt_tokens'",
    "instruction": "the model's own is used",
    "chat_template_kwargs": "the model's own are used",
}


def translate_options(given: Json, options: Options) -> Json:
    """With blockq's fields in place of the options. Raises InvalidRequest."""
    for name in _REFUSED.keys() & given.keys():
        raise unsupported(name, f" in this call: {_REFUSED[name]}")
    fields = {name: value for name, value in given.items() if name not in options}
    fields.pop("request_id", None)  # a tag for vLLM's log
    for name, idle in _IDLE.items():
        if type(fields.get(name)) is int and fields[name] == idle:
            del fields[name]
    for name in filter(given.__contains__, options):
        for field, value in _meaning(name, given[name], options[name]).items():
            if fields.setdefault(field, value) != value:
                raise bad_field(name, f"is {shown(given[name])}, which another option contradicts")
    return fields


def _meaning(name: str, value: object, meanings: dict[Any, Json]) -> Json:
    key = value.lower() if isinstance(value, str) else value  # Cohere writes `END`
    if isinstance(key, str | bool) and key in meanings:
        return meanings[key]
    known = ", ".join(str(each).lower() for each in meanings)
    raise unsupported(name, f" as {shown(value)}; it may be: {known}")
