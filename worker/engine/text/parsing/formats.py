"""How each family of models writes a call."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from blockq.protocol.chat import Tool
from blockq.worker.engine.text.parsing.values import (
    GEMMA_QUOTE,
    JSON,
    gemma_object,
    python_calls,
    refuse,
    typed,
)

Call = tuple[str, Any]  # a tool's name, and its arguments
# The calls in a span, which comes with its marks. Raises ValueError if it is something else.
Parser = Callable[[str, Sequence[Tool]], list[Call]]


class CallHead(NamedTuple):
    """A call up to its tool's name, after which its arguments can be held to a schema.

    They are then JSON in every format, so every parser reads JSON there too.
    """

    pattern: str  # finds it in a span, with NAME for the tools' names
    tail: tuple[str, ...] = ()  # the marks that must follow the arguments
    lead: str = r"\s?"  # a pattern for what comes before them
    native: bool = True  # whether the model would write them as JSON anyway


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A span runs from an opening to a closing, the next opening, or the end of the reply."""

    openings: tuple[str, ...]
    closings: tuple[str, ...]
    parse: Parser
    heads: tuple[CallHead, ...] = ()
    bare: tuple[str, ...] = ()  # openings that count only at the start of the answer
    inner: tuple[str, ...] = ()  # marks within a span
    dropped: tuple[str, ...] = ()  # marks outside spans that are no text
    write: Callable[[list[Call]], str] | None = None  # for templates that leave that to the caller

    @property
    def markers(self) -> frozenset[str]:
        """Where one of these is a special token, the reader must still get it, by its name."""
        return frozenset((*self.openings, *self.closings, *self.inner, *self.dropped))

    def __or__(self, other: "CallFormat") -> "CallFormat":
        """Reads both."""
        names = ("openings", "closings", "heads", "bare", "inner", "dropped")
        both: dict[str, Any] = {
            name: tuple(dict.fromkeys(getattr(self, name) + getattr(other, name))) for name in names
        }
        return self if self == other else replace(self, parse=partial(_either, self, other), **both)


def _either(first: CallFormat, second: CallFormat, span: str, tools: Sequence[Tool]) -> list[Call]:
    for format in (first, second):
        if span.startswith(format.openings + format.bare):
            with suppress(ValueError):
                return format.parse(span, tools)
    raise ValueError("a call in neither format")


def _match(pattern: str, text: str) -> re.Match[str]:
    return re.fullmatch(pattern, text, re.DOTALL) or refuse(text)


def _inside(span: str, opening: str, closing: str = "") -> str:
    return span.removeprefix(opening).removesuffix(closing).strip()


def json_calls(text: str) -> list[Call]:
    """From one object with a name and arguments, a list of those, or several in a row."""
    found: list[Any] = []
    while text := text.lstrip(" \t\r\n,;"):
        value, end = JSON.raw_decode(text)
        found += value if isinstance(value, list) else [value]
        text = text[end:]
    return [_json_call(value) for value in found] or refuse(text)


def _json_call(value: object) -> Call:
    match value:
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
            return name, JSON.decode(given) if isinstance(given, str) else given
        case {"name": str(name), **rest} if not rest:
            return name, {}
    raise ValueError("another kind of JSON")


def _listed(text: str, escapes: bool = True) -> list[Call]:
    """Calls in JSON, or a list of Python's."""
    return list(python_calls(text, escapes)) if re.match(r"\[\s*\w", text) else json_calls(text)


def _typed_call(name: str, given: Any, tools: Sequence[Tool], quoted: bool) -> Call:
    """Its arguments that are text get the types that the tool's schema gives them."""
    functions = (tool["function"] for tool in tools)
    schema = next((each.get("parameters", {}) for each in functions if each["name"] == name), {})
    return name, {
        key: typed(value, schema, key, quoted) if isinstance(value, str) else value
        for key, value in given.items()
    }


def _tagged(name: str, body: str, tools: Sequence[Tool], start: str, end: str) -> Call:
    """Each argument has the patterns `start`, with its key in a group, and `end` around it."""
    body = body.strip()
    if body.startswith("{"):
        return name, JSON.decode(body)
    argument = re.compile(rf"{start}(?P<value>.*?){end}\s*(?={start}|\Z)", re.DOTALL)
    given, at = {}, 0
    while at < len(body):
        found = argument.match(body, at) or refuse(body[at:])
        given[found[1]], at = found["value"], found.end()
    return _typed_call(name, given, tools, quoted=False)


