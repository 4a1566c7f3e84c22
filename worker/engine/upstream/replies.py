"""The shapes of a server's answers, and what each way of failing means."""

from typing import Any

import msgspec
from msgspec import Struct

from blockq.errors import Code, InvalidRequest
from blockq.result import Alternative, TokenLogprob

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and some servers write null
_NO_ID = -1
# With these a server speaks of itself, or a proxy of the server, at least some of the time.
_NOT_THE_REQUEST = (401, 403, 404, 405, 408, 409, 429)
_CONTEXT_WORDS = ("context length", "context size", "context_length", "maximum model length")


class Trouble(Exception):
    """A call failed, and may succeed later. Its text is fit for logs; `detail` is not."""

    def __init__(
        self, what: str, status: int = 0, detail: str = "", retry_after: float = 0.0
    ) -> None:
        super().__init__(what)
        self.status, self.detail, self.retry_after = status, detail, retry_after


class _Token(Struct):
    token: str = ""
    id: int = _NO_ID
    logprob: float | None = None
    top_logprobs: "list[_Token] | None" = None

    def alternative(self) -> Alternative:
        logprob = _LEAST_LOGPROB if self.logprob is None else self.logprob
        return {"token": self.token, "token_id": self.id, "logprob": logprob}


class _Logprobs(Struct):
    content: list[_Token] | None = None
    # The older form, which most servers use for plain prompts.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def entries(self) -> list[_Token]:
        if self.content is not None:
            return self.content
        names = self.tokens or []
        tops = self.top_logprobs or [None] * len(names)
        return [
            _Token(name, _NO_ID, logprob, [_Token(n, _NO_ID, p) for n, p in (top or {}).items()])
            for name, logprob, top in zip(names, self.token_logprobs or (), tops, strict=False)
        ]


class _Message(Struct):
    content: str | None = None


class ReplyChoice(Struct):
    text: str | None = None
    delta: _Message | None = None
    message: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None

    @property
    def content(self) -> str:
        message = self.delta or self.message
        return (message.content if message else self.text) or ""

    def token_logprobs(self, count: int) -> list[TokenLogprob]:
        entries: list[TokenLogprob] = []
        for token in self.logprobs.entries() if self.logprobs else ():
            top = [other.alternative() for other in token.top_logprobs or ()]
            top.sort(key=lambda other: -other["logprob"])
            entries.append({**token.alternative(), "top": top[:count]})
        return entries


class _Cached(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details or _Cached()).cached_tokens or 0


class Reply(Struct):
    """A whole answer, or one event of a streamed one."""

    choices: list[ReplyChoice] | None = None
    usage: Usage | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(Reply)


def parse_reply(text: str) -> Reply:
    """Raises what `failure` returns if the reply is an error, as it can be within a stream."""
    try:
        reply = _DECODER.decode(text)
    except (msgspec.DecodeError, RecursionError):
        raise Trouble("an answer that is not a completion") from None
    if reply.error:
        code = reply.error.get("code") if isinstance(reply.error, dict) else None
        raise failure(code if isinstance(code, int) else 500, text)
    return reply


def failure(status: int, text: str, retry_after: float = 0.0) -> InvalidRequest | Trouble:
    message = _message(text)
    if not 400 <= status < 500 or status in _NOT_THE_REQUEST:
        return Trouble(f"HTTP {status}", status, message, retry_after)
    too_long = any(words in message.lower() for words in _CONTEXT_WORDS)
    return InvalidRequest(
        f"the upstream server refused it (HTTP {status}): {message}",
        Code.CONTEXT_LENGTH if too_long else Code.UPSTREAM_ERROR,
    )


def _message(text: str) -> str:
    try:
        found = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        found = text
    for key in ("error", "detail", "message"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return " ".join(str(found).split())[:500]
