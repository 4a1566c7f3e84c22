"""Tokenizes no more of a text than can be used. That takes a microsecond and 100 bytes a letter."""

from collections.abc import Callable, Sized
from contextlib import nullcontext
from typing import TypeVar

from blockq.protocol import limits
from blockq.protocol.errors import Code, bad_field
from blockq.worker.engine.work import checkpoint, current, turn
from blockq.worker.kernels.heap import trim_heap

Tokens = TypeVar("Tokens", bound=Sized)

_CHARACTERS = 8  # for each token that is wanted: more than prose has, so that one look is enough
_AT_ONCE, _FIRST_LOOK = 1 << 20, 1 << 17  # of a text that is likely to fit, and of any other
_SAMPLE = 1 << 16  # characters, by which a long text is judged to have too few tokens
_LONG = 1 << 18  # characters, from which a look goes by what the last one has found


def most_characters(context: int) -> int:
    return max(limits.TEXT_CHARACTERS, _CHARACTERS * context)


def read_enough(
    field: str, look: Callable[[int], Tokens], length: int, wanted: int, most: int
) -> Tokens:
    """All the tokens of a text of that `length`, or more than are `wanted`. Raises InvalidRequest.

    `look` tokenizes so many of its characters, and is asked for no more than `most`.
    """
    size = _CHARACTERS * wanted
    if length > min(size, _AT_ONCE):
        size = min(size, _FIRST_LOOK)
    while True:
        checkpoint()
        large = min(size, length) > _LONG
        with turn(current().memory) if large else nullcontext():
            found = look(size)
            if large:  # or each thread keeps the memory of its longest text
                trim_heap()
        if size >= length or len(found) > wanted:
            return found
        if size >= most:
            problem = f"needs over {most} of its characters to be read, which is the limit"
            raise bad_field(field, problem, Code.TOO_LARGE)
        sparse = size >= _SAMPLE and size > limits.TOKEN_CHARACTERS * len(found)
        if sparse and length > limits.LONG_TEXT:
            problem = (
                f"has only {len(found)} tokens in {size} characters; for so long a text, "
                f"the limit is {limits.TOKEN_CHARACTERS} characters a token"
            )
            raise bad_field(field, problem, Code.TOO_LARGE)
        likely = size * (wanted + wanted // 8) // max(len(found), 1)
        size = min(4 * size, max(likely, _LONG), most if size >= _LONG else _LONG)
