"""A table's values as msgpack, with their types. Reading them runs no code, as a pickle would."""

import datetime
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, Self
from uuid import UUID
from zoneinfo import ZoneInfo

import msgpack

from blockq.producer.sdk.image_files import picture_bytes
from blockq.producer.tables.cells import json_value


class Moment(datetime.datetime):
    """In place of pandas' Timestamp, which has nanoseconds. It reads the same without pandas."""

    text: str

    @classmethod
    def of(cls, text: str, zone: str | None) -> Self:
        moment = _in_zone(cls.fromisoformat(text), zone)
        moment.text = text
        return moment  # type: ignore[no-any-return]

    def isoformat(self, sep: str = "T", timespec: str = "auto") -> str:
        return self.text.replace("T", sep)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Moment.of, (self.text, _zone(self))


class Span(datetime.timedelta):
    """In place of pandas' Timedelta."""

    text: str

    @classmethod
    def of(cls, text: str, *length: int) -> Self:
        span = cls(*length)
        span.text = text
        return span

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        return Span.of, (self.text, *_length(self))


def _zone(moment: datetime.datetime) -> str | None:
    return getattr(moment.tzinfo, "key", None)


def _in_zone(moment: datetime.datetime, zone: str | None) -> Any:
    with suppress(KeyError, ValueError):  # this machine may lack it, and the offset is the same
        return moment.astimezone(ZoneInfo(zone)) if zone else moment
    return moment


def _length(span: datetime.timedelta) -> list[int]:
    return [span.days, span.seconds, span.microseconds]


# A type's place here is stored, so new ones go at the end. Each has its fields, and their reader.
_TYPES: dict[type, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    int: (lambda huge: [hex(huge)], lambda text: int(text, 16)),
    tuple: (list, lambda *items: items),
    Decimal: (lambda number: [str(number)], Decimal),
    datetime.date: (lambda day: [day.isoformat()], datetime.date.fromisoformat),
    datetime.time: (lambda time: [time.isoformat()], datetime.time.fromisoformat),
    datetime.datetime: (
        lambda moment: [moment.isoformat(), _zone(moment)],
        lambda text, zone: _in_zone(datetime.datetime.fromisoformat(text), zone),
    ),
    datetime.timedelta: (_length, datetime.timedelta),
    Moment: (lambda moment: [moment.isoformat(), _zone(moment)], Moment.of),
    Span: (lambda span: [str(span), *_length(span)], Span.of),
    UUID: (lambda uuid: [uuid.hex], UUID),
    Path: (lambda path: [os.fsdecode(path)], Path),
    set: (lambda items: sorted(items, key=repr), lambda *items: set(items)),
}
_CODES = {kind: code for code, kind in enumerate(_TYPES)}
_READERS = [read for _, read in _TYPES.values()]
# What stands for the other types that derive from these.
_KINDRED: dict[type, type] = {
    datetime.datetime: Moment,
    datetime.timedelta: Span,
    os.PathLike: Path,
    tuple: tuple,
    frozenset: set,
}
_PLAIN: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int,
    float: float,
    bytes: bytes,
    list: list,
    dict: dict,
}


def _extended(value: Any) -> Any:
    """A value of a type that is not known here is kept as its text."""
    kind: type | None = type(value)
    if kind not in _TYPES:
        kind = next((own for base, own in _KINDRED.items() if isinstance(value, base)), None)
    if kind is Moment and not (value.tzinfo or getattr(value, "nanosecond", 0)):
        kind = datetime.datetime
    if kind:
        return msgpack.ExtType(_CODES[kind], pack(_TYPES[kind][0](value)))
    if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        return picture_bytes("image", value)
    plain = next((make for base, make in _PLAIN.items() if isinstance(value, base)), json_value)
    return plain(value)


def packer() -> Callable[[Any], bytes]:
    """For one thread. It raises ValueError at a value that is nested too deeply."""
    made = msgpack.Packer(default=_extended, strict_types=True, unicode_errors="surrogatepass")
    return made.pack  # type: ignore[no-any-return]


def pack(value: Any) -> bytes:
    return packer()(value)


def unpack(packed: bytes) -> Any:
    return msgpack.unpackb(
        packed,
        ext_hook=lambda code, fields: _READERS[code](*unpack(fields)),
        strict_map_key=False,
        unicode_errors="surrogatepass",
    )
