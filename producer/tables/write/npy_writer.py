"""NumPy's format: a matrix of float32 with a row for each of the input's, or a list of scores."""

import math
from array import array
from collections.abc import Iterable

from blockq.producer.tables.prompts.rows import Finished
from blockq.producer.tables.write.writers import Export
from blockq.protocol import vectors
from blockq.protocol.errors import SetupError
from blockq.protocol.result import relevance

_MAGIC = b"\x93NUMPY\x01\x00"
_HEADER_BYTES = 128
_GAP = vectors.to_bytes(array("f", [math.nan]))


class NpyWriter:
    """A row that has failed is all NaN, so that the others keep their places."""

    def __init__(self, export: Export) -> None:
        rows = export.rows
        if len(rows.steps) > 1:
            raise SetupError("a .npy file cannot hold several steps; write Parquet or JSONL")
        if rows.kinds not in (["embed"], ["rerank"]):
            raise SetupError(
                "a .npy file holds only embeddings or only scores; "
                "give --embed '{COLUMN}', or write JSONL"
            )
        self._count, self._scores = rows.count, rows.kinds == ["rerank"]
        self._width: int | None = None  # known from the first row that is done
        self._gaps = 0  # that are still to be written

    def add(self, finished: Finished, model: str) -> bytes:
        parts = []
        for row, (answer,) in finished:
            if answer is None or (result := answer.result).status != "done":
                self._gaps += 1
                continue
            vector = result.embedding or array("f", [relevance(result)])
            if self._width is None:
                parts.append(self._header(len(vector)))
            if len(vector) != self._width:
                raise SetupError(
                    f"{row.place} has {len(vector)} dimensions and the rows before it "
                    f"{self._width}, which a .npy file cannot hold; write Parquet or JSONL"
                )
            parts += _GAP * (self._gaps * len(vector)), vectors.to_bytes(vector)
            self._gaps = 0
        return b"".join(parts)

    def end(self) -> Iterable[bytes]:
        if self._width is None:
            yield self._header(int(self._scores))
        yield from (_GAP * (self._width or 0) for _ in range(self._gaps))

    def _header(self, width: int) -> bytes:
        self._width, room = width, _HEADER_BYTES - len(_MAGIC) - 2
        shape = (self._count,) if self._scores else (self._count, width)
        text = repr({"descr": "<f4", "fortran_order": False, "shape": shape})
        return _MAGIC + room.to_bytes(2, "little") + text.ljust(room - 1).encode() + b"\n"
