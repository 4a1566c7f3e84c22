"""Follows one call: parts its thoughts, text and calls, and publishes what is new in them."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from blockq.protocol.chat import Function, ToolCall, tool_call
from blockq.protocol.errors import Code, InvalidRequest
from blockq.protocol.request import Request
from blockq.protocol.result import Piece, TokenLogprob
from blockq.worker.engine.loops import ends_at_loops
from blockq.worker.engine.schemas.fit import misfits
from blockq.worker.engine.text.parsing.calls import CallReader, call_id
from blockq.worker.engine.text.parsing.formats import HERMES, PLAIN_JSON
from blockq.worker.engine.text.parsing.thoughts import THINK, ThoughtReader
from blockq.worker.engine.text.stops import StopMatcher
from blockq.worker.engine.upstream import ollama
from blockq.worker.engine.upstream.bodies import constrains_calls
from blockq.worker.engine.upstream.dialects import Body
from blockq.worker.engine.upstream.loops import LoopWatch
from blockq.worker.engine.upstream.replies import CallPart, Reply, Usage
from blockq.worker.engine.upstream.server import Server
from blockq.worker.engine.upstream.thoughts import OpenedThoughts
from blockq.worker.engine.upstream.trouble import Trouble

# A whole answer costs both sides far less than a streamed one, but a long one looks like a hang.
_LONGEST_UNSTREAMED = 1024
_TAIL = 1000  # characters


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
        self._fresh_turn = request.messages and repeats and not request.continue_final_message
        self._thought_reader: ThoughtReader | None = None
        self._opened: OpenedThoughts | None = None
        self._call_reader: CallReader | None = None
        self._loop: LoopWatch | None = None
        self._before = "" if repeats else "".join([*told.thoughts, *told.text])
        self._tail = ""
        self._call_parts: dict[object, list[CallPart]] = {}
        # The server gets the stop strings too, but some leak one's start, or ignore them.
        self._stops = StopMatcher(request.stop)
        self.calls: list[ToolCall] = []
        self.misfits: list[Function] = []  # if there are any, the calls have not been told
        self.stop_sent = False
        self.usage = Usage()
        self.chunks = 0
        self.first_token_at = 0.0
        self.reason: str | None = None
        self.diverged = False

    @property
    def only_thought(self) -> bool:
        return any(self.told.thoughts) and not (any(self.told.text) or self.calls)

    @property
    def _cut(self) -> bool:
        return self.reason in ("length", "repetition")

    async def read(self, server: Server, body: Body) -> None:
        request, dialect = self._request, server.dialect
        if ends_at_loops(request):
            self._loop = LoopWatch(request, dialect)
            if self._loop.found(self._before):
                self.reason, self.usage = "repetition", await prompt_usage(server, body)
                return
        if request.callable_tools:
            format = PLAIN_JSON if constrains_calls(dialect, request) else HERMES
            self._call_reader = CallReader(format, request, self.told.index)
        if self._fresh_turn:
            self._thought_reader = ThoughtReader(THINK, calls=self._call_reader)
        # With no parser for thoughts, a server holds the answer to a schema from its first token.
        if self._fresh_turn and "response_format" not in body:
            self._opened = OpenedThoughts(server, body)
            if request.stream or request.stop:
                await self._opened.hurry()
            if self._opened.holding:  # the server would stop within the thoughts
                body = {name: value for name, value in body.items() if name != "stop"}
        self.stop_sent = "stop" in body
        whole = await self._call(server, body)
        if self.diverged:
            return
        self._settle_reason(server, whole)
        hung_up = self._stops.stopped and not self.stop_sent
        if (hung_up or self.reason == "repetition") and self.usage.prompt_tokens is None:
            self.usage = await prompt_usage(server, body)
        if self._opened:
            self._sort("", await self._opened.finish(self._cut))
        by_grammar = bool(self._call_parts) and dialect.name != "ollama"
        self._end(held=by_grammar or request.must_call or "response_format" in body)

    async def _call(self, server: Server, body: Body) -> bool:
        request = self._request
        we_stop = bool(request.stop) and not self.stop_sent
        stream = request.stream or we_stop or request.output_limit > _LONGEST_UNSTREAMED
        if server.dialect.name == "llamacpp":
            # Its whole answer would repeat the message, and it streams no calls with logprobs.
            stream |= request.continue_final_message
            stream &= not body.keys() >= {"tools", "logprobs"}
        aside = None
        if request.stream and self._opened and self._opened.holding:
            aside = asyncio.create_task(self._opened.ask_aside())
        try:
            return await server.complete(body, stream, self._take)
        finally:
            if aside:
                aside.cancel()
                await asyncio.wait([aside])

    def _settle_reason(self, server: Server, whole: bool) -> None:
        """Raises Trouble or InvalidRequest, if the answer did not end as an answer should."""
        if self.reason is None and server.dialect.name == "ollama":
            if not ollama.gave_up(self._tail):
                raise Trouble("an answer that ends early")
            if not self._loop:
                problem = "the upstream server (ollama) cut the answer, which repeats one token"
                raise InvalidRequest(problem, Code.UPSTREAM_ERROR)
            self.reason = "repetition"
        if self.reason in ("abort", "error") or not (self.reason or (whole and self.chunks)):
            raise Trouble("an answer that ends early")
        if self.reason == "content_filter":
            problem = "the upstream server's content filter cut the answer"
            raise InvalidRequest(problem, Code.UPSTREAM_ERROR)
        self.reason = "length" if self.reason == "model_length" else self.reason or "stop"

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
                said = thoughts + text
                for part in calls:
                    self._add_call_part(part)
                    said += str(part.function.arguments or "") if part.function else ""
                self._tail = (self._tail + said)[-_TAIL:]
                if self._loop and self._loop.found(said):
                    self.reason = "repetition"
                if self._opened:
                    text = self._opened.feed(text, bool(thoughts))
                self._sort(thoughts, text)
        return not (self.diverged or self._stops.stopped or self.reason == "repetition")

    def _sort(self, thoughts: str, text: str) -> None:
        if self._thought_reader:
            more, text = self._thought_reader.feed(text)
            thoughts += more
        text = self._call_reader.feed(text) if self._call_reader else text
        self._tell(thoughts, self._stops.feed(text))
        if self._stops.stopped:
            self.reason = "stop"

    def _add_call_part(self, part: CallPart) -> None:
        calls = self._call_parts
        key: object = part.index
        if key is None:  # a name starts a call, and a part with none goes on with the last
            key = object() if not calls or (part.function and part.function.name) else [*calls][-1]
        calls.setdefault(key, []).append(part)

    def _end(self, held: bool) -> None:
        thinking = self._thought_reader
        thoughts, text = thinking.finish(self._cut) if thinking else ("", "")
        if reader := self._call_reader:
            text = reader.feed(text) + reader.finish()
            self.calls += reader.calls
        text += "".join(map(self._take_call, self._call_parts.values()))
        if not self._request.parallel_tool_calls:
            del self.calls[1:]
        self.misfits = misfits(self._request, self.calls, held)
        self._tell(thoughts, self._stops.feed(text) + self._stops.flush(), last=True)
        self.diverged |= bool(self._expected)

    def tell_calls(self, calls: list[ToolCall]) -> None:
        """In place of its misfits."""
        self.calls, self.misfits = calls, []
        self._tell("", "", last=True)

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
        calls = self.calls if last and not self.misfits else []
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
