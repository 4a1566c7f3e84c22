"""From results to the body of a reply."""

import time
from collections.abc import Mapping, Sequence

from blockq.producer.openai.calls import CHAT, Call, Json
from blockq.producer.openai.large_lists import EncodedItems, encoded, joined
from blockq.protocol.errors import Code
from blockq.protocol.result import (
    Alternative,
    Choice,
    FinishReason,
    PromptLogprob,
    Result,
    Token,
    TokenLogprob,
    token_bytes,
    variants,
)

_STATUSES: dict[str, int] = {
    Code.MODEL_NOT_FOUND: 404,
    Code.TOO_LARGE: 413,
    Code.ID_CONFLICT: 409,
    Code.CANCELLED: 499,
    Code.QUEUE_FULL: 429,
    Code.EXPIRED: 504,
    Code.UPSTREAM_ERROR: 502,
    **dict.fromkeys((Code.NOT_FOUND, Code.LOST, Code.WORKER_CRASHED, Code.ENGINE_ERROR), 500),
}


def reply(call: Call, results: Sequence[Result], model: str, reply_id: str | None = None) -> Json:
    """The body for results that are all `done`."""
    choices: list[Json] = []
    for fields, result in zip(call.requests, results, strict=True):
        opening, prompt_tokens = echoed(fields, result) if call.echo else ("", [])
        for variant in variants(result):
            choice: Json = {"index": len(choices)}
            if call.endpoint == CHAT:
                choice["message"] = _message(variant)
            else:
                choice["text"] = opening + variant["text"]
            tokens: Sequence[TokenLogprob | PromptLogprob] | None = variant.get("logprobs")
            if prompt_tokens:
                tokens = joined(prompt_tokens, tokens or [])
            choice["logprobs"] = logprobs(call.endpoint, tokens)
            choice["finish_reason"] = finish_reason(variant["finish_reason"])
            choices.append(choice | extras(call, result, variant))
    body = {
        "id": reply_id or results[0].id,
        "object": "chat.completion" if call.endpoint == CHAT else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": usage(results),
    }
    return body if results[0].metadata is None else body | {"metadata": results[0].metadata}


def finish_reason(own: FinishReason | None) -> FinishReason | None:
    """OpenAI's clients know no loop. To them it is an answer that was cut."""
    return "length" if own == "repetition" else own


def echoed(fields: Json, result: Result | None) -> tuple[str, list[PromptLogprob]]:
    """A prompt's text, and its tokens if the call wants log-probabilities."""
    tokens = (result.prompt_logprobs if result else None) or []
    if not isinstance(text := fields.get("prompt"), str):
        parts = (bytes(token.get("bytes") or token["token"].encode()) for token in tokens)
        text = b"".join(parts).decode(errors="replace")
    return text, tokens if "logprobs" in fields else []


def extras(call: Call, result: Result, variant: Choice) -> Json:
    """What blockq's own request fields add to a choice."""
    added: Json = {} if result.scores is None else {"scores": result.scores}
    if result.prompt_logprobs is not None and not call.echo and variant["index"] == 0:
        added["prompt_logprobs"] = result.prompt_logprobs
    return added


def usage(results: Sequence[Result]) -> Json:
    prompt = sum(result.prompt_tokens for result in results)
    completion = sum(result.completion_tokens for result in results)
    thought = sum(result.reasoning_tokens or 0 for result in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in results)},
        "completion_tokens_details": {"reasoning_tokens": thought},
    }


def logprobs(
    endpoint: str, tokens: Sequence[TokenLogprob | PromptLogprob] | None, offset: int = 0
) -> Json | None:
    if tokens is None:
        return None
    listed = encoded if isinstance(tokens, EncodedItems) else list
    if endpoint == CHAT:
        content = (_token(t) | {"top_logprobs": list(map(_token, t["top"]))} for t in tokens)
        return {"content": listed(content), "refusal": None}
    offsets = []
    for token in tokens:
        offsets.append(offset)
        offset += characters(token)
    return {
        "tokens": listed(token["token"] for token in tokens),
        "token_logprobs": listed(token["logprob"] for token in tokens),
        "top_logprobs": listed(map(_top_by_text, tokens)),
        "text_offset": offsets,
    }


def characters(token: Token) -> int:
    """How many characters begin in it."""
    if "bytes" in token:
        return sum(not 0x80 <= byte < 0xC0 for byte in token["bytes"])
    return len(token["token"])


def failure(
    code: str, message: str, field: str | None = None, status: int | None = None
) -> tuple[int, Json]:
    """The HTTP status and the body of an error."""
    status = status or _STATUSES.get(code, 400)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if status == 429 else kind
    error = {"message": message, "type": kind, "param": field, "code": str(code)}
    return status, {"error": error}


def _message(variant: Choice) -> Json:
    message: Json = {"role": "assistant", "content": variant["text"], "refusal": None}
    if "reasoning" in variant:
        message["reasoning"] = variant["reasoning"]
    if "tool_calls" in variant:
        message |= {"content": variant["text"] or None, "tool_calls": variant["tool_calls"]}
    return message


def _token(token: Alternative | PromptLogprob) -> Json:
    return {"token": token["token"], "logprob": token["logprob"], "bytes": token_bytes(token)}


def _top_by_text(token: TokenLogprob | PromptLogprob) -> Mapping[str, float] | None:
    if token["logprob"] is None:
        return None
    likeliest: dict[str, float] = {}
    for alternative in token["top"]:
        likeliest.setdefault(alternative["token"], alternative["logprob"])
    likeliest.setdefault(token["token"], token["logprob"])
    return likeliest
