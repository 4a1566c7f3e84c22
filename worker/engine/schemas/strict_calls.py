"""Holds the arguments of a `strict` tool to its schema, once the model has chosen to call it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockq.protocol.chat import Tool, ToolCall
from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.protocol.request import Request
from blockq.worker.engine.schemas.fit import misfits
from blockq.worker.engine.schemas.grammar import Grammar, GrammarCompiler
from blockq.worker.engine.schemas.unique import check_unique_items, schemas_of
from blockq.worker.engine.text.detokenizer import Vocabulary
from blockq.worker.engine.text.parsing.asking import arguments_schema
from blockq.worker.engine.text.parsing.formats import CallHead
from blockq.worker.engine.text.parsing.values import JSON

_LONGEST_HEAD = 512  # characters


@dataclass(frozen=True, slots=True)
class StrictRules:
    """What the replies of one request have in common."""

    request: Request
    vocabulary: Vocabulary
    tokenize: Callable[[str], list[int]]
    heads: list[re.Pattern[str]]
    grammar: Grammar  # of a head's number, a tool's name, and then the rest of that call


def strict_rules(
    request: Request, heads: Sequence[CallHead], compiler: GrammarCompiler, vocabulary: Vocabulary
) -> StrictRules | None:
    """None if no tool is strict. Raises InvalidRequest only for a tool that demands to be."""
    tools = {tool["function"]["name"]: tool for tool in request.callable_tools}
    demanded = [name for name, tool in tools.items() if tool["function"].get("strict")]
    fields = schemas_of(request)
    schemas = {name: compiler.tried(_schema(tools[name]), fields[name][0]) for name in demanded}

    def rules(names: Sequence[str]) -> StrictRules:
        patterns: list[re.Pattern[str]] = []
        calls = []
        for head in heads:
            # What is only preferred is not worth taking a model out of its own format.
            if own := [name for name in names if head.native or name in demanded]:
                calls += [(len(patterns), head, name) for name in own]
                either = f"(?P<name>{'|'.join(map(re.escape, own))})"
                patterns.append(re.compile(head.pattern.replace("NAME", either)))
        lark = _lark(calls, {name: schemas[name] for name in names}, vocabulary.added)
        grammar = compiler.compile_lark(lark, "tools")
        return StrictRules(request, vocabulary, compiler.tokenize, patterns, grammar)

    for name, tool in tools.items():
        if request.prefer_strict and "strict" not in tool["function"]:
            with suppress(InvalidRequest):
                schemas[name] = compiler.tried(_schema(tool), fields[name][0])
    if len(schemas) > len(demanded):
        with suppress(InvalidRequest):
            return rules(list(schemas))
    return rules(demanded) if demanded else None


class StrictCalls:
    """After each token, call `accept`, and then `follow` with what the reply has made of it."""

    def __init__(self, rules: StrictRules) -> None:
        self._rules = rules
        self._grammar: Grammar | None = None  # while a call is held to it
        self._name = self._begun = ""  # its tool, and the text that it had when the grammar began
        self._tokens: list[int] = []  # since then
        self._held: list[tuple[str, Any]] = []  # the calls that went through the grammar
        self._span = ""
        self._checked = 0

    def allowed(self) -> NDArray[np.uint8] | None:
        """None if all tokens are."""
        return self._grammar.allowed() if self._grammar else None

    def accept(self, token: int) -> None:
        if self._grammar:
            self._tokens.append(token)
            self._advance(self._grammar, [token])

    def follow(self, span: str, calls: Sequence[ToolCall]) -> None:
        """Raises InvalidRequest for a call that got past the grammar, and does not fit."""
        for call in calls[self._checked :]:
            self._check(call)
        self._checked = len(calls)
        seen, self._span = len(self._span) if span.startswith(self._span) else 0, span
        if self._grammar or len(span) == seen:
            return
        for number, head in enumerate(self._rules.heads):
            for found in head.finditer(span, max(seen - _LONGEST_HEAD, 0)):
                if found.end() >= seen:
                    self._name, self._begun, self._tokens = found["name"], span[found.end() :], []
                    start = self._rules.tokenize(f"{number} {self._name} {self._begun}")
                    self._advance(self._rules.grammar.copy(), start)
                    return

    def _advance(self, grammar: Grammar, tokens: list[int]) -> None:
        """The grammar is given up if it does not allow them, as when thoughts are cut short."""
        self._grammar = grammar if grammar.try_accept(tokens) else None
        if self._grammar and grammar.is_whole():
            text = self._begun + self._rules.vocabulary.text(self._tokens, continues=True)
            with suppress(ValueError):
                self._held.append((self._name, JSON.raw_decode(text, text.index("{"))[0]))
            self._grammar = None

    def _check(self, call: ToolCall) -> None:
        request, name = self._rules.request, call["function"]["name"]
        functions = (tool["function"] for tool in request.callable_tools)
        if not any(each.get("strict") for each in functions if each["name"] == name):
            return
        if (name, json.loads(call["function"]["arguments"])) in self._held:
            check_unique_items(request, "", [call])
        elif misfits(request, [call], held=False):
            problem = ": the model called this strict tool with arguments that do not fit"
            raise bad_field(schemas_of(request)[name][0], problem, Code.INVALID_SCHEMA)


def _schema(tool: Tool) -> dict[str, Any]:
    given = tool["function"].get("parameters", {})
    takes_any = given and "properties" not in given
    return {"type": "object"} | given if takes_any else arguments_schema(tool)


def _lark(
    calls: Sequence[tuple[int, CallHead, str]], schemas: Mapping[str, str], added: Mapping[str, int]
) -> str:
    def mark(text: str) -> str:
        """A token of its own does not match its text."""
        spelled = json.dumps(text, ensure_ascii=False)
        return f"SPACE? ({spelled} | <[{added[text]}]>)" if text in added else f"SPACE? {spelled}"

    rules = {name: f"arguments_{at}" for at, name in enumerate(schemas)}
    options = (
        f'"{number} {name} " {f"/{head.lead}/" if head.lead else ""} {rules[name]} '
        + " ".join(map(mark, head.tail))
        for number, head, name in calls
    )
    return "\n".join(
        [
            f"start: ({' | '.join(options)}) SPACE?",  # the token that ends a call may go on
            r"SPACE: /[ \n]{1,4}/",
            *(f"{rules[name]}: %json {schema}" for name, schema in schemas.items()),
        ]
    )
