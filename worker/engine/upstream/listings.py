"""Reads what a server tells of itself and of its model."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import msgspec

from blockq.worker.engine.upstream.dialects import LLAMA_CPP, Body, Dialect

# Under these names vLLM and SGLang, and various hosted services, list the size of the context.
_CONTEXT_NAMES = ("max_model_len", "context_length", "context_window", "max_context_length")
_SGLANG_RESERVE = 16  # tokens of the context that it keeps from a request, with room to spare
# What llama.cpp falls back on for a model that has no chat template.
_LLAMA_NO_TEMPLATE = re.compile(r"\{%- for message in messages -%}\n  \{\{- '<\|im_start\|>' \+ m")


class _LlamaSlot(msgspec.Struct, frozen=True):
    n_ctx: Annotated[int, msgspec.Meta(ge=0)] = 0


class _LlamaProps(msgspec.Struct):
    total_slots: Annotated[int, msgspec.Meta(ge=0)] = 0
    default_generation_settings: _LlamaSlot = _LlamaSlot()
    chat_template: str = "tools"  # one that is not told gets the benefit of the doubt
    chat_template_tool_use: str = ""


def read_llama(told: Body, model: Body) -> tuple[Dialect, int]:
    """With its number of slots, from /props and an entry of /v1/models."""
    props = _LlamaProps()
    with suppress(msgspec.ValidationError):
        props = msgspec.convert(told, _LlamaProps)
    dialect = replace(
        LLAMA_CPP,
        context=props.default_generation_settings.n_ctx or None,
        takes_chat=not _LLAMA_NO_TEMPLATE.match(props.chat_template),
        knows_tools="tools" in props.chat_template + props.chat_template_tool_use,
    )
    match model:
        case {"meta": {"n_vocab": int(size)}}:
            dialect = replace(dialect, vocabulary=size)
    return dialect, props.total_slots


def with_context(dialect: Dialect, models: list[Body], wanted: str) -> Dialect:
    """From the entries of /v1/models."""
    if dialect.name == "openai":  # the others serve one model, whose adapters list no size
        models = [model for model in models if model.get("id") == wanted]
    sizes = (model.get(name) for model in models for name in _CONTEXT_NAMES)
    reserve = _SGLANG_RESERVE if dialect.name == "sglang" else 0
    usable = (size - reserve for size in sizes if isinstance(size, int) and size > reserve)
    return replace(dialect, context=next(usable, None))