def _between(tag: str, padding: str, span: str, tools: Sequence[Tool]) -> list[Call]:
    """Several families have tags like Hermes', and differ in what they write between them."""
    body = _inside(span, f"<{tag}>", f"</{tag}>")
    if body.startswith(("{", "[")):
        return json_calls(body)
    if body.startswith("<function="):  # Qwen3-Coder, Qwen from 3.5, and Seed
        name, body = _match(r"<function=([^>\n]+)>(.*)</function>", body).groups()
        start, end = rf"<parameter=([^>\n]+)>{padding}", f"{padding}</parameter>"
        return [_tagged(name, body, tools, start, end)]
    pattern = rf"<{tag}>([^\s<{{]+)(?:<arg_key>(?=\s?\{{))?(.*)</{tag}>"  # GLM
    name, body = _match(pattern, span).groups()
    return [_tagged(name, body, tools, r"<arg_key>([^<]+)</arg_key>\s*<arg_value>", "</arg_value>")]


def _invocations(prefix: str, tag: str, span: str, tools: Sequence[Tool]) -> list[Call]:
    body = _inside(span, f"<{tag}>", f"</{tag}>")
    head = f'<{prefix}invoke name="([^"]+)">'
    call = re.compile(rf"{head}(.*?)</{prefix}invoke>\s*(?={head}|\Z)", re.DOTALL)
    start, end = f'<{prefix}parameter name="([^"]+)"[^<>]*>', f"</{prefix}parameter>"
    calls: list[Call] = []
    at = 0
    while at < len(body) or not calls:
        found = call.match(body, at) or refuse(body[at:])
        calls.append(_tagged(found[1], found[2], tools, start, end))
        at = found.end()
    return calls


def _llama(span: str, _: Sequence[Tool]) -> list[Call]:
    body = _inside(_inside(span, "<|python_tag|>"), "<|python_start|>", "<|python_end|>")
    if body.startswith("<function="):
        name, arguments = _match(r"<function=([^>]+)>(.*)</function>", body).groups()
        return [(name, JSON.decode(arguments))]
    return _listed(body)


def _mistral(span: str, _: Sequence[Tool]) -> list[Call]:
    body = _inside(span, "[TOOL_CALLS]")
    if body.startswith(("{", "[")):
        return json_calls(body)
    pattern = r"([^\s\[{]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*(\{.*)"
    name, arguments = _match(pattern, body).groups()
    return [(name, JSON.decode(arguments))]


def _gemma(span: str, tools: Sequence[Tool]) -> list[Call]:
    body = _inside(span, "<|tool_call>", "<tool_call|>")
    name, arguments = _match(r"call:([^\s{]+)\s*(\{.*)", body).groups()
    return [_typed_call(name, gemma_object(arguments), tools, quoted=True)]


def _harmony(span: str, _: Sequence[Tool]) -> list[Call]:
    header, _mark, body = span.partition("<|message|>")
    recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", header)
    if not recipient:
        return []  # the header of a message to the user
    return [(recipient[1], JSON.decode(body.removesuffix("<|call|>").removesuffix("<|end|>")))]


def _header(span: str, _: Sequence[Tool]) -> list[Call]:
    _match(r"(<\|start\|>assistant )?to=[^\s<]+<\|message\|>", span)
    return []


def _lfm(escapes: bool, span: str, _: Sequence[Tool]) -> list[Call]:
    return _listed(_inside(span, "<|tool_call_start|>", "<|tool_call_end|>"), escapes)


def _write_lfm(calls: list[Call]) -> str:
    def argument(key: str, value: Any) -> str:
        plain = value is None or isinstance(value, bool)
        return f"{key}={value if plain else json.dumps(value, ensure_ascii=False)}"

    listed = (f"{name}({', '.join(map(argument, given, given.values()))})" for name, given in calls)
    return f"<|tool_call_start|>[{', '.join(listed)}]<|tool_call_end|>"


def _write_granite(calls: list[Call]) -> str:
    listed = [{"name": name, "arguments": given} for name, given in calls]
    return f"<|tool_call|>{json.dumps(listed, ensure_ascii=False)}"


def _json_head(before: str, *tail: str) -> CallHead:
    lead = r'\s?,\s{0,9}"(arguments|parameters)": ?'
    return CallHead(before + r'\s*\{\s*"name"\s*:\s*"NAME"', ("}", *tail), lead)


def _tags(tag: str, padding: str = "\n?") -> CallFormat:
    opening, closing = f"<{tag}>", f"</{tag}>"
    heads = (
        _json_head(f"^{opening}", closing),
        _JSON_HEAD,
        CallHead(rf"^{opening}\s*<function=NAME>", ("</function>", closing), native=False),
        CallHead(rf"^{opening}NAME(?:\n|<arg_key>)", (closing,), native=False),
    )
    return CallFormat((opening,), (closing,), partial(_between, tag, padding), heads)


