"""The memory that a request takes in a worker, as far as that is known before any work on it."""

import msgspec

from blockq.protocol import cost, limits
from blockq.protocol.request import Request

# For each tenant and priority. Past these, its further requests wait: in Redis, and unprepared.
CLAIMED_BYTES = 64 << 20
EXPANDED_BYTES = 96 << 20

_SMALL_BYTES, _LARGE_BYTES = 4096, 256 << 10
_GRAMMAR_FACTOR = 50  # over its schema's JSON. Each variant's copy is about as large as that
_CONTAINER_BYTES, _NUMBER_BYTES, _LOGPROB_BYTES = 200, 36, 300
_POINTER_BYTES = 8


def claimed_bytes(request: Request, packed: int) -> int:
    """Once it is decoded from so many bytes. An empty list grows from one byte to over fifty."""
    if packed < _SMALL_BYTES:
        return packed
    if ids := request.prompt_token_ids or (isinstance(request.embed, list) and request.embed):
        return packed + _NUMBER_BYTES * len(ids)
    nested = request.tools, request.json_schema, request.chat_template_kwargs, request.metadata
    text = msgspec.json.encode((nested, request.messages))
    return packed + _CONTAINER_BYTES * (text.count(b"{") + text.count(b"["))


def expanded_bytes(request: Request, tokens: int, claimed: int) -> int:
    """From when it is prepared: its prompt's `tokens` for each sequence, logprobs and grammars."""
    sequences, logprobs = len(request.labels) if request.labels else request.n, 0
    if request.prompt_logprobs is not None:
        logprobs = min(tokens * (1 + request.prompt_logprobs), limits.PROMPT_LOGPROBS)
    if request.logprobs is not None:
        long = request.ignore_eos or request.min_tokens  # most end long before their limit
        made = cost.likely_tokens(request) if long else request.charged_output
        logprobs += made * (1 + request.logprobs)
    size = _POINTER_BYTES * tokens * (sequences - 1) + _LOGPROB_BYTES * logprobs
    if request.max_chunks_per_doc > 1:
        size += (_NUMBER_BYTES + _POINTER_BYTES) * tokens
    if claimed > _LARGE_BYTES and (schemas := request.json_schema or request.tools):
        size += (_GRAMMAR_FACTOR + request.n) * len(msgspec.json.encode(schemas))
    return size
