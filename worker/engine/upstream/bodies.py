"""From a task to the body of a call, in OpenAI's form."""

import hashlib
import json
from collections.abc import Sequence

from blockq.protocol.chat import earlier_calls, earlier_thoughts
from blockq.protocol.errors import Code, bad_field
from blockq.protocol.fields import FIELDS, with_role, with_trait
from blockq.protocol.request import Request
from blockq.worker.engine.contract import Task
from blockq.worker.engine.text.parsing.asking import as_plain_turns, call_schema, with_description
from blockq.worker.engine.text.parsing.thoughts import SWITCHES
from blockq.worker.engine.text.turns import (
    images_after_results,
    no_later_system,
    no_system,
    one_call_each,
    one_leading_system,
)
from blockq.worker.engine.upstream.dialects import Body, Dialect

WITHIN_MAX_TOKENS = with_trait("within_max_tokens")  # so they shrink as that does
_SAMPLING_FIELDS = with_role("sampling")
# For variants that differ: the server's own defaults may be greedy in any of these.
_VARIED = {"temperature": 1, "top_k": 50, "top_p": 0.95}
_USUAL_CONTEXT = 32_768
_SEEDS = 2**32 - 1  # llama.cpp has 32 bits, and takes the highest value for "any"


def generation_body(dialect: Dialect, task: Task, seed: int | None) -> Body:
    """For one variant, less `model`, `max_tokens` and `stream`. Raises InvalidRequest."""
    request = task.request
    body = prompt_body(dialect, task)
    if request.n > 1 and request.temperature is None:
        body |= _VARIED if "top_k" in dialect.extra else {"temperature": 1}
    body |= _sampling(dialect, request)
    if seed is not None:
        body["seed"] = seed % _SEEDS
    # A server would stop within a call, too, and Ollama would forget the model's own stop strings.
    if request.stop and not request.callable_tools and dialect.name != "ollama":
        body["stop"] = request.stop
    if request.logprobs is not None:
        count = max(request.logprobs, 1)  # to llama.cpp, zero means none at all
        chat = {"logprobs": True, "top_logprobs": count}
        body |= chat if request.messages else {"logprobs": count}
    return body | _schema(dialect, request) | routing(dialect, request)


def prompt_body(dialect: Dialect, task: Task) -> Body:
    """All that decides which tokens the model reads."""
    request, named = task.request, task.prefix_text or ""
    if request.messages is None:
        if request.prompt_token_ids and dialect.name == "ollama":
            raise dialect.lacks("prompt_token_ids")
        return {"prompt": request.prompt_token_ids or named + (request.prompt or "")}
    system = [{"role": "system", "content": named}] if named else []
    body = _conversation(dialect, request, [*system, *request.messages])
    if request.continue_final_message:
        if dialect.continue_chat is None:
            raise dialect.lacks("continue_final_message")
        body |= dialect.continue_chat
    elif request.messages[-1]["role"] == "assistant" and dialect.name not in ("vllm", "openai"):
        # llama.cpp and Ollama would go on with that message, and SGLang would make it the user's.
        problem = (
            f"ends with the assistant's turn, which the upstream server ({dialect.name}) cannot "
            "answer; end with the user's, or set 'continue_final_message'"
        )
        raise bad_field("messages", problem, Code.UNSUPPORTED)
    return body | _thinking(dialect, request)


def routing(dialect: Dialect, request: Request) -> Body:
    """For every call that computes: when it runs, on which adapter, and with whose cache."""
    body = dialect.priority(request.priority) | ({"model": request.model} if request.model else {})
    if request.cache_salt is not None and "cache_salt" in dialect.extra:
        # vLLM refuses long salts, and some characters.
        body["cache_salt"] = hashlib.sha256(request.cache_salt.encode()).hexdigest()
    return body


def constrains_calls(dialect: Dialect, request: Request) -> bool:
    """Whether calls are got by a schema, and not by the server's own means."""
    if request.must_call:
        return not (dialect.forces_calls and dialect.knows_tools)
    # Only OpenAI's own API still lets a model call tools when its answer has a schema.
    has_both = bool(request.callable_tools) and request.json_schema is not None
    return has_both and dialect.name != "openai"


