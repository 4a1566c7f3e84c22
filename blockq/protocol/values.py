"""Values that travel: those that msgpack and JSON both carry unchanged, and JSON as a line."""

import math
import re
from collections.abc import Callable, Sized
from typing import Any, NamedTuple

import msgspec

from blockq.protocol import limits
from blockq.protocol.errors import Code, InvalidRequest, bad_field

_MISSING = ("NAType", "NaTType")  # pandas' own None
# Valid in JSON as they are, but `str.splitlines` breaks at some and a terminal obeys others.
_UNSAFE = re.compile(rb"\xe2\x80[\xa8\xa9]|\xc2[\x80-\x9f]")
_MAY_HOLD_IDS = ("prompt", "prompt_token_ids", "embed")
_CONTAINERS = (dict, list, tuple)
_SLICE = 1 << 18


class PlainValues:
    """Checks the values of one request, and turns those of NumPy and pandas into Python's."""

    def __init__(self) -> None:
        self._values = 0

    def of(self, field: str, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str):
            return plain_text(field, value)
        if isinstance(value, _CONTAINERS):
            return self._container(field, value, depth)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            if not -(2**63) <= value < 2**64:
                raise bad_field(field, "holds an integer too large for 64 bits")
            return int(value)
        if isinstance(value, float):
            if not math.isfinite(value):
                raise bad_field(field, f"must hold finite numbers, not {value}")
            return float(value)
        if type(value).__name__ in _MISSING:
            return None
        if isinstance(value, type):
            if hasattr(value, "model_json_schema"):  # Pydantic's
                return self.of(field, value.model_json_schema(), depth)
        elif hasattr(value, "tolist") and type(listed := value.tolist()) is not type(value):
            return self.of(field, listed, depth)
        raise bad_field(field, f"cannot hold a value of type {type(value).__name__}")

    def _container(self, field: str, value: Any, depth: int) -> Any:
        if depth >= limits.NESTING:
            raise too_deep(field)
        if not depth and field in _MAY_HOLD_IDS and not isinstance(value, dict):
            check_count(field, value, limits.TOKEN_IDS)
            if set(map(type, value)) == {int}:
                return value  # there may be millions, and their range is checked in bulk later
        self._values += len(value)
        if self._values > limits.VALUES:
            raise too_many_values(field)
        if not isinstance(value, dict):
            return [self.of(field, item, depth + 1) for item in value]
        if not all(isinstance(key, str) for key in value):
            raise bad_field(field, "has a key that is not text")
        return {plain_text(field, key): self.of(field, value[key], depth + 1) for key in value}


def plain_text(field: str, text: str) -> str:
    if len(text) > limits.REQUEST_BYTES:
        raise bad_field(field, f"is over the limit of {limits.REQUEST_BYTES} bytes", Code.TOO_LARGE)
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        problem = "is not valid UTF-8, or holds half of a surrogate pair"
        raise bad_field(field, problem, Code.MALFORMED) from None
    return str.__str__(text)  # of a subclass, too


def mended(text: str) -> str:
    """With `?` for each half of a surrogate pair, which no encoder takes."""
    return text.encode(errors="replace").decode()


def check_count(field: str, items: Sized, most: int) -> None:
    if len(items) > most:
        raise bad_field(field, f"holds {len(items)} items; the limit is {most}", Code.TOO_LARGE)


class JsonSize(NamedTuple):
    containers: int
    texts: int  # keys too
    values: int

    @property
    def is_too_large(self) -> bool:
        """Whether no request could hold it. `PlainValues` decides about the rest."""
        most = limits.VALUES
        return (
            self.containers > most or self.texts > 2 * most or self.values > most + limits.TOKEN_IDS
        )


def json_size(content: bytes) -> JsonSize:
    """What decoding would make of it, in little time and memory. It stops once that is too much."""
    size, in_text, start = JsonSize(0, 0, 0), False, 0
    while start < len(content) and not size.is_too_large:
        part = content[start : start + _SLICE]
        start += len(part)
        if b"\\" in part:
            part = part.replace(b"\\\\", b"").replace(b'\\"', b"")
            start += part.endswith(b"\\")  # past the character that it escapes
        pieces = part.split(b'"')
        outside = b"".join(pieces[in_text::2])
        texts = (len(pieces) - in_text) // 2
        in_text ^= len(pieces) % 2 == 0
        opened = outside.count(b"[") + outside.count(b"{")
        values = opened + outside.count(b",")
        size = JsonSize(size.containers + opened, size.texts + texts, size.values + values)
    return size


def too_many_values(field: str) -> InvalidRequest:
    return bad_field(field, f"takes the request past {most_values()}", Code.TOO_LARGE)


def most_values() -> str:
    return (
        f"the limit of {limits.VALUES} values in lists and objects, or {limits.TOKEN_IDS} token ids"
    )


def too_deep(field: str) -> InvalidRequest:
    return bad_field(field, f"is nested deeper than {limits.NESTING} levels", Code.TOO_LARGE)


def json_line(value: object, encode: Callable[[Any], bytes] = msgspec.json.encode) -> bytes:
    line = encode(value)
    if not line.isascii():
        line = _UNSAFE.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), line)
    return line + b"\n"
