"""Finds the least change to a chat after which its template leaves nothing of it out.

Each text, call and tool gets a word of its own, and the prompt is searched for those. The user's
own words would not do: a template may escape them, and they may be in the prompt by chance.
"""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec

from blockq.protocol.chat import Json, Tool
from blockq.protocol.errors import InvalidRequest
from blockq.worker.engine.text import turns
from blockq.worker.engine.text.parsing.asking import as_plain_turns, with_description
from blockq.worker.engine.text.parsing.formats import Call, CallFormat
from blockq.worker.engine.text.template import JinjaTemplate

Change = Callable[[Sequence[Json]], list[Json]]

_TRACER = re.compile(r"qz\d+zq")
_AS_CALLS: tuple[Change, ...] = (list, turns.one_call_each)  # which leave calls to the template
_LONGEST_KEY = 4096  # bytes, of the chats whose layout is remembered


class ChatLayout(NamedTuple):
    """In the order in which they matter to the model."""

    tools_in_words: bool
    calls: Change
    images: Change  # in results
    text: Change  # beside calls
    system: Change
    neighbours: Change

    def of(self, messages: list[Json], tools: list[Tool]) -> tuple[list[Json], list[Tool]]:
        messages = self.text(self.images(self.calls(messages)))
        if self.tools_in_words:
            messages, tools = with_description(messages, tools), []
        return self.neighbours(self.system(messages)), tools


class LeftOut(Exception):
    """No layout gets this into the prompt."""

    def __init__(self, kind: str, index: int) -> None:
        self.kind, self.index = kind, index  # of "messages" or of "tools"


class ChatAdapter:
    def __init__(self, template: JinjaTemplate, format: CallFormat | None) -> None:
        """Without a `format`, the calls that the template asks for could not be read."""
        self._template = template
        # A model that learned Hermes' format, such as SmolLM3, misses a result without its breaks.
        calls: list[Change] = [partial(as_plain_turns, padding="\n" * template.shows_tools)]
        if format:
            own = [partial(_calls_in_text, format.write)] if format.write else []
            calls = [*_AS_CALLS, *own, *calls]
        self._choices: tuple[Sequence[Any], ...] = (  # for each field of a layout, mildest first
            (False, True) if format and template.shows_tools else (True,),
            calls,
            (list, turns.images_after_results),
            (list, turns.text_in_thoughts, turns.text_before_calls, turns.text_once_a_turn),
            (list, turns.one_leading_system, turns.no_later_system, turns.no_system),
            (list, turns.alternating),
        )
        self._remembered = lru_cache(256)(self._layout_of_roles)

    def render(self, messages: list[Json], tools: list[Tool], variables: Json) -> str:
        """Raises LeftOut, or whatever the template does."""
        if not self._template.shows_ids:
            messages = turns.results_in_order(messages)
        plain = not tools and all(
            isinstance(each["content"], str) and "tool_calls" not in each for each in messages
        )
        roles = [(each["role"], bool(each["content"])) for each in messages]
        # The rows of a table differ only in their words, so they share one search.
        if plain and len(key := msgspec.json.encode((roles, variables))) < _LONGEST_KEY:
            layout = self._remembered(key)
        else:
            layout = self._layout(messages, tools, variables)
        return self._template.apply(*layout.of(messages, tools), **variables)

    def _layout_of_roles(self, key: bytes) -> ChatLayout:
        roles, variables = msgspec.json.decode(key)
        messages = [{"role": role, "content": "a" * has_text} for role, has_text in roles]
        return self._layout(messages, [], variables)

    def _layout(self, messages: list[Json], tools: list[Tool], variables: Json) -> ChatLayout:
        """From the plainest layout, each choice goes back to the mildest that loses nothing."""
        traced = _Traced(messages, tools, self._template.image_mark)
        tried: list[tuple[object, Exception | None]] = []

        def fault(layout: ChatLayout) -> Exception | None:
            try:
                chat = layout.of(traced.messages, traced.tools)
            except Exception as error:
                return error
            for earlier, found in tried:  # most changes find nothing to change
                if earlier == chat:
                    return found
            try:
                found = traced.left_out(self._template.apply(*chat, **variables))
            except InvalidRequest:  # past a limit
                raise
            except Exception as error:
                found = error
            tried.append((chat, found))
            return found

        options = dict(zip(ChatLayout._fields, self._choices, strict=True))
        if not self._template.shows_calls and any("tool_calls" in each for each in messages):
            options["calls"] = [each for each in options["calls"] if each not in _AS_CALLS]
        mildest = ChatLayout(*(choices[0] for choices in options.values()))
        if (first := fault(mildest)) is None:
            return mildest
        layout = ChatLayout(*(choices[-1] for choices in options.values()))
        for name, choices in options.items():
            milder = (layout._replace(**{name: choice}) for choice in choices)
            layout = next((each for each in milder if fault(each) is None), layout)
        if (last := fault(layout)) is None:
            return layout
        raise last if isinstance(last, LeftOut) else first


