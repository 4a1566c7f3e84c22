"""Follows one call: parts its thoughts, text and calls, and publishes what is new in them."""

import asyncio
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from blockq.protocol.chat import Function, ToolCall, tool_call
from blockq.protocol.errors import Code, InvalidRequest
from blockq.protocol.request import Request
from blockq.protocol.result import Piece, TokenLogprob
from blockq.worker.engine.loops import LoopDetector, loop_detector
from blockq.worker.engine.schemas.fit import misfits
from blockq.worker.engine.text.parsing.calls import CallReader, call_id
from blockq.worker.engine.text.parsing.formats import HERMES, PLAIN_JSON
from blockq.worker.engine.text.parsing.thoughts import THINK, ThoughtReader
from blockq.worker.engine.text.stops import StopMatcher
from blockq.worker.engine.upstream import ollama
from blockq.worker.engine.upstream.bodies import WITHIN_MAX_TOKENS, constrains_calls
from blockq.worker.engine.upstream.dialects import Body, Dialect
from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.upstream.replies import Completion, ToolCallDelta, Usage
from blockq.worker.engine.upstream.server import UpstreamServer
from blockq.worker.engine.upstream.subtasks.thoughts import OpenedThoughts

# A whole answer costs both sides far less than a streamed one, but a long one looks like a hang.
_LONGEST_UNSTREAMED = 1024
_TAIL = 1000  # characters
_TOKEN = re.compile(r" ?[A-Za-z]{1,8}| ?[^\W\d\u2e80-\U0010ffff]{1,4}|(\W)\1{0,7}|.", re.DOTALL)


@dataclass(slots=True)
class Emitted:
    """What the reader of one variant has. Without `stream`, what one call has given."""

    index: int
    publish: Callable[[Piece], None] | None = None
    text: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)  # they are emitted last, and all at once

    def add(self, piece: Piece) -> None:
        self.text.append(piece.text)
        self.thoughts.append(piece.reasoning)
        self.logprobs += piece.logprobs or ()
        self.calls += piece.tool_calls
        if self.publish:
            self.publish(piece)


class _TextLoopDetector:
    """Servers stream text and not tokens, so it is cut into their like."""

    def __init__(self, detector: LoopDetector, dialect: Dialect) -> None:
        self._detector = detector
        # These send each token alone. Others join them by chance, which would hide a repetition.
        self._trusts_pieces = dialect.name in ("llamacpp", "ollama")
        self._tokens: list[str] = []
        self._held = ""

    def found(self, piece: str) -> bool:
        """Whether the text is a loop, now that `piece` has come."""
        tokens = [token[0] for token in _TOKEN.finditer(self._held + piece)]
        self._held = tokens.pop() if tokens and not self._trusts_pieces else ""
        self._tokens += tokens
        return self._detector.found(self._tokens)


