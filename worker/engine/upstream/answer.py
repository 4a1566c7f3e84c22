"""Follows one call: parts its thoughts, text and calls, and publishes what is new in them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from blockq.chat import ToolCall, tool_call
from blockq.request import Request
from blockq.result import Piece, TokenLogprob
from blockq.worker.engine.text.parsing.calls import CallReader, call_id
from blockq.worker.engine.text.parsing.formats import HERMES, PLAIN_JSON
from blockq.worker.engine.text.parsing.thoughts import THINK, ThoughtReader
from blockq.worker.engine.text.stops import StopMatcher
from blockq.worker.engine.upstream.bodies import constrains_calls
from blockq.worker.engine.upstream.dialects import Body
from blockq.worker.engine.upstream.replies import CallPart, Reply, Usage
from blockq.worker.engine.upstream.server import Server
from blockq.worker.engine.upstream.trouble import Trouble

# A whole answer costs both sides far less than a streamed one, but a long one looks like a hang.
_LONGEST_UNSTREAMED = 1024


@dataclass(slots=True)
class Told:
    """What the reader of one variant has. Without `stream`, what one call has given."""

    index: int
    text: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)  # they are told last, and all at once


class Answer:
    def __init__(
        self, request: Request, told: Told, publish: Callable[[Piece], None], repeats: bool
    ) -> None:
        """If it `repeats` an earlier call, it should begin with what has been told."""
        self._request, self._publish = request, publish
        self.told = told if request.stream else Told(told.index)
        self._expected = "".join(told.text) if repeats else ""
        self._expected_thoughts = "".join(told.thoughts) if repeats else ""
        self._expected_logprobs = len(told.logprobs) if repeats else 0
        self._repeated_thoughts: list[str] = []
        self._logprobs: list[TokenLogprob] = []  # not told yet
        # A server leaves thoughts, and calls, in the text if it was started with no parser.
        fresh_turn = request.messages and repeats and not request.continue_final_message
        self._thought_reader = ThoughtReader(THINK) if fresh_turn else None
        self._call_reader: CallReader | None = None
        self._call_parts: dict[object, list[CallPart]] = {}
        # The server gets the stop strings too, but some leak one's start, or ignore them.
        self._stops = StopMatcher(request.stop)
        self.calls: list[ToolCall] = []
        self.usage = Usage()
        self.chunks = 0
        self.first_token_at = 0.0
        self.reason: str | None = None
        self.diverged = False

    @property
    def only_thought(self) -> bool:
        return any(self.told.thoughts) and not (any(self.told.text) or self.calls)

    async def read(self, server: Server, body: Body) -> None:
        request = self._request
        if request.callable_tools:
            format = PLAIN_JSON if constrains_calls(server.dialect, request) else HERMES
            self._call_reader = CallReader(format, request, self.told.index)
        we_stop = bool(request.stop) and "stop" not in body
        stream = request.stream or we_stop or request.output_limit > _LONGEST_UNSTREAMED
        if server.dialect.name == "llamacpp":
            # Its whole answer would repeat the message, and it streams no calls with logprobs.
            stream |= request.continue_final_message
            stream &= not body.keys() >= {"tools", "logprobs"}
        whole = await server.complete(body, stream, self._take)
        if self.diverged:
            return
        if self.reason in ("abort", "error") or not (self.reason or (whole and self.chunks)):
            raise Trouble("an answer that ends early")
        self.reason = self.reason or "stop"
        if we_stop and self.usage.prompt_tokens is None:  # we hung up before the counts came
            self.usage = await prompt_usage(server, body)
        self._end()

    def _take(self, reply: Reply) -> bool:
        self.usage = reply.usage or self.usage
        for choice in (reply.choices or ())[:1]:
            self.reason = choice.finish_reason or self.reason
            if (count := self._request.logprobs) is not None:
                entries = [token.with_top(count) for token in choice.tokens]
                self._logprobs += entries[self._expected_logprobs :]
                self._expected_logprobs = max(self._expected_logprobs - len(entries), 0)
            thoughts, text, calls = choice.thoughts, choice.content, choice.calls
            if thoughts or text or calls:
                self.chunks += 1
                self.first_token_at = self.first_token_at or time.monotonic()
                for part in calls:
                    self._add_call_part(part)
                if self._thought_reader:
                    more, text = self._thought_reader.feed(text)
                    thoughts += more
                text = self._call_reader.feed(text) if self._call_reader else text
                self._tell(thoughts, self._stops.feed(text))
        if self._stops.stopped:
            self.reason = "stop"
        return not (self.diverged or self._stops.stopped)

    def _add_call_part(self, part: CallPart) -> None:
        calls = self._call_parts
        key: object = part.index
        if key is None:  # a name starts a call, and a part with none goes on with the last
            key = object() if not calls or (part.function and part.function.name) else [*calls][-1]
        calls.setdefault(key, []).append(part)

    def _end(self) -> None:
        thoughts, text = self._thought_reader.finish() if self._thought_reader else ("", "")
        if reader := self._call_reader:
            text = reader.feed(text) + reader.finish()
            self.calls += reader.calls
        text += "".join(map(self._take_call, self._call_parts.values()))
        if not self._request.parallel_tool_calls:
            del self.calls[1:]
        self._tell(thoughts, self._stops.feed(text) + self._stops.flush(), last=True)
        self.diverged |= bool(self._expected)

    def _take_call(self, parts: list[CallPart]) -> str:
        """Returns it as text, if it is no valid call."""
        functions = [part.function for part in parts if part.function]
        name = next((function.name for function in functions if function.name), "")
        given = (tool_call("", name, function.arguments or "") for function in functions)
        arguments = "".join(call["function"]["arguments"] for call in given) or "{}"
        offered = any(tool["function"]["name"] == name for tool in self._request.callable_tools)
        if not (offered and _is_object(arguments)):
            return f'{{"name": {msgspec.json.encode(name).decode()}, "arguments": {arguments}}}'
        id = parts[0].id or call_id(self._request, self.told.index, len(self.calls))
        self.calls.append(tool_call(id, name, arguments))
        return ""

    def _tell(self, thoughts: str, text: str, last: bool = False) -> None:
        known = min(len(text), len(self._expected))
        if text[:known] != self._expected[:known]:
            self.diverged = True
            return
        thoughts = self._new_thoughts(thoughts) if self._expected_thoughts else thoughts
        text, self._expected = text[known:], self._expected[known:]
        calls = self.calls if last else []
        if self._expected or not (thoughts or text or calls or (last and self._logprobs)):
            return
        told, logprobs, self._logprobs = self.told, self._logprobs, []
        told.text.append(text)
        told.thoughts.append(thoughts)
        told.logprobs += logprobs
        told.calls += calls
        if self._request.stream:
            self._publish(Piece(text, told.index, [], logprobs or None, thoughts, calls))

    def _new_thoughts(self, thoughts: str) -> str:
        expected = self._expected_thoughts
        self._repeated_thoughts.append(thoughts)
        if thoughts[: len(expected)] == expected[: len(thoughts)]:
            self._expected_thoughts = expected[len(thoughts) :]
            return thoughts[len(expected) :]
        # No server goes on with thoughts, so the reader sees the model start them again.
        self._expected_thoughts = ""
        return "\n\n" + "".join(self._repeated_thoughts)


async def prompt_usage(server: Server, body: Body) -> Usage:
    shortest = {name: value for name, value in body.items() if name != "min_tokens"}
    counted = await server.whole(shortest | {"max_tokens": 1})
    return Usage((counted.usage or Usage()).prompt_tokens)


def _is_object(text: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(text), dict)
    except (msgspec.DecodeError, RecursionError):
        return False
