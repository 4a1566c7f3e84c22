"""Reads a GGUF file: its metadata, and its tensors, which stay mapped.

Over a vocabulary of 128,000 tokens, the reader of the `gguf` package takes about 40 times as long
as this one (18 s), and that of transformers more than twice as long.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from torch import Tensor

from blockq.worker.kernels.grouped import GroupedWeight, Groups, Weight
from blockq.worker.model.source.checkpoint import release
from blockq.worker.model.source.gguf.blocks import BLOCK_TYPES, FLOATS

_VERSIONS = (2, 3)
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # as `struct` calls them
_STRING, _ARRAY = int(GGUFValueType.STRING), int(GGUFValueType.ARRAY)  # an enum is slow to look up
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    type: str
    shape: tuple[int, ...]  # as torch has it: the inputs come last
    data: Tensor  # the bytes from its start to the end of the file

    def weight(self, row_order: Tensor | None = None) -> Weight:
        """With `row_order`, row i of the result is row `row_order[i]` of the file."""
        if dtype := FLOATS.get(self.type):
            floats = self._bytes(math.prod(self.shape) * dtype.itemsize).view(dtype)
            if row_order is None:
                return floats.view(self.shape)
            ordered = floats.view(self.shape)[row_order]
            release(floats)
            return ordered
        if not (block := BLOCK_TYPES.get(self.type)):
            raise ValueError(
                f"its tensor {self.name} has the type {self.type}, which is not supported; "
                f"these are: {', '.join([*FLOATS, *BLOCK_TYPES])}"
            )
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]  # of a block
        if len(self.shape) != 2 or self.shape[1] % weights:
            raise ValueError(f"its {self.type} tensor {self.name} has the shape {self.shape}")
        outputs, inputs = self.shape
        rows = self._bytes(outputs * inputs // weights * size).view(outputs, -1)

        def read(start: int, end: int) -> Groups:
            wanted = rows[slice(start, end) if row_order is None else row_order[start:end]]
            parts = block.decode(wanted.reshape(-1, size)).tensors()
            groups = Groups(*(part.reshape(len(wanted), -1) for part in parts))
            release(rows if end >= outputs else rows[start:end])
            return groups

        return GroupedWeight((outputs, inputs), block.layout, read)

    def _bytes(self, count: int) -> Tensor:
        if count > len(self.data):
            raise ValueError(f"the file ends inside its tensor {self.name}; download it again")
        return self.data[:count]


class Metadata(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise ValueError(f"its metadata lack {key}")


class GgufFile:
    """One file, or all parts of a split one."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.metadata = Metadata()
        self.tensors: dict[str, StoredTensor] = {}
        for path in reversed(paths):
            with path.open("rb") as file:
                if file.read(4) != b"GGUF":
                    raise ValueError(f"{path.name} is no GGUF file; for others, give the folder")
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            try:
                self._read(mapping)
            except (struct.error, KeyError, OverflowError, RecursionError, ZeroDivisionError):
                raise ValueError(f"the header of {path.name} is cut short or damaged") from None

    def _read(self, mapping: mmap.mmap) -> None:
        header = _HeaderReader(mapping)
        _, version, tensor_count, key_count = header.numbers("IIQQ")
        if version not in _VERSIONS:
            kind = "big-endian GGUF" if version >> 24 in _VERSIONS else f"GGUF version {version}"
            raise ValueError(f"{kind} is not supported")
        metadata = {header.string(): header.value(*header.numbers("I")) for _ in range(key_count)}
        entries: list[tuple[Any, ...]] = []
        for _ in range(tensor_count):
            name, (rank,) = header.string(), header.numbers("I")
            entries.append((name, header.numbers(f"{rank}Q")[::-1], *header.numbers("IQ")))
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        start = header.position + -header.position % alignment
        data = torch.frombuffer(mapping, dtype=torch.uint8)
        self.metadata.update(metadata)
        for name, shape, number, offset in entries:
            kind = _TYPE_NAMES.get(number, f"number {number}")
            self.tensors[name] = StoredTensor(name, kind, shape, data[start + offset :])


class _HeaderReader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.position = data, 0

    def numbers(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._data, self.position)
        self.position += struct.calcsize(f"<{codes}")
        return values

    def string(self) -> str:
        start = self.position + _LENGTH.size
        self.position = start + _LENGTH.unpack_from(self._data, self.position)[0]
        if self.position > len(self._data):
            raise OverflowError
        return self._data[start : self.position].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(_NUMBERS[kind])[0]
        kind, count = self.numbers("IQ")
        if kind in _NUMBERS:
            return list(self.numbers(f"{count}{_NUMBERS[kind]}"))
        return [self.value(kind) for _ in range(count)]
