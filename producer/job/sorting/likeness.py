"""What requests have in common: how their prompts start, and whether their answers are equal."""

import hashlib
from array import array

import msgspec

from blockq.protocol import codec
from blockq.protocol.fields import with_role
from blockq.protocol.images import outline_of
from blockq.protocol.request import Request
from blockq.protocol.result import Result

_START_BYTES = 128 << 10
_NO_ADDRESS = dict.fromkeys(with_role("address"))


def start_of(request: Request) -> bytes:
    """The more of these bytes two requests share, the more KV they share."""
    if request.prompt_token_ids:
        start = array("I", request.prompt_token_ids[:_START_BYTES]).tobytes()
    elif request.messages:
        start = msgspec.json.encode([(turn["role"], outline_of(turn)) for turn in request.messages])
    else:
        start = (request.prompt or "")[:_START_BYTES].encode()
    if request.prefix or request.tools or request.cache_salt or request.model:
        # Named prompts and tools come first in a prompt, and salts and models share no KV.
        names = msgspec.json.encode(
            [request.model, request.cache_salt, request.prefix, request.tools]
        )
        start = hashlib.blake2b(names).digest() + start
    return start[:_START_BYTES]


def answer_key(request: Request) -> str:
    """Equal for requests of which one can answer for the others. Empty for one that must run."""
    greedy = request.temperature == 0 or request.top_k == 1 or request.kind != "generate"
    if request.webhook or not (greedy or request.labels or request.seed is not None):
        return ""
    asked = msgspec.structs.replace(request, **_NO_ADDRESS)
    return codec.digest(msgspec.msgpack.encode(asked))


def copy_of(result: Result, request: Request) -> Result:
    """The result of `request`, from that of another with the same `answer_key`."""
    return msgspec.structs.replace(
        result, id=request.id, metadata=request.metadata, cached_tokens=result.prompt_tokens
    )


def shared_bytes(one: bytes, other: bytes) -> int:
    """The length of the start that both have."""
    length = min(len(one), len(other))
    difference = int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])
    return length - (difference.bit_length() + 7) // 8
