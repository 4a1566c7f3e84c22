"""What a request will expand to, as far as its fields tell that before any work is done.

Only a worker knows the tokens of a text and the pixels of an image. It checks those itself.
"""

from blockq.protocol import limits
from blockq.protocol.errors import Code, bad_field
from blockq.protocol.fields import RequestFields

GUESSED_TOKENS = 256  # of an answer that has no limit
_LIKELY_TOKENS = 8192  # a higher `max_tokens` means "until the end", and is seldom reached
_TOKEN_BYTES, _LOGPROB_BYTES = 4, 60
_LIKELY_DIMENSIONS = 1024
_RESULT_BYTES = 768  # what Redis takes for the smallest one
_REQUEST_BYTES = 384  # what it takes for a sealed request, beside its content
_END_CHARACTERS = 1 << 15
_SHORT_TOKENS, _LEAST_GROWTH = 64, 256


def likely_tokens(request: RequestFields, usual: int = _LIKELY_TOKENS) -> int:
    """Of all its variants together, if an answer that is free to end has at most `usual`."""
    most = GUESSED_TOKENS if request.max_tokens is None else request.max_tokens
    each = most if request.ignore_eos else min(most, usual)
    return 0 if request.labels else request.n * max(each, request.min_tokens)


def answer_logprobs(request: RequestFields) -> int:
    return 0 if request.logprobs is None else likely_tokens(request) * (1 + request.logprobs)


def prompt_logprobs(request: RequestFields, size: int) -> int:
    """`size` is that of the packed request. It stands for the tokens of a text."""
    if request.prompt_logprobs is None:
        return 0
    tokens = len(request.prompt_token_ids or ()) or size // _TOKEN_BYTES
    return tokens * (1 + request.prompt_logprobs)


def result_bytes(request: RequestFields, size: int, usual: int = _LIKELY_TOKENS) -> int:
    """A guess at its result in Redis. `size` is that of the packed request."""
    if request.embed is not None:
        made = 4 * min(request.dimensions or _LIKELY_DIMENSIONS, 16 * _LIKELY_DIMENSIONS)
    elif request.query is not None or request.classify is not None:
        made = 0
    else:
        scored = 0 if request.logprobs is None else 1 + request.logprobs
        made = likely_tokens(request, usual) * (_TOKEN_BYTES + _LOGPROB_BYTES * scored)
        made += (request.n - 1) * size  # each variant may repeat the prompt, as a translation does
        made += _LOGPROB_BYTES * prompt_logprobs(request, size)
    if request.metadata is not None or request.labels:  # they come back
        made += min(size, limits.METADATA_BYTES + limits.LABELS_BYTES)
    return min(_RESULT_BYTES + made, limits.RESULT_BYTES)


def growth_bytes(request: RequestFields, size: int) -> int:
    """What Redis will need more once its result has taken its place.

    The guess is low, since it may refuse requests, and a result is charged in full when it comes.
    """
    return max(result_bytes(request, size, _SHORT_TOKENS) - size - _REQUEST_BYTES, _LEAST_GROWTH)


def check_filled(field: str, text: str) -> None:
    """Of a long text. Whitespace gives few tokens or none, so all of it would have to be read."""
    ends = text[:_END_CHARACTERS] + text[-_END_CHARACTERS:]
    if len(ends) > limits.TOKEN_CHARACTERS * len("".join(ends.split())):
        problem = (
            f"has {len(text)} characters, and hardly any but whitespace at its ends; past "
            f"{limits.LONG_TEXT}, the limit is {limits.TOKEN_CHARACTERS} characters a token"
        )
        raise bad_field(field, problem, Code.TOO_LARGE)


def check_cost(request: RequestFields) -> None:
    """Refuse fields that are each within their limits, and together are not."""
    if (count := answer_logprobs(request)) > limits.ANSWER_LOGPROBS:
        problem = (
            f"asks for {count} log-probabilities, with 'n' and 'max_tokens'; "
            f"the limit is {limits.ANSWER_LOGPROBS}"
        )
        raise bad_field("logprobs", problem, Code.TOO_LARGE)
    if (count := prompt_logprobs(request, 0)) > limits.PROMPT_LOGPROBS:
        problem = f"asks for {count} log-probabilities, over the limit of {limits.PROMPT_LOGPROBS}"
        raise bad_field("prompt_logprobs", problem, Code.TOO_LARGE)
