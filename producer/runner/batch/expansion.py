"""What the line of a batch's row will take at the least, whatever the model answers.

An answer's length is left out unless the row fixes it, since `max_tokens` is seldom reached.
"""

from blockq.producer.openai.calls import EMBEDDINGS, Call
from blockq.protocol import limits
from blockq.protocol.errors import Code, InvalidRequest
from blockq.protocol.request import Request
from blockq.store.batch_api.record import Expansion

# A body with none of these makes an ordinary line.
EXPANDING = frozenset(
    {"input", "n", "echo", "min_tokens", "ignore_eos"}
    | {"logprobs", "top_logprobs", "prompt_logprobs"}
)

_NUMBER_BYTES = {"float": 20, "base64": 16 / 3}
_ITEM_BYTES, _CHOICE_BYTES = 48, 64  # around a vector, and around a variant
_TOKEN_BYTES, _LOGPROB_BYTES = 3, 24
_CHARACTERS_IN_TOKEN = 5


def expansion_of(call: Call, first: Request) -> Expansion:
    """`first` is the first of the call's requests, as parsed."""
    if call.endpoint == EMBEDDINGS:
        texts = len(call.requests)
        each = round(texts * _NUMBER_BYTES[call.settings["encoding_format"]])
        if first.dimensions:
            return Expansion(texts * _ITEM_BYTES + each * first.dimensions)
        return Expansion(texts * _ITEM_BYTES, each)
    tokens = max(first.min_tokens, (first.ignore_eos and first.max_tokens) or 1)
    variant = _CHOICE_BYTES + tokens * (_TOKEN_BYTES + _logprob_bytes(first.logprobs))
    characters = len(first.prompt or "") + len(str(first.messages or ""))
    prompt_tokens = len(first.prompt_token_ids or ()) + characters // _CHARACTERS_IN_TOKEN
    prompt = prompt_tokens * _logprob_bytes(first.prompt_logprobs)
    if call.echo:
        return Expansion(first.n * (variant + characters + prompt))
    return Expansion(first.n * variant + prompt)


def check_line_size(call: Call, size: int) -> None:
    """Raises InvalidRequest."""
    if size > limits.RESULT_BYTES:
        embeds = call.endpoint == EMBEDDINGS
        cure = "give fewer texts, or 'encoding_format': 'base64'" if embeds else "ask for less"
        raise InvalidRequest(
            f"the line of this row would take {size} bytes, over the limit of "
            f"{limits.RESULT_BYTES}: {cure}",
            Code.TOO_LARGE,
            "input" if embeds else None,
        )


def _logprob_bytes(alternatives: int | None) -> int:
    return 0 if alternatives is None else (1 + alternatives) * _LOGPROB_BYTES