def _invoking(prefix: str, tag: str) -> CallFormat:
    head = CallHead(f'<{prefix}invoke name="NAME">', (f"</{prefix}invoke>",), native=False)
    parse = partial(_invocations, prefix, tag)
    return CallFormat((f"<{tag}>",), (f"</{tag}>",), parse, (head,), inner=(prefix,))


_JSON_HEAD = _json_head(r"(?:^|^[<\[][^{]*|\}\s*[,;])")  # the first of a span, or a later one
_PYTHON_HEAD = CallHead(r"(?:^[^\[]*\[|\),)\s*NAME\(", (")",), lead="", native=False)
HERMES = replace(
    _tags("tool_call"),
    bare=('{"name"',),  # small models forget the tags
    inner=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
LLAMA = CallFormat(
    ("<|python_tag|>", "<|python_start|>", "<function="),
    ("<|python_end|>", "</function>"),
    _llama,
    (_JSON_HEAD, _PYTHON_HEAD, CallHead("^<function=NAME>", ("</function>",))),
    bare=("{", "["),
)
MISTRAL = CallFormat(
    ("[TOOL_CALLS]",),
    (),
    _mistral,
    (_JSON_HEAD, CallHead(r"^\[TOOL_CALLS\]NAME(?:(?:\[CALL_ID\]\w+)?\[ARGS\]|(?=\{))")),
    inner=("[ARGS]", "[CALL_ID]"),
)
GEMMA = CallFormat(
    ("<|tool_call>",),
    ("<tool_call|>",),
    _gemma,
    (CallHead(r"^<\|tool_call>call:NAME(?=\{)", ("<tool_call|>",), native=False),),
    inner=(GEMMA_QUOTE,),
)
HARMONY = CallFormat(
    ("<|start|>", "<|channel|>"),
    ("<|message|>", "<|call|>", "<|end|>"),
    _harmony,
    (CallHead(r"^[^{]*\bto=(?:functions\.)?NAME(?=[\s<])[^{]*<\|message\|>"),),
    bare=("to=functions.",),
    inner=("<|constrain|>",),
    dropped=("<|end|>", "<|return|>"),
)
LFM = CallFormat(
    ("<|tool_call_start|>",),
    ("<|tool_call_end|>",),
    partial(_lfm, True),
    (_JSON_HEAD, _PYTHON_HEAD),
    write=_write_lfm,
)
GRANITE = CallFormat(
    ("<|tool_call|>",),
    (),
    lambda span, _: json_calls(_inside(span, "<|tool_call|>")),
    (_JSON_HEAD,),
    write=_write_granite,
)
_ATEM = _invoking("atem:", "atem:function_calls") | CallFormat(
    ("<|start|>",), ("<|message|>",), _header, bare=("to=",), dropped=("<|eom|>",)
)
# What `call_schema` constrains a model to.
PLAIN_JSON = CallFormat((), (), lambda span, _: json_calls(span), bare=("{", "["))
_SIGNS = (
    ("<|channel|>", HARMONY),
    ("<|tool_call>", GEMMA),
    ("[TOOL_CALLS]", MISTRAL),
    ("<tool_call>", HERMES),
    ("<|tool_call_start|>", LFM),
    ("<|tool_call_start|>", replace(LFM, parse=partial(_lfm, False))),
    ("List of tools: ", LFM),
    ("<|tool_call|>", GRANITE),
    ("<seed:tool_call>", _tags("seed:tool_call", padding="")),
    ("<minimax:tool_call>", _invoking("", "minimax:tool_call")),
    ("<atem:function_calls>", _ATEM),
    ("｜DSML｜", _invoking("｜DSML｜", "｜DSML｜function_calls")),  # noqa: RUF001
    ("｜DSML｜", _invoking("｜DSML｜", "｜DSML｜tool_calls")),  # noqa: RUF001
    ("ipython", LLAMA),  # the role of a tool's answer
)
# Cohere's models write these around an answer.
_WRAPPERS = ("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>")


def call_formats(template: str) -> list[CallFormat]:
    """Those whose signs a chat template has, the likeliest first."""
    return [format for sign, format in _SIGNS if sign in template]


def unwrapping(format: CallFormat, template: str) -> CallFormat:
    """It also takes out the marks that this template has around an answer."""
    wrappers = tuple(mark for mark in _WRAPPERS if mark in template)
    return replace(format, dropped=format.dropped + wrappers)
