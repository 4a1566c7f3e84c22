"""What each kind of server understands. Most ignore a field they don't know, so none is guessed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.protocol.fields import FIELDS, PRIORITIES, Priority

Body = dict[str, Any]

# What vLLM, Ollama and llama.cpp say if they were started with no support for tools.
_NO_TOOLS = re.compile(r"--tool-call-parser|does not support tools|tools param requires")
_NO_SYSTEM = re.compile("system role not supported", re.IGNORECASE)
_VLLM_BUDGET = FIELDS["max_reasoning_tokens"].upstream["vllm"]


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    extra: Mapping[str, str] = field(default_factory=dict)  # request fields, to the server's names
    # What makes it go on with a last assistant message, rather than answer it.
    continue_chat: Body | None = None
    tokenize_field: str | None = None  # of the text, in POST /tokenize
    forces_calls: bool = True  # whether a required call is sure to come
    urgent: int = 0  # its `priority` for an interactive call; 0 if it takes none
    # The rest is learned from the server itself.
    takes_chat: bool = True
    knows_tools: bool = True
    knows_thinking: bool = True
    shows_system: bool = True  # whether its template shows a first system message
    shows_later_system: bool = False
    shows_parallel_calls: bool = True
    streams_chats: bool = False  # since it takes some whole answers for thoughts
    context: int | None = None
    vocabulary: int = 2**31

    def priority(self, priority: Priority) -> Body:
        """A normal call ranks with those of the server's other clients."""
        value = self.urgent * (1 - PRIORITIES.index(priority))
        needed = value or (self.urgent and self.name == "sglang")  # which puts none last
        return {"priority": value} if needed else {}

    def after(self, refusal: str, body: Body) -> "Dialect | None":
        """What the server is now known to be, if it refused `body` for a feature that it lacks."""
        if "tools" in body and _NO_TOOLS.search(refusal):
            return replace(self, knows_tools=False)
        if _VLLM_BUDGET in body and _VLLM_BUDGET in refusal:  # it has no --reasoning-parser
            return replace(self, extra={k: v for k, v in self.extra.items() if v != _VLLM_BUDGET})
        if body.get("think") and "does not support thinking" in refusal:
            return replace(self, knows_thinking=False)
        messages = body.get("messages", ())
        parallel = any(len(message.get("tool_calls", ())) > 1 for message in messages)
        if parallel and "only supports single tool-calls" in refusal:
            return replace(self, shows_parallel_calls=False)
        if any(message["role"] == "system" for message in messages) and _NO_SYSTEM.search(refusal):
            return replace(self, shows_system=False, shows_later_system=False)
        return None

    def lacks(self, name: str, when: str = "") -> InvalidRequest:
        problem = f"is not supported by the upstream server ({self.name})"
        if self.name == "vllm" and name == "max_reasoning_tokens":
            problem += "; start it with --reasoning-parser"
        if self.name == "openai":
            problem = (
                "is not in OpenAI's API, and the upstream server may ignore it; if that server "
                "is vLLM, SGLang, llama.cpp or Ollama, start the worker with --upstream-kind"
            )
        return bad_field(name, when + problem, Code.UNSUPPORTED)


def ignored(name: str) -> InvalidRequest:
    return bad_field(name, "was ignored by the upstream server", Code.UNSUPPORTED)


def _dialect(name: str, **traits: Any) -> Dialect:
    taken = (each for each in FIELDS.values() if name in each.upstream)
    return Dialect(name, {each.name: each.upstream[name] or each.name for each in taken}, **traits)


_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}

OPENAI = _dialect("openai")
SGLANG = _dialect("sglang", continue_chat={"continue_final_message": True}, tokenize_field="prompt")
VLLM = _dialect("vllm", continue_chat=_CONTINUE, tokenize_field="prompt", urgent=-1)
LLAMA_CPP = _dialect(
    "llamacpp",
    continue_chat=_CONTINUE,
    tokenize_field="content",
    forces_calls=False,  # it lets the model talk first, for as long as it likes
)
OLLAMA = _dialect("ollama", continue_chat={}, forces_calls=False)
# But for Ollama, each name is also what the server gives as `owned_by` in /v1/models.
DIALECTS = {dialect.name: dialect for dialect in (OPENAI, VLLM, SGLANG, LLAMA_CPP, OLLAMA)}
