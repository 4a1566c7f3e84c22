"""The shapes of a server's answers."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from blockq.protocol.errors import Code, InvalidRequest
from blockq.protocol.result import Alternative, TokenLogprob
from blockq.worker.engine.upstream.errors import UpstreamError

_LEAST_LOGPROB = -9999.0  # for an alternative that cannot come: JSON has no infinity
_NO_ID = -1


class ScoredToken(Struct):
    token: str = ""
    id: int = _NO_ID
    logprob: float | None = None
    top_logprobs: "list[ScoredToken] | None" = None
    bytes: list[int] | None = None

    def alternative(self) -> Alternative:
        logprob = _LEAST_LOGPROB if self.logprob is None else max(self.logprob, _LEAST_LOGPROB)
        entry: Alternative = {"token": self.token, "token_id": self.id, "logprob": logprob}
        if self.bytes and self.bytes != list(self.token.encode()):
            entry["bytes"] = self.bytes
        return entry

    @property
    def score(self) -> float:
        """Of a token that was said or scored. Servers write a number that is not finite as null."""
        if self.logprob is None:
            message = "the upstream server gave a log-probability that is not a finite number"
            raise InvalidRequest(message, Code.UPSTREAM_ERROR)
        return max(self.logprob, _LEAST_LOGPROB)

    def with_top(self, count: int) -> TokenLogprob:
        top = [other.alternative() for other in self.top_logprobs or ()]
        top.sort(key=lambda other: -other["logprob"])
        return {**self.alternative(), "logprob": self.score, "top": top[:count]}


class _Logprobs(Struct):
    content: list[ScoredToken] | None = None
    # The older form, which most servers use for plain prompts.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def entries(self) -> list[ScoredToken]:
        if self.content is not None:
            return self.content
        names = self.tokens or []
        tops = self.top_logprobs or [None] * len(names)
        return [
            ScoredToken(
                name, _NO_ID, logprob, [ScoredToken(n, _NO_ID, p) for n, p in (top or {}).items()]
            )
            for name, logprob, top in zip(names, self.token_logprobs or (), tops, strict=False)
        ]


class _FunctionDelta(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class ToolCallDelta(Struct):
    """A whole call, or in a stream some more of the call at `index`."""

    index: int | None = None
    id: str | None = None
    function: _FunctionDelta | None = None


class _Message(Struct):
    content: str | None = None
    refusal: str | None = None  # OpenAI's, in place of the content
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: list[ToolCallDelta] | None = None


class CompletionChoice(Struct):
    text: str | None = None
    delta: _Message | None = None
    message: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None

    @property
    def content(self) -> str:
        message = self.delta or self.message
        return (message.content or message.refusal if message else self.text) or ""

    @property
    def thoughts(self) -> str:
        given = self.delta or self.message
        return (given and (given.reasoning or given.reasoning_content or given.thinking)) or ""

    @property
    def calls(self) -> list[ToolCallDelta]:
        message = self.delta or self.message
        return (message and message.tool_calls) or []

    @property
    def tokens(self) -> list[ScoredToken]:
        return self.logprobs.entries() if self.logprobs else []


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details or _Details()).cached_tokens or 0

    @property
    def reasoning_tokens(self) -> int:
        return (self.completion_tokens_details or _Details()).reasoning_tokens or 0


class Completion(Struct):
    """A whole answer, or one event of a streamed one."""

    choices: list[CompletionChoice] | None = None
    usage: Usage | None = None
    error: Any = None

    @property
    def is_progress(self) -> bool:
        """Some servers send empty events, only to keep the connection."""
        return any(
            each.content or each.thoughts or each.calls or each.finish_reason or each.tokens
            for each in self.choices or ()
        )


_DECODER = msgspec.json.Decoder(Completion)


def parse_completion(text: str, translate: Callable[[Any], Any] | None = None) -> Completion:
    """Raises UpstreamError if the reply is an error, as it can be within a stream."""
    try:
        if translate:
            reply = msgspec.convert(translate(msgspec.json.decode(text)), Completion)
        else:
            reply = _DECODER.decode(text)
    except (msgspec.DecodeError, RecursionError):
        raise UpstreamError("an answer that is not a completion") from None
    if reply.error:
        code = reply.error.get("code") if isinstance(reply.error, dict) else None
        raise UpstreamError.of(code if isinstance(code, int) else 500, text)
    return reply
