"""One variant of a request, through as many calls as it takes.

Streamed text can't be taken back. After a break the same call is made again, and what the reader
has is skipped, which gives the result of an unbroken run. If the server answers differently this
time, it is asked to continue the reader's text instead.
"""

import json
import re
import secrets
from collections.abc import Callable
from dataclasses import replace

from blockq.errors import Code, InvalidRequest
from blockq.result import Choice, FinishReason, Piece
from blockq.worker.engine.contract import Task
from blockq.worker.engine.upstream.answer import Answer, Told, prompt_usage
from blockq.worker.engine.upstream.bodies import generation_body
from blockq.worker.engine.upstream.dialects import Body, ignored
from blockq.worker.engine.upstream.part import Part
from blockq.worker.engine.upstream.server import Server
from blockq.worker.engine.upstream.trouble import Trouble

CHARACTERS_PER_TOKEN = 4
_BUDGET_SLACK = 32  # tokens; a server may end the thoughts with a sentence of its own
# What vLLM, Ollama and llama.cpp say if they were started with no support for tools.
_NO_TOOLS = re.compile(r"--tool-call-parser|does not support tools|tools param requires")


class Variant(Part):
    def __init__(self, task: Task, index: int) -> None:
        super().__init__(task)
        published = task.published.get(index, Piece(""))
        self._told = Told(index, [published.text], [published.reasoning])
        self._told.logprobs += published.logprobs or ()
        self._told.calls += published.tool_calls
        self._diverged = False
        self._stops_in_thoughts = False
        seed = task.request.seed
        if seed is None and task.request.stream:
            seed = secrets.randbits(31)  # so that a second call can repeat the first
        self._seed = None if seed is None else seed + index

    async def _work(self, server: Server, publish: Callable[[Piece], None]) -> None:
        request = self.task.request
        if not request.output_limit:
            index = self._told.index
            self.choice = Choice(index=index, text="", finish_reason="length", completion_tokens=0)
            return
        body = generation_body(server.dialect, self.task, self._seed)
        if self._stops_in_thoughts:
            body.pop("stop", None)
        try:
            answer, earlier = await self._answer(server, body, publish)
        except Trouble as trouble:
            if "tools" not in body or not _NO_TOOLS.search(trouble.detail):
                raise
            server.dialect = replace(server.dialect, knows_tools=False)
            await self._work(server, publish)
            return
        if "stop" in body and answer.reason == "stop" and answer.only_thought:
            self._stops_in_thoughts = True  # stop strings are for the answer alone
            await self._work(server, publish)
        else:
            await self._conclude(server, answer, earlier)

    async def _answer(
        self, server: Server, body: Body, publish: Callable[[Piece], None]
    ) -> tuple[Answer, int]:
        """With the number of tokens that it follows, if it is a continuation."""
        request = self.task.request
        if self._told.calls:  # the reader has it all, and only the counts are missing
            answer = Answer(request, self._told, publish, repeats=False)
            answer.reason, answer.usage = "stop", await prompt_usage(server, body)
            calls = (call["function"]["arguments"] for call in self._told.calls)
            said = "".join([*self._told.thoughts, *self._told.text, *calls])
            answer.chunks = -(-len(said) // CHARACTERS_PER_TOKEN)
            return answer, 0
        if not self._diverged:
            answer = Answer(request, self._told, publish, repeats=True)
            try:
                await answer.read(server, body)
            finally:
                self.first_token_at = self.first_token_at or answer.first_token_at
            self._diverged = answer.diverged
            if not answer.diverged:
                return answer, 0
        answer = Answer(request, self._told, publish, repeats=False)
        body, earlier = await self._continuation(server, body)
        if earlier < request.output_limit:
            await answer.read(server, body)
        return answer, earlier

    async def _continuation(self, server: Server, body: Body) -> tuple[Body, int]:
        request, told = self.task.request, "".join(self._told.text)
        tokens = await server.tokenize(told)
        count = len(tokens) if tokens else -(-len(told) // CHARACTERS_PER_TOKEN)
        body = body | {"max_tokens": request.output_limit - count}
        if "min_tokens" in body:
            body["min_tokens"] = max(request.min_tokens - count, 0)
        chat = server.dialect.continue_chat
        if request.json_schema is None and not request.must_call:  # a schema would start again
            if request.prompt is not None:
                return body | {"prompt": body["prompt"] + told}, count
            if request.prompt_token_ids and tokens:
                return body | {"prompt": body["prompt"] + tokens}, count
            if request.messages and chat is not None:
                turns = list(body["messages"])
                begun = turns.pop()["content"] if request.continue_final_message else ""
                turns.append({"role": "assistant", "content": begun + told})
                return body | chat | {"messages": turns}, count
        raise InvalidRequest(
            "the stream broke, and the upstream server can neither repeat nor continue its text",
            Code.UPSTREAM_ERROR,
        )

    async def _conclude(self, server: Server, answer: Answer, earlier: int) -> None:
        request, usage, told = self.task.request, answer.usage, answer.told
        reason: FinishReason = "length"
        if answer.reason not in (None, "length"):
            reason = "tool_calls" if told.calls else "stop"
        made = answer.chunks if usage.completion_tokens is None else usage.completion_tokens
        text, count = "".join(told.text), min(earlier + made, request.output_limit)
        choice = Choice(index=told.index, text=text, finish_reason=reason, completion_tokens=count)
        if request.logprobs is not None:
            choice["logprobs"] = told.logprobs
        if told.calls:
            choice["tool_calls"] = told.calls
        if thoughts := "".join(told.thoughts):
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
