"""Learns what a server is and what it can do, from what it tells and by trying its template."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Annotated

import msgspec

from blockq.protocol.chat import tool_call
from blockq.worker.engine.contract import Task
from blockq.worker.engine.upstream.dialects import (
    DIALECTS,
    LLAMA_CPP,
    OLLAMA,
    OPENAI,
    Body,
    Dialect,
)
from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.upstream.flow.slots import ServerLoad
from blockq.worker.engine.upstream.server import GREETING, UpstreamServer

# Under these names vLLM and SGLang, and various hosted services, list the size of the context.
_CONTEXT_NAMES = ("max_model_len", "context_length", "context_window", "max_context_length")
_SGLANG_RESERVE = 16  # tokens of the context that it keeps from a request, with room to spare
# What llama.cpp falls back on for a model that has no chat template.
_LLAMA_NO_TEMPLATE = re.compile(r"\{%- for message in messages -%}\n  \{\{- '<\|im_start\|>' \+ m")

_MARK = "zebrafish"
_SYSTEM = {"role": "system", "content": _MARK}
_EARLIER = [{"role": "system", "content": "Hi"}, *GREETING, {"role": "assistant", "content": "Hi"}]
_FUNCTION = {"name": _MARK, "description": "", "parameters": {"type": "object", "properties": {}}}
_CALLS = [tool_call("aaaaaaaaa", "first", {}), tool_call("bbbbbbbbb", "second", {"a": _MARK})]
_EXCHANGE = [
    {"role": "assistant", "content": "", "tool_calls": _CALLS},
    *({"role": "tool", "tool_call_id": call["id"], "content": "Hi"} for call in _CALLS),
]
# For each trait of a dialect, a chat whose prompt holds the mark if the template has that trait.
_TRIALS: dict[str, Body] = {
    "shows_system": {"messages": [_SYSTEM, *GREETING]},
    "shows_later_system": {"messages": [*_EARLIER, _SYSTEM, *GREETING]},
    "shows_parallel_calls": {"messages": [*GREETING, *_EXCHANGE]},
    "knows_tools": {"messages": GREETING, "tools": [{"type": "function", "function": _FUNCTION}]},
}


class _LlamaSlot(msgspec.Struct, frozen=True):
    n_ctx: Annotated[int, msgspec.Meta(ge=0)] = 0


class _LlamaProps(msgspec.Struct):
    total_slots: Annotated[int, msgspec.Meta(ge=0)] = 0
    default_generation_settings: _LlamaSlot = _LlamaSlot()
    chat_template: str = "tools"  # one that is not told gets the benefit of the doubt
    chat_template_tool_use: str = ""


async def identify(server: UpstreamServer) -> list[str]:
    """Give the server its dialect. Returns the names of the models that it lists."""
    listing = (await server.ask(f"{server.api}/models")).get("data")
    models = [m for m in listing if isinstance(m, dict)] if isinstance(listing, list) else []
    first = models[0] if models else {}
    dialect = await _base_dialect(server, first)
    if dialect is LLAMA_CPP:
        dialect, server.slots = _read_llama(await server.ask(f"{server.root}/props"), first)
    else:
        dialect = _with_context(dialect, models, server.settings.model)
    if dialect.name == "sglang":
        with suppress(UpstreamError):  # with no parser, it leaves calls as text, in any format
            info = await server.ask(f"{server.root}/model_info")
            dialect = replace(dialect, knows_tools=bool(info.get("tool_call_parser", True)))
        with suppress(UpstreamError):
            info = await server.ask(f"{server.root}/get_server_info")
            dialect, server.slots = _read_sglang(dialect, info)
    metrics = await server.metrics() if dialect.name == "vllm" else ""
    server.kv_tokens, server.shows_load = _vllm_cache(metrics), bool(ServerLoad.of(metrics))
    server.dialect, server.tried_traits, server.opens_thoughts = dialect, set(), {}
    if dialect.name in ("vllm", "sglang"):
        try:
            await server.ask(f"{server.root}/tokenize", {"messages": GREETING}, strict=True)
        except UpstreamError as error:
            server.dialect = replace(dialect, takes_chat=not error.lacks_chat_template)
    return [str(model.get("id")) for model in models]


async def _base_dialect(server: UpstreamServer, model: Body) -> Dialect:
    """`model` is the first entry of /v1/models, if there is one."""
    if not model and server.dialect.name != "openai":
        return DIALECTS[server.dialect.name]
    kind, owner = server.settings.upstream_kind, str(model.get("owned_by"))
    if dialect := DIALECTS.get(kind) or DIALECTS.get(owner):
        return dialect
    if server.api == f"{server.root}/v1":
        try:  # Ollama lists each model as its author's
            if "version" in await server.ask(f"{server.root}/api/version"):
                return OLLAMA
        except UpstreamError as error:
            if not error.status:
                raise
    return OPENAI


def _vllm_cache(metrics: str) -> int:
    """The tokens of its KV cache. Its answers seldom say how many it has found there."""
    found = re.search(r"^vllm:cache_config_info\{.*", metrics, re.MULTILINE)
    labels = dict(re.findall(r'(\w+)="(\d+)"', found[0] if found else ""))
    blocks = int(labels.get("num_gpu_blocks", 0)) * int(labels.get("block_size", 0))
    return int(labels.get("kv_cache_size_tokens", blocks))


def _read_sglang(dialect: Dialect, info: Body) -> tuple[Dialect, int]:
    """With its number of slots, if it was given one, from the arguments that it started with."""
    if info.get("enable_priority_scheduling"):
        urgent = -1 if info.get("schedule_low_priority_values_first") else 1
        dialect = replace(dialect, urgent=urgent)
    slots = info.get("max_running_requests")
    return dialect, max(slots, 0) if isinstance(slots, int) else 0


def _read_llama(given: Body, model: Body) -> tuple[Dialect, int]:
    """With its number of slots, from /props and an entry of /v1/models."""
    props = _LlamaProps()
    with suppress(msgspec.ValidationError):
        props = msgspec.convert(given, _LlamaProps)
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


def _with_context(dialect: Dialect, models: list[Body], wanted: str) -> Dialect:
    """From the entries of /v1/models."""
    if dialect.name == "openai":  # the others serve one model, whose adapters list no size
        models = [model for model in models if model.get("id") == wanted]
    sizes = (model.get(name) for model in models for name in _CONTEXT_NAMES)
    reserve = _SGLANG_RESERVE if dialect.name == "sglang" else 0
    usable = (size - reserve for size in sizes if isinstance(size, int) and size > reserve)
    return replace(dialect, context=next(usable, None))


async def try_template(server: UpstreamServer, task: Task) -> None:
    """Put into the server's dialect the traits that this task depends on, if it shows prompts.

    Then nothing that the request holds vanishes in the server's chat template.
    """
    for trait in _needs(server, task) - server.tried_traits:
        with suppress(UpstreamError):  # if the server is failing, the call itself will find out
            if await server.render({"messages": GREETING}) is not None:
                found: Body = {trait: await _shows_mark(server, _TRIALS[trait])}
                server.dialect = replace(server.dialect, **found)
            server.tried_traits.add(trait)


def _needs(server: UpstreamServer, task: Task) -> set[str]:
    request, dialect = task.request, server.dialect
    if request.messages is None:
        return set()
    roles = [message["role"] for message in request.messages]
    # llama.cpp and Ollama tell by themselves whether a model knows tools.
    tools = bool(request.tools or "tool" in roles) and dialect.name in ("vllm", "sglang")
    needs = {
        "knows_tools": tools and dialect.knows_tools,
        "shows_system": tools or task.prefix_text or "system" in roles,
        "shows_later_system": any(before != role == "system" for before, role in pairwise(roles)),
        "shows_parallel_calls": dialect.name != "ollama"
        and any(len(message.get("tool_calls") or ()) > 1 for message in request.messages),
    }
    return {trait for trait, needed in needs.items() if needed}


async def _shows_mark(server: UpstreamServer, chat: Body) -> bool:
    try:
        return _MARK in (await server.render(chat) or "")
    except UpstreamError as error:
        if not error.is_refusal:
            raise
        return False
