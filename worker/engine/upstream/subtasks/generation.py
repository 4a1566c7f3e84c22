"""One variant of a request, through as many calls as it takes.

Streamed text can't be taken back. After a break the same call is made again, and what the reader
has is skipped, which gives the result of an unbroken run. If the server answers differently this
time, it is asked to continue the reader's text instead.
"""

import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.protocol.result import Choice, FinishReason, Piece
from blockq.worker.engine.contract import Streamed, Task
from blockq.worker.engine.text.parsing.thoughts import THINK
from blockq.worker.engine.upstream.bodies import WITHIN_MAX_TOKENS, generation_body
from blockq.worker.engine.upstream.dialects import Body, ignored
from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.upstream.server import UpstreamServer
from blockq.worker.engine.upstream.subtasks.answer import AnswerReader, Emitted, prompt_usage
from blockq.worker.engine.upstream.subtasks.base import Subtask

CHARACTERS_PER_TOKEN = 4
_BUDGET_SLACK = 32  # tokens; a server may end the thoughts with a sentence of its own


class Generation(Subtask):
    def __init__(
        self, server: UpstreamServer, task: Task, index: int, emit: Callable[[Streamed], None]
    ) -> None:
        super().__init__(server, task)
        self._emitted = Emitted(index)
        self._emitted.add(task.published.get(index, Piece("")))
        self._emitted.publish = lambda piece: emit(Streamed(task.key, piece))
        self._diverged = False
        self._stops_in_thoughts = False
        seed = task.request.seed
        # So that a second call can repeat the first, and that no fixed seed of the server's own
        # makes the variants alike.
        if seed is None and (task.request.stream or task.request.n > 1):
            seed = secrets.randbits(31)
        self._seed = None if seed is None else seed + index

    async def _work(self) -> None:
        request = self.task.request
        if not request.output_limit:
            index = self._emitted.index
            self.choice = Choice(index=index, text="", finish_reason="length", completion_tokens=0)
            return
        await self._generate(None if request.open_ended else request.output_limit)

    async def _generate(self, limit: int | None) -> None:
        """With no `limit` the server is given none, since most refuse one beyond the context."""
        server = self._server
        body = generation_body(server.dialect, self.task, self._seed)
        if most := limit or await _llama_room(server, body):
            body["max_tokens"] = most
        if self._stops_in_thoughts:
            body.pop("stop", None)
        try:
            answer, earlier = await self._answer(body)
        except UpstreamError as error:
            if dialect := server.dialect.after(error.detail, body):
                server.dialect = dialect
            elif not (limit := await _limit_that_fits(server, body, error)):
                raise
            await self._generate(limit)
            return
        if answer.only_thought and not answer.streamed and await _ends_thoughts(server, body):
            # vLLM's parsers see that the prompt has closed the thoughts only in a stream.
            server.dialect = replace(server.dialect, streams_chats=True)
            await self._generate(limit)
            return
        if answer.stop_sent and answer.reason == "stop" and answer.only_thought:
            self._stops_in_thoughts = True  # stop strings are for the answer alone
            await self._generate(limit)
            return
        if answer.misfits:
            await self._mend_calls(answer)
        if "max_tokens" not in body and (room := self._room_left(answer, earlier)):
            try:
                await self._generate(room)
                return
            except UpstreamError as error:
                if not error.is_refusal:  # else the server allows no longer answer
                    raise
            except InvalidRequest:
                if not self._diverged:  # else it cannot go on with what the reader has
                    raise
        await self._conclude(answer, earlier)

    def _room_left(self, answer: AnswerReader, earlier: int) -> int | None:
        """All that the context has room for, if a default of the server cut the answer short."""
        context, usage = self._server.dialect.context, answer.usage
        if (
            answer.reason != "length"
            or self._emitted.calls
            or not (context and usage.prompt_tokens)
        ):
            return None
        room = context - usage.prompt_tokens
        return room + earlier if (usage.completion_tokens or room) < room else None

    async def _mend_calls(self, answer: AnswerReader) -> None:
        """Ask for the calls again as required ones, which servers do hold to their schemas."""
        request, calls = self.task.request, answer.calls
        strict = [function["name"] for function in answer.misfits if function.get("strict")]
        if not request.must_call:
            names = {call["function"]["name"] for call in calls}
            tools = [tool for tool in request.callable_tools if tool["function"]["name"] in names]
            required = structs.replace(
                request,
                tools=tools,
                tool_choice="required",
                parallel_tool_calls=len(calls) > 1,
                stream=False,
                logprobs=None,
            )
            task = replace(self.task, request=required, published={})
            again = Generation(self._server, task, self._emitted.index, lambda _: None)
            try:
                await again.run()
            except (InvalidRequest, UpstreamError) as error:
                if strict and isinstance(error, UpstreamError) and not error.is_refusal:
                    raise
            if again.choice and (mended := again.choice.get("tool_calls")):
                calls, strict = mended, []
        if strict:
            problem = (
                f"has {strict[0]!r} as 'strict', but the upstream server's call does not fit it"
            )
            raise bad_field("tools", problem, Code.UNSUPPORTED)
        answer.emit_calls(calls)

    async def _answer(self, body: Body) -> tuple[AnswerReader, int]:
        """With the number of tokens that it follows, if it is a continuation."""
        server, request = self._server, self.task.request
        if self._emitted.calls:  # the reader has it all, and only the counts are missing
            answer = AnswerReader(server, request, self._emitted, repeats=False)
            answer.reason, answer.usage = "stop", await prompt_usage(server, body)
            calls = (call["function"]["arguments"] for call in self._emitted.calls)
            said = "".join([*self._emitted.thoughts, *self._emitted.text, *calls])
            answer.chunks = _estimated_tokens(said)
            return answer, 0
        if not self._diverged:
            answer = AnswerReader(server, request, self._emitted, repeats=True)
            try:
                await answer.read(body)
            finally:
                self.first_token_at = self.first_token_at or answer.first_token_at
            self._diverged = answer.diverged
            if not answer.diverged:
                return answer, 0
        answer = AnswerReader(server, request, self._emitted, repeats=False)
        rest, earlier = await self._continuation(body)
        if rest.get("max_tokens", 1) > 0:
            await answer.read(rest)
        return answer, earlier

    async def _continuation(self, body: Body) -> tuple[Body, int]:
        request, text = self.task.request, "".join(self._emitted.text)
        tokens = await self._server.tokenize(text)
        count = len(tokens) if tokens else _estimated_tokens(text)
        counts = body.keys() & {"max_tokens", *WITHIN_MAX_TOKENS}
        body = body | {name: max(body[name] - count, 0) for name in counts}
        chat = self._server.dialect.continue_chat
        if request.json_schema is None and not request.must_call:  # a schema would start again
            if request.prompt is not None:
                return body | {"prompt": body["prompt"] + text}, count
            if request.prompt_token_ids and tokens:
                return body | {"prompt": body["prompt"] + tokens}, count
            if request.messages and chat is not None:
                turns = list(body["messages"])
                begun = turns.pop()["content"] if request.continue_final_message else ""
                turns.append({"role": "assistant", "content": begun + text})
                return body | chat | {"messages": turns}, count
        raise InvalidRequest(
            "the stream broke, and the upstream server can neither repeat nor continue its text",
            Code.UPSTREAM_ERROR,
        )

    async def _conclude(self, answer: AnswerReader, earlier: int) -> None:
        server, request = self._server, self.task.request
        usage, emitted = answer.usage, answer.emitted
        reason: FinishReason = "length"
        if answer.reason == "repetition":
            reason = "repetition"
        elif answer.reason not in (None, "length"):
            reason = "tool_calls" if emitted.calls else "stop"
        made = answer.chunks if usage.completion_tokens is None else usage.completion_tokens
        text, count = "".join(emitted.text), min(earlier + made, request.output_limit)
        choice = Choice(
            index=emitted.index, text=text, finish_reason=reason, completion_tokens=count
        )
        if request.logprobs is not None:
            choice["logprobs"] = emitted.logprobs
        if emitted.calls:
            choice["tool_calls"] = emitted.calls
        if thoughts := "".join(emitted.thoughts):
            choice["reasoning"] = thoughts
            if thought := usage.reasoning_tokens or len(await server.tokenize(thoughts) or ()):
                choice["reasoning_tokens"] = min(thought, count)
        self._check(choice)
        self.prompt_tokens = max((usage.prompt_tokens or 0) - earlier, 0)
        # With a cache that all share, the count would tell what other tenants have sent.
        if request.cache_salt is None or "cache_salt" in server.dialect.extra:
            self.cached_tokens = min(usage.cached_tokens, self.prompt_tokens)
        self.choice = choice

    def _check(self, choice: Choice) -> None:
        """Servers ignore what they don't know, and that must not pass for an answer."""
        request, ended = self.task.request, choice["finish_reason"] == "stop"
        if choice["text"] and choice.get("logprobs") == []:
            raise ignored("logprobs")
        if request.must_call and ended:
            raise ignored("tool_choice")
        at_least = len(choice.get("reasoning", "")) // (2 * CHARACTERS_PER_TOKEN)
        thought = choice.get("reasoning_tokens", at_least) - _BUDGET_SLACK
        if request.max_reasoning_tokens is not None and thought > request.max_reasoning_tokens:
            raise ignored("max_reasoning_tokens")
        if request.reasoning_effort == "none" and thought > 0:
            raise ignored("reasoning_effort")
        if request.json_schema is not None and ended and not request.stop:
            try:
                json.loads(choice["text"], strict=False)
            except (ValueError, RecursionError):
                raise ignored("json_schema") from None


