"""Finished rows as the bytes of an output file."""

import csv
import io
import pickle
import pkgutil
import sys
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple, Protocol

import msgspec

from blockq.producer.job.provenance import Provenance
from blockq.producer.openai.batch import batch_line
from blockq.producer.tables.cells import cell_text, to_json
from blockq.producer.tables.prompts.rows import Finished, Line, Rows
from blockq.producer.tables.read.inputs import Input
from blockq.producer.tables.read.source import suffix_of
from blockq.producer.tables.spreadsheets import guard, guard_if_runnable
from blockq.producer.tables.write.layout import Layout, row_error
from blockq.protocol.errors import SetupError
from blockq.protocol.result import Result
from blockq.protocol.values import json_line
from blockq.settings.commands import OutputSettings
from blockq.settings.extras import require_extra
from blockq.settings.formats import OUTPUT_FORMATS, OutputFormat
from blockq.settings.temporary import naming_full_disk

_SPOOLED = "the rows that wait for the end of the output"
_NOT_WRITTEN = frozenset({".xls", ".ods", ".arrow", ".feather", ".zip", ".zst", ".xz", ".bz2"})


class Export(NamedTuple):
    """What a writer is to write."""

    rows: Rows
    layout: Layout
    source: Input
    settings: OutputSettings
    provenance: Provenance | None  # complete by the time of `end`


class TableWriter(Protocol):
    """A format's writer is made from an `Export`, and raises SetupError if it cannot hold that."""

    def add(self, finished: Finished, model: str) -> bytes:
        """Take the next rows, and return what can be written so far."""

    def end(self) -> Iterable[bytes]:
        """The rest of the file."""


def choose_format(settings: OutputSettings) -> OutputFormat:
    name, suffix = settings.output_format, suffix_of(settings.output or "")
    if name == "auto" and suffix[1:] in OUTPUT_FORMATS:
        name = suffix[1:]
    elif name == "auto" and suffix in _NOT_WRITTEN:
        *others, last = OUTPUT_FORMATS
        raise SetupError(
            f"cannot write {suffix} files; name the output .{', .'.join(others)} or .{last}, "
            "with .gz at the end to compress it"
        )
    form = OUTPUT_FORMATS["jsonl" if name == "auto" else name]
    if form.binary and not settings.output and sys.stdout.isatty():
        raise SetupError(f"a terminal cannot show {name}; give -o FILE")
    return form._replace(whole=True) if _is_zipped(settings) else form


def open_writer(
    settings: OutputSettings, rows: Rows, source: Input, provenance: Provenance | None = None
) -> TableWriter:
    form = choose_format(settings)
    if form.library:
        require_extra(
            "tables", f"writing {settings.output or settings.output_format}", form.library
        )
    make = pkgutil.resolve_name(f"{__package__}.{form.writer}")
    writer: TableWriter = make(Export(rows, Layout(rows), source, settings, provenance))
    return _Zipped(writer) if _is_zipped(settings) else writer


def _is_zipped(settings: OutputSettings) -> bool:
    return (settings.output or "").lower().endswith(".gz")


class _Zipped:
    def __init__(self, writer: TableWriter) -> None:
        self._writer, self._gzip = writer, zlib.compressobj(wbits=16 + zlib.MAX_WBITS)

    def add(self, finished: Finished, model: str) -> bytes:
        return self._gzip.compress(self._writer.add(finished, model))

    def end(self) -> Iterable[bytes]:
        yield from map(self._gzip.compress, self._writer.end())
        yield self._gzip.flush()


class SpooledWriter(ABC):
    """For a format whose columns are known only after the last row. Till then rows wait on disk."""

    def __init__(self) -> None:
        self._waiting, self._batches = tempfile.TemporaryFile(), 0  # noqa: SIM115

    def add(self, finished: Finished, model: str) -> bytes:
        with naming_full_disk(_SPOOLED):
            pickle.dump(self.take(finished), self._waiting)
            self._waiting.flush()
        self._batches += 1
        return b""

    def end(self) -> Iterable[bytes]:
        with naming_full_disk(_SPOOLED), self._waiting, tempfile.TemporaryFile() as file:
            self._waiting.seek(0)
            self.save((pickle.load(self._waiting) for _ in range(self._batches)), file)
            file.seek(0)
            yield from iter(partial(file.read, 1 << 20), b"")

    @abstractmethod
    def take(self, finished: Finished) -> Any:
        """Note what these rows need, and return them as a batch for `save`."""

    @abstractmethod
    def save(self, batches: Iterator[Any], file: IO[bytes]) -> None: ...


class JsonlWriter:
    def __init__(self, export: Export) -> None:
        # A Batch file is answered in OpenAI's format, unless the user asks for columns.
        step = export.rows.recipe.steps[0]
        in_columns = step.column is not None or step.spread or step.explode or step.vote
        self._layout = export.layout if in_columns or not export.rows.batch else None
        self._begun: list[Result] = []  # of a call with several texts

    def add(self, finished: Finished, model: str) -> bytes:
        return b"".join(self._line(line, model) for line in finished)

    def end(self) -> Iterable[bytes]:
        return ()

    def _line(self, line: Line, model: str) -> bytes:
        if self._layout:
            return json_line(self._layout.values(line), to_json)
        row, (answer,) = line
        assert answer
        result = answer.result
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
        return [b"[]\n" if self._before == b"[\n" else b"\n]\n"]


class CsvWriter:
    _delimiter = ","

    def __init__(self, export: Export) -> None:
        self._layout = layout = export.layout
        self._names = layout.header(prompt_first=True)
        own = {*layout.inputs.values(), *layout.merged}
        self._guards = {name: guard_if_runnable if name in own else guard for name in self._names}
        header = self._encode([map(guard_if_runnable, self._names)])
        # Without a byte-order mark, Excel misreads UTF-8.
        marked = export.settings.output and not _is_zipped(export.settings)
        self._opening = ("\ufeff".encode() if marked else b"") + header

    def add(self, finished: Finished, model: str) -> bytes:
        opening, self._opening = self._opening, b""
        rows = map(self._layout.values, finished)
        return opening + self._encode(map(self._cells, rows))

    def end(self) -> Iterable[bytes]:
        return [self._opening] if self._opening else ()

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


class TsvWriter(CsvWriter):
    _delimiter = "\t"