class _Traced:
    """A chat with a word added to each of its parts."""

    def __init__(self, messages: list[Json], tools: list[Tool], image_mark: str) -> None:
        self._image_mark = image_mark
        self._images: list[int] = []  # for each, the index of its message
        self._numbers = itertools.count()
        self._parts: dict[str, tuple[str, int]] = {}
        self._said: list[str] = []  # by the assistant
        self.messages = [self._message(message, at) for at, message in enumerate(messages)]
        ends_in_result = messages[-1]["role"] == "tool" and self._parts
        self._last = [*self._parts][-1] if ends_in_result else None
        self.tools = [self._tool(tool, at) for at, tool in enumerate(tools)]

    def left_out(self, prompt: str) -> LeftOut | None:
        if prompt.count(self._image_mark) < len(self._images):
            return LeftOut("messages", self._images[-1])
        places = {found[0]: found.start() for found in _TRACER.finditer(prompt.lower())}
        lost = [word for word in self._parts if word not in places]
        if self._last and not lost:
            # Gemma 4 takes the text beside calls for the answer to their results, and ends there.
            lost = [word for word in self._said if places[word] > places[self._last]]
        return LeftOut(*self._parts[lost[0]]) if lost else None

    def _word(self, kind: str, index: int) -> str:
        self._parts[word := f"qz{next(self._numbers)}zq"] = kind, index
        return word

    def _tool(self, tool: Tool, at: int) -> Tool:
        name = tool["function"]["name"] + self._word("tools", at)
        return {**tool, "function": {**tool["function"], "name": name}}

    def _message(self, message: Json, at: int) -> Json:
        def text(given: str) -> str:
            if not given.strip():
                return given
            word = self._word("messages", at)
            self._said += [word] * (message["role"] == "assistant")
            return f"{given} {word}"  # at the end, since templates cut thoughts off the start

        def call(given: Json) -> Json:
            word, arguments = self._word("messages", at), given["function"]["arguments"]
            try:
                arguments = json.dumps(json.loads(arguments) | {word: word})
            except (ValueError, TypeError, RecursionError):
                arguments += word
            return given | {"function": given["function"] | {"arguments": arguments}}

        if isinstance(content := message["content"], str):
            content = text(content)
        else:
            self._images += [at for part in content if "text" not in part]
            content = [p | {"text": text(p["text"])} if "text" in p else p for p in content]
        calls = [call(each) for each in message.get("tool_calls", ())]
        return message | {"content": content} | ({"tool_calls": calls} if calls else {})


def _calls_in_text(write: Callable[[list[Call]], str], messages: Sequence[Json]) -> list[Json]:
    """For a model that knows tools, and whose template leaves its calls to the caller."""
    changed = [dict(message) for message in messages]
    for message in changed:
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
            message["content"] += write(calls)
    return changed
