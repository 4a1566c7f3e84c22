"""Finished rows as the bytes of an output file."""

import csv
import io
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import msgspec

from blockq.producer.openai.batch import batch_line
from blockq.producer.tables.cells import cell_text, to_json
from blockq.producer.tables.prompts.rows import Finished, Row, Rows
from blockq.producer.tables.read.inputs import Input
from blockq.producer.tables.read.source import suffix_of
from blockq.producer.tables.spreadsheets import guard, guard_if_runnable
from blockq.producer.tables.write.layout import Layout, row_error
from blockq.producer.tables.write.npy_writer import NpyWriter
from blockq.protocol.errors import SetupError
from blockq.protocol.result import Result
from blockq.protocol.values import json_line
from blockq.settings.commands import OutputSettings
from blockq.settings.extras import require_extra

_BY_SUFFIX = ("json", "csv", "tsv", "parquet", "xlsx", "npy")
_NOT_WRITTEN = frozenset({".xls", ".ods", ".arrow", ".feather", ".zip", ".zst", ".xz", ".bz2"})


class Writer(Protocol):
    def add(self, finished: Finished, model: str) -> bytes:
        """Take the next rows, and return what can be written so far."""

    def end(self) -> Iterable[bytes]:
        """The rest of the file."""


class Format(NamedTuple):
    kind: str
    zipped: bool = False

    @property
    def whole(self) -> bool:
        """Whether a file is of use only once it is complete."""
        return self.zipped or self.kind not in ("jsonl", "csv", "tsv")


def choose_format(settings: OutputSettings) -> Format:
    name, kind = settings.output or "", str(settings.output_format)
    suffix, zipped = suffix_of(name), name.lower().endswith(".gz")
    if kind == "auto":
        if suffix in _NOT_WRITTEN:
            raise SetupError(
                f"cannot write {suffix} files; name the output .jsonl, .json, .csv, .tsv, "
                ".parquet, .xlsx or .npy, with .gz at the end to compress it"
            )
        kind = suffix[1:] if suffix[1:] in _BY_SUFFIX else "jsonl"
    if kind in ("parquet", "xlsx", "npy") and not name and sys.stdout.isatty():
        raise SetupError(f"a terminal cannot show {kind}; give -o FILE")
    return Format(kind, zipped)


def choose_writer(form: Format, settings: OutputSettings, rows: Rows, table: Input) -> Writer:
    layout = Layout(rows, settings.column, settings.spread)
    writer: Writer
    if form.kind == "parquet":
        require_extra("tables", "writing Parquet", "pyarrow")
        from blockq.producer.tables.write.parquet_writer import ParquetWriter

        writer = ParquetWriter(layout, table.parts)
    elif form.kind == "npy":
        writer = NpyWriter(rows)
    elif form.kind == "xlsx":
        require_extra("tables", "writing a workbook", "xlsxwriter")
        from blockq.producer.tables.write.sheet_writer import SheetWriter

        writer = SheetWriter(layout, rows.count)
    elif form.kind in ("csv", "tsv"):
        marked = bool(settings.output) and not form.zipped
        writer = CsvWriter(layout, "," if form.kind == "csv" else "\t", marked)
    else:
        # A Batch file is answered in OpenAI's format, unless the user asks for columns.
        openai = rows.batch and settings.column is None and not settings.spread
        writer = (ArrayWriter if form.kind == "json" else JsonlWriter)(None if openai else layout)
    return Zipped(writer) if form.zipped else writer


class Zipped:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._gzip = writer, zlib.compressobj(wbits=16 + zlib.MAX_WBITS)

    def add(self, finished: Finished, model: str) -> bytes:
        return self._gzip.compress(self._writer.add(finished, model))

    def end(self) -> Iterable[bytes]:
        yield from map(self._gzip.compress, self._writer.end())
        yield self._gzip.flush()


class JsonlWriter:
    """With no layout, it writes OpenAI's Batch format."""

    def __init__(self, layout: Layout | None) -> None:
        self._layout = layout
        self._begun: list[Result] = []  # of a call with several texts

    def add(self, finished: Finished, model: str) -> bytes:
        return b"".join(self._line(row, result, model) for row, result in finished)

    def end(self) -> Iterable[bytes]:
        return ()

    def _line(self, row: Row, result: Result, model: str) -> bytes:
        if self._layout:
            return json_line(msgspec.Raw(to_json(self._layout.values(row, result))))
        if result.error:
            result = msgspec.structs.replace(result, error=row_error(row, result))
        self._begun.append(result)
        if row.continued:
            return b""
        results, self._begun = self._begun, []
        return json_line(
            batch_line(row.id if row.named else None, results, row.call, row.model or model)
        )


class ArrayWriter(JsonlWriter):
    """A JSON array with a row on each line."""

    _before = b"[\n"

    def add(self, finished: Finished, model: str) -> bytes:
        if not (lines := super().add(finished, model)):
            return b""
        before, self._before = self._before, b",\n"
        return before + lines[:-1].replace(b"\n", b",\n")

    def end(self) -> Iterable[bytes]:
        return [b"\n]\n"]


class CsvWriter:
    """`marked` starts it with a byte-order mark, without which Excel misreads UTF-8."""

    def __init__(self, layout: Layout, delimiter: str, marked: bool) -> None:
        self._layout, self._delimiter = layout, delimiter
        self._names = layout.header(prompt_first=True)
        own = {*layout.inputs.values(), *layout.merged}
        self._guards = {name: guard_if_runnable if name in own else guard for name in self._names}
        header = self._encode([map(guard_if_runnable, self._names)])
        self._opening = ("\ufeff".encode() if marked else b"") + header

    def add(self, finished: Finished, model: str) -> bytes:
        opening, self._opening = self._opening, b""
        rows = (self._layout.values(row, result) for row, result in finished)
        return opening + self._encode(map(self._cells, rows))

    def end(self) -> Iterable[bytes]:
        return ()

    def _cells(self, row: dict[str, Any]) -> Iterator[str]:
        for name, guarded in self._guards.items():
            value = row.get(name)
            yield guarded(value) if isinstance(value, str) else cell_text(value)

    def _encode(self, rows: Iterable[Iterable[str]]) -> bytes:
        text = io.StringIO()
        # All in quotes: a spreadsheet that splits at another delimiter could find a formula inside.
        writer = csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_ALL)
        writer.writerows(rows)
        return text.getvalue().encode(errors="replace")
