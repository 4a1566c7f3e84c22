"""Runs a chat template, and gives it each value in the form that it takes, as probes find it."""

import hashlib
import itertools
import json
import operator
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import msgspec
from transformers import PreTrainedTokenizerBase

from blockq.protocol import limits
from blockq.protocol.chat import Json, Tool, earlier_thoughts, tool_call
from blockq.protocol.errors import Code, bad_field
from blockq.worker.engine.text.parsing.asking import with_definitions
from blockq.worker.engine.text.parsing.formats import MISTRAL, Call, call_formats
from blockq.worker.engine.text.parsing.learning import TAG, units
from blockq.worker.engine.text.turns import THOUGHT_KEYS, as_parts
from blockq.worker.engine.work import checkpoint, checkpoints_in

MANY_TURNS, _MANY_VALUES = 500, 10_000  # with fewer, even a slow template soon returns
_TEMPLATE_FILES = ("<template>", "chat_template_utils.py")  # Jinja's code, and what feeds it

QUESTION = {"role": "user", "content": "probed_question"}
_ANSWER = {"role": "assistant", "content": "probed_answer"}
# Some templates fail on a tool that lacks these.
_BARE_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


def probing_tool(name: str, properties: Json, **more: Any) -> Tool:
    schema = {"type": "object", "properties": properties, "required": list(properties), **more}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def calling(*calls: Call) -> Json:
    """The assistant's message. Its ids are numbers, and of the one length that Mistral takes."""
    made = [tool_call(f"{at:09}", *call) for at, call in enumerate(calls, 1)]
    return {"role": "assistant", "content": "", "tool_calls": made}


_TOOL = probing_tool("probed_tool", {"key": {"type": "string", "description": "Any."}})
_CALL = calling(("probed_tool", {"key": "probed_argument"}))
_RESULT = {"role": "tool", "tool_call_id": _CALL["tool_calls"][0]["id"], "content": "probed_result"}
_CHATS = {  # for each role, a message and a short chat that has it
    "user": (QUESTION, [QUESTION]),
    "system": (_SYSTEM := {"role": "system", "content": "probed_rule"}, [_SYSTEM, QUESTION]),
    "assistant": (_ANSWER, [QUESTION, _ANSWER, QUESTION]),
    "tool": (_RESULT, [QUESTION, _CALL, _RESULT]),
}