def _conversation(dialect: Dialect, request: Request, messages: Sequence[Body]) -> Body:
    if dialect.knows_tools:
        turns = [_standard_turn(dialect, message) for message in messages]
        turns = turns if dialect.shows_parallel_calls else one_call_each(turns)
        turns = images_after_results(turns)  # OpenAI's API and most templates take none in a result
    else:
        turns = as_plain_turns(messages)
    described = not dialect.knows_tools or constrains_calls(dialect, request)
    turns = one_leading_system(turns)
    if described:
        turns = with_description(turns, request.callable_tools)
    if not dialect.shows_system:
        turns = no_system(turns)
    elif not dialect.shows_later_system:
        turns = no_later_system(turns)
    if described or not request.tools or not (request.callable_tools or dialect.forces_calls):
        return {"messages": turns}
    return {
        "messages": turns,
        "tools": request.tools,
        "tool_choice": request.tool_choice or "auto",
        "parallel_tool_calls": request.parallel_tool_calls,
    }


def _standard_turn(dialect: Dialect, message: Body) -> Body:
    turn = {key: value for key, value in message.items() if value is not None}
    if calls := earlier_calls(message):
        turn["tool_calls"] = calls
    if dialect.name != "openai" and (thoughts := earlier_thoughts(message)):
        turn |= {"reasoning": thoughts, "reasoning_content": thoughts}
    return turn


def _thinking(dialect: Dialect, request: Request) -> Body:
    body: Body = {}
    effort, variables = request.reasoning_effort, request.chat_template_kwargs or {}
    if request.max_reasoning_tokens == 0:
        effort = "none"
    if request.max_reasoning_tokens is not None and "max_reasoning_tokens" in dialect.extra:
        body[dialect.extra["max_reasoning_tokens"]] = request.max_reasoning_tokens
    elif request.max_reasoning_tokens:
        raise dialect.lacks("max_reasoning_tokens", "above 0 ")
    if effort == "none" and dialect.name == "llamacpp":  # not every template has a switch
        body[dialect.extra["max_reasoning_tokens"]] = 0
    if "chat_template_kwargs" in dialect.extra:
        # Older releases of these servers know the effort only as variables, and not as "none".
        if effort not in (None, "none"):
            body["reasoning_effort"] = effort
            variables = dict.fromkeys(SWITCHES, True) | {"reasoning_effort": effort} | variables
        elif effort:
            variables = dict.fromkeys(SWITCHES, False) | variables
        return body | ({"chat_template_kwargs": variables} if variables else {})
    if dialect.name == "ollama" and variables.keys() <= {"enable_thinking"}:
        levels = {"none": False, "minimal": "low", "xhigh": "high", "max": "high"}
        think = variables.get("enable_thinking", effort and levels.get(effort, effort))
        return {"think": think} if think is not None and dialect.knows_thinking else {}
    if variables:
        raise dialect.lacks("chat_template_kwargs")
    return {"reasoning_effort": effort} if effort else {}


def _sampling(dialect: Dialect, request: Request) -> Body:
    body: Body = {}
    for name in filter(request.uses, _SAMPLING_FIELDS):
        value = getattr(request, name)
        if name in dialect.extra:
            body[dialect.extra[name]] = -1 if name == "top_k" and value < 1 else value
        elif value not in FIELDS[name].neutral:
            raise dialect.lacks(name)
    if any(int(token) >= dialect.vocabulary for token in request.logit_bias or ()):
        raise bad_field("logit_bias", "holds an id outside the vocabulary", Code.INVALID_TOKEN)
    if "repeat_penalty" in body:
        body["repeat_last_n"] = dialect.context or _USUAL_CONTEXT  # as in blockq's own engine
    return body


def _schema(dialect: Dialect, request: Request) -> Body:
    if constrains_calls(dialect, request):
        schema = call_schema(request)
    elif request.json_schema is None or request.must_call:
        return {}
    else:
        schema = request.json_schema
    if request.messages or dialect.name in ("vllm", "ollama"):
        described = {"name": "output", "schema": schema}
        return {"response_format": {"type": "json_schema", "json_schema": described}}
    if dialect.name == "openai":
        raise dialect.lacks("json_schema", "without 'messages' ")
    return {"json_schema": json.dumps(schema) if dialect.name == "sglang" else schema}
