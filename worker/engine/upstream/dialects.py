"""What each kind of server understands. Most ignore a field they don't know, so none is guessed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from blockq.protocol.errors import Code, InvalidRequest, bad_field

Body = dict[str, Any]

# What vLLM, Ollama and llama.cpp say if they were started with no support for tools.
_NO_TOOLS = re.compile(r"--tool-call-parser|does not support tools|tools param requires")
_NO_SYSTEM = re.compile("system role not supported", re.IGNORECASE)
_VLLM_BUDGET = "thinking_token_budget"


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    extra: Mapping[str, str] = field(default_factory=dict)  # request fields, to the server's names
    # What makes it go on with a last assistant message, rather than answer it.
    continue_chat: Body | None = None
    tokenize_field: str | None = None  # of the text, in POST /tokenize
    forces_calls: bool = True  # whether a required call is sure to come
    # The rest is learned from the server itself.
    takes_chat: bool = True
    knows_tools: bool = True
    knows_thinking: bool = True
    shows_system: bool = True  # whether its template shows a first system message
    shows_later_system: bool = False
    shows_parallel_calls: bool = True
    context: int | None = None
    vocabulary: int = 2**31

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


def _as_named(*names: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in names} | renamed


_COMMON = ("top_k", "min_p", "ignore_eos", "logit_bias", "chat_template_kwargs")
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}

OPENAI = Dialect("openai", _as_named("logit_bias"))
SGLANG = Dialect(
    "sglang",
    _as_named(*_COMMON, "repetition_penalty", "min_tokens", "cache_salt"),
    {"continue_final_message": True},
    "prompt",
)
VLLM = Dialect("vllm", {**SGLANG.extra, "max_reasoning_tokens": _VLLM_BUDGET}, _CONTINUE, "prompt")
LLAMA_CPP = Dialect(
    "llamacpp",
    _as_named(
        *_COMMON, repetition_penalty="repeat_penalty", max_reasoning_tokens="thinking_budget_tokens"
    ),
    _CONTINUE,
    "content",
    forces_calls=False,  # it lets the model talk first, for as long as it likes
)
OLLAMA = Dialect(
    "ollama",
    _as_named("top_k", "min_p", repetition_penalty="repeat_penalty"),
    {},
    forces_calls=False,
)
# But for Ollama, each name is also what the server gives as `owned_by` in /v1/models.
DIALECTS = {dialect.name: dialect for dialect in (OPENAI, VLLM, SGLANG, LLAMA_CPP, OLLAMA)}