class JinjaTemplate:
    """Its messages and tools have OpenAI's shapes."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, image_mark: str = "") -> None:
        """A template that writes an `image_mark` gets lists of parts, where it takes texts too."""
        self.image_mark = image_mark
        self._tokenizer = tokenizer
        source: Any = tokenizer.chat_template or ""
        # Some models have one template for chats with tools, and one for those without.
        self.source = "".join(source.values()) if isinstance(source, dict) else str(source)
        self._short_ids = MISTRAL in call_formats(self.source)  # it refuses any other kind
        self._arguments_as_text = self._inlines = False
        self._parts = dict.fromkeys(_CHATS, bool(image_mark))
        self._no_tools: list[Tool] | None = None
        if not self.attempt([QUESTION], None):  # some loop over the tools without asking
            self._no_tools = []
            self._no_tools = [] if self.attempt([QUESTION], None) else None
        self._find_content_forms()
        if not self._shows("probed_argument", [QUESTION, _CALL, _RESULT]):
            self._arguments_as_text = True
            self._arguments_as_text = self._shows("probed_argument", [QUESTION, _CALL, _RESULT])
        exchange = self.attempt([QUESTION, _CALL, _RESULT], [_TOOL])
        self.shows_calls = "probed_argument" in exchange and "probed_result" in exchange
        self.shows_ids = exchange.count(_RESULT["tool_call_id"]) > 1
        self.shows_tools = self._shows("probed_tool", [QUESTION])
        definitions = {"$defs": {"A": {"type": "string", "description": "probed_definition"}}}
        referring = probing_tool("probed_tool", {"key": {"$ref": "#/$defs/A"}}, **definitions)
        self._inlines = "probed_definition" not in self.attempt([QUESTION], [referring])

    def apply(self, messages: list[Json], tools: list[Tool] | None, /, **variables: Any) -> str:
        """A template is a program, and may raise anything."""
        names: dict[str, str] = {}
        turns = [self._turn(message, names) for message in messages]
        full: Any = [self._tool(tool) for tool in tools] if tools else self._no_tools
        full = with_definitions(full) if tools and self._inlines else full
        checkpoint()
        with _guard(turns, full, variables):
            text = self._tokenizer.apply_chat_template(turns, full, tokenize=False, **variables)
        return str(text)

    def attempt(self, messages: list[Json], tools: list[Tool] | None, /, **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self.apply(messages, tools, **{"add_generation_prompt": True} | variables)
        except Exception:
            return ""

    def written(
        self, message: Json, tools: list[Tool], after_prompt: bool = False, **variables: Any
    ) -> str:
        """What the model would write for an assistant's message, whose texts have "probed".

        It starts where it differs from a plain answer, or else `after_prompt`, and ends before a
        tag with which a plain answer ends.
        """
        plain, own = (
            units(self.attempt([QUESTION, each], tools, add_generation_prompt=False, **variables))
            for each in (_ANSWER, message)
        )
        after = plain[plain.index(_ANSWER["content"]) :] if _ANSWER["content"] in plain else []
        ends = [unit for unit in after if re.fullmatch(TAG, unit)][:2]  # of the text and the turn
        before = units(self.attempt([QUESTION], tools, **variables)) if after_prompt else plain
        alike = itertools.takewhile(bool, map(operator.eq, before, own))
        own = own[sum(alike) :]
        first = next((at for at, unit in enumerate(own) if "probed" in unit), 0)
        end = next((at for at in range(first, len(own)) if own[at] in ends), len(own))
        return "".join(own[:end])

    def _shows(self, word: str, messages: list[Json]) -> bool:
        return word in self.attempt(messages, [_TOOL])

    def _find_content_forms(self) -> None:
        """A template may drop the form that it does not expect, or print it as a list."""
        for role, (message, chat) in _CHATS.items():
            usual = self._parts[role]
            for parts in (usual, not usual, usual):
                self._parts[role] = parts
                text = self.attempt(chat, None) or self.attempt(chat, [_TOOL])
                word = message["content"]
                if word in text and not re.search(rf"""text\\?['"]: ?\\?['"]{word}""", text):
                    break
            if role == "user":
                self._parts = dict.fromkeys(_CHATS, parts)

    def _turn(self, message: Json, names: dict[str, str]) -> Json:
        """`names` are those of the tools that were called so far, by their calls' ids."""
        turn = dict(message)
        if isinstance(turn["content"], list) or self._parts.get(turn["role"], self._parts["user"]):
            parts = as_parts(turn["content"])
            turn["content"] = [p if p["type"] == "text" else {"type": "image"} for p in parts]
        if calls := turn.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in calls}
            turn["tool_calls"] = [self._call(call) for call in calls]
        if (answered := turn.get("tool_call_id", "")) and answered in names:
            turn = {"name": names[answered]} | turn | {"tool_call_id": self._id(answered)}
        if thoughts := earlier_thoughts(message):
            turn |= dict.fromkeys(THOUGHT_KEYS, thoughts)
        return turn

    def _call(self, call: Json) -> Json:
        function = call["function"]
        if not self._arguments_as_text:
            function = function | {"arguments": json.loads(function["arguments"])}
        return call | {"id": self._id(call["id"]), "function": function}

    def _id(self, given: str) -> str:
        if self._short_ids and not (len(given) == 9 and given.isalnum()):
            return hashlib.sha256(given.encode()).hexdigest()[:9]
        return given

    def _tool(self, tool: Tool) -> Json:
        function: Json = dict(tool["function"])
        function |= {key: value for key, value in _BARE_FUNCTION.items() if key not in function}
        return {**tool, "function": function}


def _guard(turns: list[Json], tools: Any, variables: Json) -> AbstractContextManager[None]:
    """Many templates search the chat for each message, so their time grows with its square."""
    given = msgspec.json.encode((tools, variables, [turn.get("tool_calls") for turn in turns]))
    if len(turns) <= MANY_TURNS and given.count(b",") <= _MANY_VALUES:
        return nullcontext()
    field = "messages" if len(turns) > MANY_TURNS or not tools else "tools"
    problem = f"takes the model's chat template over the limit of {limits.TEMPLATE_SECONDS} seconds"
    refusal = bad_field(field, problem, Code.TOO_LARGE)
    return checkpoints_in(_TEMPLATE_FILES, limits.TEMPLATE_SECONDS, refusal)
