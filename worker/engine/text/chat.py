"""Writes a conversation, with its tools and thoughts, in the model's chat template."""

import json
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from transformers import PreTrainedTokenizerBase

from blockq.protocol.chat import Json, earlier_calls
from blockq.protocol.errors import Code, InvalidRequest, bad_field, shown
from blockq.protocol.request import Request
from blockq.worker.engine.text.adapting import ChatAdapter, LeftOut
from blockq.worker.engine.text.effort import effort_variables
from blockq.worker.engine.text.parsing.calls import CallReader
from blockq.worker.engine.text.parsing.formats import (
    HERMES,
    Call,
    CallFormat,
    call_formats,
    unwrapping,
)
from blockq.worker.engine.text.parsing.learning import learned_format
from blockq.worker.engine.text.parsing.thoughts import Marks, ThoughtReader, thought_marks
from blockq.worker.engine.text.template import QUESTION, JinjaTemplate, calling, probing_tool

# The backslash shows whether a format has escapes.
_CALLS: list[Call] = [(f"probed_{name}", {"key": "a\\n probed"}) for name in ("one", "two")]
_TOOLS = [probing_tool(name, {"key": {"type": "string", "description": ""}}) for name, _ in _CALLS]


@dataclass(frozen=True, slots=True)
class Thoughts:
    """The reply may start with thoughts, or, if they are `opened`, it starts within them."""

    marks: Marks
    opened: bool
    gap: str  # what the model writes between them and a plain answer


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, image_mark: str = "") -> None:
        """`image_mark` is what the template of a processor writes for an image."""
        self._template = template = JinjaTemplate(tokenizer, image_mark)
        self._marks = thought_marks(template.source)
        own = self._own_format()
        self._adapter = ChatAdapter(template, own)
        self._efforts = effort_variables(template)
        own = unwrapping(own or HERMES, template.source)
        # Of its calls. Where tools are described in words, the model is asked for Hermes' too.
        self.format = own | HERMES
        # The model's format, if that puts marks into a reply which has no calls.
        self.framing = own if own.dropped else None

    def render(self, request: Request, named: str) -> str:
        """`named` is the named prompt, which becomes a system message."""
        if not self._template.source:
            problem = "needs a chat template, and this model has none; use 'prompt'"
            raise bad_field("messages", problem, Code.NO_CHAT_TEMPLATE)
        try:
            return self._render(request, named)
        except InvalidRequest:
            raise
        except LeftOut as lost:
            raise _left_out(lost, request, named) from None
        except Exception as error:  # a template is a program, and may raise anything
            problem = f"is refused by the chat template: {str(error)[:200]!r}"
            raise bad_field(self._field_at_fault(request, named), problem) from None

    def opening(self, named: str) -> str:
        """How a chat starts, to the end of its named prompt.

        All tenants share this part, and some templates put earlier turns before a system message.
        So it is found in a chat that holds nothing of any request.
        """
        text = self._attempt(Request(messages=[QUESTION]), named)
        named = named.strip()  # as many templates do
        return text[: text.find(named) + len(named)] if named in text else ""

    def thoughts(self, request: Request, text: str) -> Thoughts | None:
        """Of the reply that follows `text`, which is the rendered request."""
        if (marks := self._marks) is None:
            return None
        opened = text.rstrip().endswith(marks.open)
        if request.continue_final_message and request.messages:
            begun = request.messages[-1]["content"]
            opened = begun.lstrip().startswith(marks.open) and marks.close not in begun
            if not opened:
                return None
        elif not marks.before_answer and text.rstrip().endswith(marks.close):
            return None
        source = self._template.source.replace("\\n", "\n")
        space = next(
            each for each in ("\n\n", "\n", "") if not each or marks.close + each in source
        )
        return Thoughts(marks, opened, marks.before_answer or space)

    def _render(self, request: Request, named: str) -> str:
        messages = [self._message(at, each) for at, each in enumerate(request.messages or ())]
        if named:
            messages = [{"role": "system", "content": named}, *messages]
        tools = request.callable_tools
        if tools and self._template.shows_tools:  # a named call keeps the prompt of any other
            tools = request.tools or []
        variables = {
            "add_generation_prompt": not request.continue_final_message,
            "continue_final_message": request.continue_final_message,
            **self._efforts.get(request.reasoning_effort or "", {}),
            **(request.chat_template_kwargs or {}),
        }
        return self._adapter.render(messages, tools, variables)

    def _attempt(self, request: Request, named: str) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(request, named)
        except Exception:
            return ""

    def _field_at_fault(self, request: Request, named: str) -> str:
        """One without which the template would have taken the request."""
        names = ("chat_template_kwargs", "reasoning_effort", "continue_final_message", "tools")
        for name in filter(request.uses, names):
            if self._attempt(msgspec.structs.replace(request, **{name: None}), named):
                return name
        return "messages"

    def _message(self, at: int, message: Json) -> Json:
        """With no empty keys, and with its calls in one shape."""
        turn = {key: value for key, value in message.items() if value not in (None, [])}
        turn.pop("tool_calls", None)
        calls = earlier_calls(message)
        for number, call in enumerate(calls if self._template.shows_calls else ()):
            if not _is_object(call["function"]["arguments"]):
                field = f"messages[{at}].tool_calls[{number}].function.arguments"
                raise bad_field(field, "must be a JSON object")
        return turn | {"tool_calls": calls} if calls else turn

    def _own_format(self) -> CallFormat | None:
        """One that reads back the calls that the template writes. None if no such is found."""
        known = call_formats(self._template.source)
        for calls in (_CALLS, _CALLS[:1]) if self._template.shows_calls else ():
            written = self._template.written(calling(*calls), _TOOLS)
            if self._marks:  # some templates write empty thoughts before calls
                _, written = ThoughtReader(self._marks).feed(written, final=True)
            for format in filter(None, (*known, HERMES, learned_format(written, calls))):
                if _calls_in(written, format) == calls:
                    return format
        return known[0] if known else None if self._template.shows_calls else HERMES


def _calls_in(reply: str, format: CallFormat) -> list[Call]:
    reader = CallReader(format, Request(tools=_TOOLS))
    reader.feed(reply, final=True)
    functions = (call["function"] for call in reader.calls)
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


def _is_object(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict)
    return False


def _left_out(lost: LeftOut, request: Request, named: str) -> InvalidRequest:
    field, problem = "tools", "would be left out by the model's chat template"
    if lost.kind == "messages":
        at = lost.index - bool(named)
        field = f"messages[{at}]" if at >= 0 else "prefix"
        if at >= 0 and request.messages:
            problem += f"; its role is {shown(request.messages[at]['role'])}"
    return bad_field(field, problem, Code.UNSUPPORTED)
