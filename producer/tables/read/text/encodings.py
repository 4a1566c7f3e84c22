"""Which encoding a text file has."""

import io
import logging
import re
from typing import IO, NamedTuple

from blockq.protocol.errors import SetupError

log = logging.getLogger(__name__)

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # a byte-order mark outranks --encoding
# Cut between characters, and short: chardet would judge a late accent by the English before it.
_START = re.compile(rb".{,1024}[\x80-\xff]*", re.DOTALL)
_PLAIN = re.compile(rb"[\t\n\r -~]*")


class Encoding(NamedTuple):
    name: str
    certain: bool  # whether bytes that it lacks are damage, and not the sign of a wrong guess


def choose_encoding(file: IO[bytes], name: str, given: str | None) -> Encoding:
    (start, *_) = _START.findall(file.read(4096))
    guess = "utf-8" if _PLAIN.fullmatch(start) else _detect(start)
    if given and guess not in _MARKED:
        try:
            return Encoding(io.TextIOWrapper(io.BytesIO(), given).encoding, certain=True)
        except LookupError:
            raise SetupError(f"--encoding {given!r} is unknown; try cp1252 or utf-8") from None
    text = start.decode(guess, "replace")
    if start.isascii() and text.encode() == start:  # which shows nothing yet
        return Encoding("utf-8", certain=False)
    if not guess.startswith("utf"):
        lines = enumerate(text.splitlines(), 1)
        number, line = next(((n, line) for n, line in lines if not line.isascii()), (1, text))
        log.warning(
            "%s is not UTF-8 (line %d); in %s that line reads %r. If it is wrong, give --encoding",
            *(name, number, guess, line[:200]),
        )
    return Encoding(guess, certain=guess.startswith("utf"))


def _detect(start: bytes) -> str:
    import chardet

    found = chardet.detect(
        start,
        prefer_superset=True,
        compat_names=False,
        # Hardly in use, and ASCII with a `+` or `~`, or a short text from Windows, passes for them.
        exclude_encodings=("utf-7", "hz", "cp437"),
    )
    return found["encoding"] or "utf-8"
