"""Tries the server's chat template, so that nothing that a request holds vanishes in it."""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from blockq.protocol.chat import tool_call
from blockq.worker.engine.contract import Task
from blockq.worker.engine.upstream.dialects import Body
from blockq.worker.engine.upstream.server import GREETING, Server
from blockq.worker.engine.upstream.trouble import Trouble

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


async def try_template(server: Server, task: Task) -> None:
    """Put into the server's dialect the traits that this task depends on, if it shows prompts."""
    for trait in _needs(server, task) - server.template.tried:
        with suppress(Trouble):  # if the server is in trouble, the call itself will find out
            if await server.render({"messages": GREETING}) is not None:
                found: Body = {trait: await _shows_mark(server, _TRIALS[trait])}
                server.dialect = replace(server.dialect, **found)
            server.template.tried.add(trait)


def _needs(server: Server, task: Task) -> set[str]:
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


async def _shows_mark(server: Server, chat: Body) -> bool:
    try:
        return _MARK in (await server.render(chat) or "")
    except Trouble as trouble:
        if not trouble.is_refusal:
            raise
        return False
