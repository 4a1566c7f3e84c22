"""The form of a kept job's content: items of msgpack, in compressed segments."""

import hashlib
import math
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from blockq.producer.kept import values
from blockq.protocol.errors import SetupError
from blockq.settings.temporary import naming_full_disk
from blockq.store.kept.parts import FORMAT, PART_BYTES, check_format

_HEADER = struct.Struct(">2sBI")  # the mark, the format, and the bytes that follow
_MARK = b"bq"
_LIST = struct.Struct(">BI")  # how msgpack opens one
_SEGMENT_BYTES = 256 << 10  # before compression, unless one item is larger
_LARGEST_BYTES = 256 << 20


class Damaged(SetupError):
    """The bytes are not those that were written."""


class Segments:
    """Makes segments of packed items."""

    def __init__(self) -> None:
        self.size = 0  # of the items that wait
        self._items: list[bytes] = []

    def add(self, item: bytes) -> bool:
        """Returns whether it is time to `cut`."""
        if len(item) > _LARGEST_BYTES // 2:
            raise SetupError(f"a row is over the limit of {_LARGEST_BYTES >> 21} MiB")
        self._items.append(item)
        self.size += len(item)
        return self.size >= _SEGMENT_BYTES

    def cut(self) -> bytes:
        """Empty if no item waits."""
        items, self._items, self.size = self._items, [], 0
        if not items:
            return b""
        body = zlib.compress(b"".join([_LIST.pack(0xDD, len(items)), *items]), 1)
        return _HEADER.pack(_MARK, FORMAT, len(body)) + body


class Spool:
    """One series of a job, in a temporary file that has no name."""

    def __init__(self) -> None:
        self.size = self.longest = 0  # of the items that were added, before compression
        self.digest = hashlib.sha256()  # of the same
        self._segments = Segments()
        self._length = 0
        with naming_full_disk("a copy of the job"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        with suppress(OSError):  # it tries once more to write what a full disk has refused
            self._file.close()

    def add(self, item: bytes) -> None:
        """One that `values` has packed."""
        self.size, self.longest = self.size + len(item), max(self.longest, len(item))
        self.digest.update(item)
        if self._segments.add(item):
            self.extend([self._segments.cut()])

    def extend(self, parts: Iterable[bytes]) -> None:
        for part in parts:
            with naming_full_disk("a copy of the job"):
                self._file.seek(self._length)
                self._length += self._file.write(part)
                self._file.flush()

    def count_parts(self) -> int:
        self.extend([self._segments.cut()])
        return math.ceil(self._length / PART_BYTES)

    def part(self, number: int) -> bytes:
        return self._read(number * PART_BYTES, PART_BYTES)

    def __iter__(self) -> Iterator[Any]:
        """Several of these can be under way at once."""
        self.extend([self._segments.cut()])
        at = 0
        while at < self._length:
            header = self._read(at, _HEADER.size).ljust(_HEADER.size, b"\0")
            mark, format, length = _HEADER.unpack(header)
            if mark != _MARK:
                raise Damaged("a part of the job is damaged: a segment has no header")
            check_format(format)
            yield from values.unpack(_expanded(self._read(at + _HEADER.size, length)))
            at += _HEADER.size + length

    def _read(self, at: int, length: int) -> bytes:
        self._file.seek(at)
        return self._file.read(min(length, self._length - at))


def _expanded(body: bytes) -> bytes:
    reader = zlib.decompressobj()
    try:
        content = reader.decompress(body, _LARGEST_BYTES)
    except zlib.error as error:
        raise Damaged(f"a part of the job is damaged: {error}") from None
    if not reader.eof:
        raise Damaged("a part of the job is damaged: a segment is cut short")
    return content
