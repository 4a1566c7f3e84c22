"""What comes back for a request."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

import msgspec

from blockq.protocol.chat import ToolCall
from blockq.protocol.errors import BlockqError, Code, InvalidRequest
from blockq.protocol.vectors import Vector

Status = Literal["done", "error", "cancelled", "expired"]
FinishReason = Literal["stop", "length", "tool_calls", "repetition"]


class Token(TypedDict):
    token: str
    token_id: int
    bytes: NotRequired[list[int]]  # only where they are not those of `token`: part of a character


class Alternative(Token):
    logprob: float


class TokenLogprob(Alternative):
    """A generated token, with the likeliest tokens at its position."""

    top: list[Alternative]


class PromptLogprob(Token):
    """A token of the prompt. Nothing predicts the first, so its `logprob` is None."""

    logprob: float | None
    top: list[Alternative]


class Choice(TypedDict):
    """One of a request's `n` variants."""

    index: int
    text: str
    finish_reason: FinishReason
    completion_tokens: int
    logprobs: NotRequired[list[TokenLogprob]]
    reasoning: NotRequired[str]  # these three are left out rather than empty
    reasoning_tokens: NotRequired[int]
    tool_calls: NotRequired[list[ToolCall]]


class Piece(msgspec.Struct, frozen=True):
    """Streamed text of variant `index`, with the tokens made since that variant's last piece.

    Within a piece, the thoughts come first and the calls last. A call is never split.
    """

    text: str
    index: int = 0
    token_ids: list[int] = []
    logprobs: list[TokenLogprob] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = []


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """The one result of a request. Times count from the moment Redis accepted the request."""

    id: str
    status: Status
    text: str = ""
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    queue_ms: float | None = None
    first_token_ms: float | None = None
    total_ms: float | None = None
    metadata: Any = None
    error_code: str | None = None
    error: str | None = None
    choices: list[Choice] | None = None
    logprobs: list[TokenLogprob] | None = None
    scores: dict[str, float] | None = None
    error_field: str | None = None
    reasoning: str | None = None
    reasoning_tokens: int | None = None
    tool_calls: list[ToolCall] | None = None
    prompt_logprobs: list[PromptLogprob] | None = None
    embedding: Vector | None = None
    score: float | None = None
    truncated: bool | None = None  # set where a text is embedded, reranked or classified
    identity: str | None = None  # of the weights and the adapter that made a `done` result

    def to_dict(self) -> dict[str, Any]:
        """The fields that have a value, but for `identity`, ready for JSON."""
        fields = present_fields(self)
        if self.embedding is not None:
            fields["embedding"] = self.embedding.tolist()
        return fields


_SHOWN = Result.__struct_fields__[:-1]  # all but `identity`
_USUAL = _SHOWN[: _SHOWN.index("metadata")]  # most results have these, and no others
_NO_OTHERS = (None,) * (len(_SHOWN) - len(_USUAL))


class RequestFailed(BlockqError):
    """A request ended with another status than `done`."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result
        self.error_code = result.error_code

    def __str__(self) -> str:
        return f"request {self.result.id!r} failed ({self.error_code}): {self.result.error}"


def present_fields(result: Result) -> dict[str, Any]:
    """Those to show. A model that generates nothing has no text and no such counts."""
    values = msgspec.structs.astuple(result)
    usual = values[: len(_USUAL)]
    if values[len(usual) : -1] == _NO_OTHERS and None not in usual:
        return dict(zip(_USUAL, usual))  # noqa: B905
    fields = {name: value for name, value in zip(_SHOWN, values) if value is not None}  # noqa: B905
    if result.truncated is not None:
        del fields["cached_tokens"], fields["completion_tokens"]
        if not result.text:
            del fields["text"]
    return fields


def relevance(result: Result) -> float:
    """The score of a pair that is `done`. Raises InvalidRequest if the model gives none."""
    if result.score is None:
        raise InvalidRequest(
            f"the model scores {len(result.scores or ())} labels, and so cannot rank; "
            "send requests with 'query' and 'document', and read their 'scores'",
            Code.UNSUPPORTED,
        )
    return result.score


def variants(result: Result) -> list[Choice]:
    """Its `choices`, also where it has only one."""
    if result.choices:
        return result.choices
    only: Choice = {
        "index": 0,
        "text": result.text,
        "finish_reason": result.finish_reason or "stop",
        "completion_tokens": result.completion_tokens,
    }
    for name in ("logprobs", "reasoning", "reasoning_tokens", "tool_calls"):
        if (value := getattr(result, name)) is not None:
            only[name] = value
    return [only]


def joined(pieces: Sequence[Piece]) -> Piece:
    """One piece for several of one variant."""
    scored = any(piece.logprobs is not None for piece in pieces)
    return Piece(
        "".join(piece.text for piece in pieces),
        pieces[0].index,
        [token for piece in pieces for token in piece.token_ids],
        [entry for piece in pieces for entry in piece.logprobs or ()] if scored else None,
        "".join(piece.reasoning for piece in pieces),
        [call for piece in pieces for call in piece.tool_calls],
    )


def token_bytes(token: Token) -> list[int] | None:
    """None where an upstream server, or an earlier release, gave a broken character alone."""
    if "bytes" in token:
        return token["bytes"]
    return None if "\ufffd" in token["token"] else list(token["token"].encode())


def error_result(
    id: str, error_code: str, error: str, metadata: Any = None, field: str | None = None
) -> Result:
    """The codes `cancelled` and `expired` are statuses of their own."""
    statuses: dict[str, Status] = {"cancelled": "cancelled", "expired": "expired"}
    status = statuses.get(error_code, "error")
    return Result(
        id=id,
        status=status,
        error_code=str(error_code),
        error=error,
        error_field=field,
        metadata=metadata,
    )


def refusal_result(id: str, error: InvalidRequest, metadata: Any = None) -> Result:
    return error_result(id, error.error_code, str(error), metadata, error.field)