class AnswerReader:
    def __init__(
        self, server: UpstreamServer, request: Request, emitted: Emitted, repeats: bool
    ) -> None:
        """If it `repeats` an earlier call, it should begin with what has been emitted."""
        self._server, self._request = server, request
        self.emitted = emitted if request.stream else Emitted(emitted.index)
        self._expected = "".join(emitted.text) if repeats else ""
        self._expected_thoughts = "".join(emitted.thoughts) if repeats else ""
        self._expected_logprobs = len(emitted.logprobs) if repeats else 0
        self._repeated_thoughts: list[str] = []
        self._logprobs: list[TokenLogprob] = []  # not emitted yet
        # A server leaves thoughts, and calls, in the text if it was started with no parser.
        format = PLAIN_JSON if constrains_calls(server.dialect, request) else HERMES
        calls = CallReader(format, request, emitted.index) if request.callable_tools else None
        fresh_turn = request.messages and repeats and not request.continue_final_message
        self._thought_reader = ThoughtReader(THINK, calls=calls) if fresh_turn else None
        self._call_reader = calls
        self._opened: OpenedThoughts | None = None
        detector = loop_detector(request)
        self._loop = detector and _TextLoopDetector(detector, server.dialect)
        self._before = "" if repeats else "".join([*emitted.thoughts, *emitted.text])
        self._tail = ""
        self._call_deltas: dict[object, list[ToolCallDelta]] = {}
        # The server gets the stop strings too, but some leak one's start, or ignore them.
        self._stops = StopMatcher(request.stop)
        self.calls: list[ToolCall] = calls.calls if calls else []
        self.misfits: list[Function] = []  # if there are any, the calls have not been emitted
        self.stop_sent = self.streamed = False
        self.usage = Usage()
        self.chunks = 0
        self.first_token_at = 0.0
        self.reason: str | None = None
        self.diverged = False

    @property
    def only_thought(self) -> bool:
        return any(self.emitted.thoughts) and not (any(self.emitted.text) or self.calls)

    @property
    def _cut(self) -> bool:
        return self.reason in ("length", "repetition")

    async def read(self, body: Body) -> None:
        server, request, dialect = self._server, self._request, self._server.dialect
        if self._loop and self._loop.found(self._before):
            self.reason, self.usage = "repetition", await prompt_usage(server, body)
            return
        # With no parser for thoughts, a server holds the answer to a schema from its first token.
        if self._thought_reader and "response_format" not in body:
            self._opened = OpenedThoughts(server, body)
            if request.stream or request.stop:
                await self._opened.hurry()
            if self._opened.holding:  # the server would stop within the thoughts
                body = {name: value for name, value in body.items() if name != "stop"}
        self.stop_sent = "stop" in body
        whole = await self._call(body)
        if self.diverged:
            return
        self._settle_reason(whole)
        hung_up = self._stops.stopped and not self.stop_sent
        if (hung_up or self.reason == "repetition") and self.usage.prompt_tokens is None:
            self.usage = await prompt_usage(server, body)
        if self._opened:
            self._parse("", await self._opened.finish(self._cut))
        by_grammar = bool(self._call_deltas) and dialect.name != "ollama"
        self._end(held=by_grammar or request.must_call or "response_format" in body)

    async def _call(self, body: Body) -> bool:
        server, request = self._server, self._request
        we_stop = bool(request.stop) and not self.stop_sent
        stream = request.stream or we_stop or request.output_limit > _LONGEST_UNSTREAMED
        if server.dialect.name == "llamacpp":
            # Its whole answer would repeat the message, and it streams no calls with logprobs.
            stream |= request.continue_final_message
            stream &= not body.keys() >= {"tools", "logprobs"}
        self.streamed = stream or (server.dialect.streams_chats and "messages" in body)
        greeting = None
        if request.stream and self._opened and self._opened.holding:
            greeting = asyncio.create_task(self._opened.ask_with_greeting())
        try:
            return await server.complete(body, self.streamed, self._take)
        finally:
            if greeting:
                greeting.cancel()
                await asyncio.wait([greeting])

    def _settle_reason(self, whole: bool) -> None:
        """Raises UpstreamError or InvalidRequest, if the answer did not end as an answer should."""
        if self.reason is None and self._server.dialect.name == "ollama":
            if not ollama.gave_up(self._tail):
                raise UpstreamError("an answer that ends early")
            if not self._loop:
                problem = "the upstream server (ollama) cut the answer, which repeats one token"
                raise InvalidRequest(problem, Code.UPSTREAM_ERROR)
            self.reason = "repetition"
        if self.reason in ("abort", "error") or not (self.reason or (whole and self.chunks)):
            raise UpstreamError("an answer that ends early")
        if self.reason == "content_filter":
            problem = "the upstream server's content filter cut the answer"
            raise InvalidRequest(problem, Code.UPSTREAM_ERROR)
        self.reason = "length" if self.reason == "model_length" else self.reason or "stop"

    def _take(self, reply: Completion) -> bool:
        """Whether to hang up."""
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
                for delta in calls:
                    self._add_call_delta(delta)
                    said += str(delta.function.arguments or "") if delta.function else ""
                self._tail = (self._tail + said)[-_TAIL:]
                if self._loop and self._loop.found(said):
                    self.reason = "repetition"
                if self._opened:
                    text = self._opened.feed(text, bool(thoughts))
                self._parse(thoughts, text)
        return self.diverged or self._stops.stopped or self.reason == "repetition"

    def _split(self, text: str, final: bool = False) -> tuple[str, str]:
        """Into thoughts and text. Its calls go to `calls`."""
        thoughts = ""
        if self._thought_reader:
            thoughts, text = self._thought_reader.feed(text, final, self._cut)
        return thoughts, self._call_reader.feed(text, final) if self._call_reader else text

    def _parse(self, thoughts: str, text: str) -> None:
        more, text = self._split(text)
        self._emit(thoughts + more, self._stops.feed(text))
        if self._stops.stopped:
            self.reason = "stop"

    def _add_call_delta(self, delta: ToolCallDelta) -> None:
        calls = self._call_deltas
        key: object = delta.index
        if key is None:  # a name starts a call, and a delta with none goes on with the last
            key = (
                object() if not calls or (delta.function and delta.function.name) else [*calls][-1]
            )
        calls.setdefault(key, []).append(delta)

    def _end(self, held: bool) -> None:
        thoughts, text = self._split("", final=True)
        text += "".join(map(self._take_call, self._call_deltas.values()))
        if not self._request.parallel_tool_calls:
            del self.calls[1:]
        self.misfits = misfits(self._request, self.calls, held)
        self._emit(thoughts, self._stops.feed(text, final=True), last=True)
        self.diverged |= bool(self._expected)

    def emit_calls(self, calls: list[ToolCall]) -> None:
        """In place of its misfits."""
        self.calls, self.misfits = calls, []
        self._emit("", "", last=True)

    def _take_call(self, deltas: list[ToolCallDelta]) -> str:
        """Returns it as text, if it is no valid call."""
        functions = [delta.function for delta in deltas if delta.function]
        name = next((function.name for function in functions if function.name), "")
        given = (tool_call("", name, function.arguments or "") for function in functions)
        arguments = "".join(call["function"]["arguments"] for call in given) or "{}"
        offered = any(tool["function"]["name"] == name for tool in self._request.callable_tools)
        if not (offered and _is_object(arguments)):
            return f'{{"name": {msgspec.json.encode(name).decode()}, "arguments": {arguments}}}'
        id = deltas[0].id or call_id(self._request, self.emitted.index, len(self.calls))
        self.calls.append(tool_call(id, name, arguments))
        return ""

    def _emit(self, thoughts: str, text: str, last: bool = False) -> None:
        known = min(len(text), len(self._expected))
        if text[:known] != self._expected[:known]:
            self.diverged = True
            return
        thoughts = self._new_thoughts(thoughts) if self._expected_thoughts else thoughts
        text, self._expected = text[known:], self._expected[known:]
        calls = self.calls if last and not self.misfits else []
        if self._expected or not (thoughts or text or calls or (last and self._logprobs)):
            return
        logprobs, self._logprobs = self._logprobs or None, []
        self.emitted.add(Piece(text, self.emitted.index, [], logprobs, thoughts, calls))

    def _new_thoughts(self, thoughts: str) -> str:
        expected = self._expected_thoughts
        self._repeated_thoughts.append(thoughts)
        if thoughts[: len(expected)] == expected[: len(thoughts)]:
            self._expected_thoughts = expected[len(thoughts) :]
            return thoughts[len(expected) :]
        # No server goes on with thoughts, so the reader sees the model start them again.
        self._expected_thoughts = ""
        return "\n\n" + "".join(self._repeated_thoughts)


async def prompt_usage(server: UpstreamServer, body: Body) -> Usage:
    shortest = {name: value for name, value in body.items() if name not in WITHIN_MAX_TOKENS}
    counted = await server.whole(shortest | {"max_tokens": 1})
    return Usage((counted.usage or Usage()).prompt_tokens)


def _is_object(text: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(text), dict)
    except (msgspec.DecodeError, RecursionError):
        return False