def _estimated_tokens(text: str) -> int:
    return -(-len(text) // CHARACTERS_PER_TOKEN)


async def _ends_thoughts(server: UpstreamServer, body: Body) -> bool:
    if server.dialect.name != "vllm" or "messages" not in body:
        return False
    prompt = (await server.render(body) or "").rstrip()
    if "continue_final_message" in body:
        return prompt.rfind(THINK.close) > prompt.rfind(THINK.open)
    return prompt.endswith(THINK.close)


async def _llama_room(server: UpstreamServer, body: Body) -> int | None:
    """llama.cpp may have a limit of its own, or shift its context and never end."""
    if server.dialect.name != "llamacpp" or not (context := server.dialect.context):
        return None
    with suppress(UpstreamError):  # the call itself will meet it too, and knows what to make of it
        return max(context - len(await server.tokenize_chat(body) or ()), 1)
    return context


async def _limit_that_fits(server: UpstreamServer, body: Body, error: UpstreamError) -> int | None:
    """A lower limit, if the call was refused for one beyond the context, where the answer ends."""
    if not (error.is_refusal and error.exceeds_context and (context := server.dialect.context)):
        return None
    room = context - ((await prompt_usage(server, body)).prompt_tokens or context)
    return room if 0 < room < body.get("max_tokens", context) else None
