"""An xlsx workbook. Text stays text: it never becomes a formula, a link or a number."""

import codecs
import datetime
import math
import os
import traceback
from collections.abc import Iterator
from decimal import Decimal
from itertools import accumulate, chain
from typing import IO, Any

import xlsxwriter

from blockq.producer.tables.cells import cell_text
from blockq.producer.tables.prompts.rows import Finished
from blockq.producer.tables.spreadsheets import continuation
from blockq.producer.tables.write.writers import Export, SpooledWriter
from blockq.protocol.errors import SetupError
from blockq.settings.temporary import TemporaryFolder

_ROWS, _COLUMNS, _CELL_CHARACTERS = 1_048_575, 16_384, 32_767  # Excel's limits
_DIGITS = 15  # it would round a longer number, such as an id
_FIRST_DAY = datetime.date(1900, 3, 1)  # its calendar is wrong before that
_DATE_FORMATS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


class _Exact(float):
    """XlsxWriter would write 16 digits, and a float may need 17."""

    def __format__(self, spec: str) -> str:
        return float.__repr__(self)


class SheetWriter(SpooledWriter):
    """A long text goes on in further columns."""

    def __init__(self, export: Export) -> None:
        _check_rows(export.rows.count)
        self._count = 0
        self._layout = export.layout
        self._widths = dict.fromkeys(self._layout.header(), 1)  # in columns of the sheet
        super().__init__()

    def take(self, finished: Finished) -> list[list[Any]]:
        rows, self._count = [], self._count + len(finished)
        _check_rows(self._count)  # exploded rows are not known before
        for values in map(self._layout.typed_values, finished):
            cells = {name: _cells(values.get(name)) for name in self._widths}
            self._widths |= {n: len(cells[n]) for n in cells if len(cells[n]) > self._widths[n]}
            rows.append(list(cells.values()))
        if sum(self._widths.values()) > _COLUMNS:
            raise SetupError(f"a sheet holds only {_COLUMNS:,} columns; write Parquet or CSV")
        return rows

    def save(self, batches: Iterator[Any], file: IO[bytes]) -> None:
        try:
            with TemporaryFolder() as folder:
                options = {"constant_memory": True, "tmpdir": str(folder), "use_zip64": True}
                with xlsxwriter.Workbook(file, options) as book:
                    self._fill(book, chain.from_iterable(batches))
        except xlsxwriter.exceptions.FileCreateError as error:
            # It leaves its archive open, whose last writes would fail too, and print a traceback.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), file.fileno())
            traceback.clear_frames(error.args[0].__traceback__)
            raise

    def _fill(self, book: xlsxwriter.Workbook, rows: Iterator[list[Any]]) -> None:
        sheet = book.add_worksheet("Results")
        formats = {kind: book.add_format({"num_format": s}) for kind, s in _DATE_FORMATS.items()}
        *starts, width = accumulate(self._widths.values(), initial=0)
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, width - 1, 19)  # a narrower one hides a date
        header = [
            [name, *(continuation(name, number) for number in range(2, count + 1))]
            for name, count in self._widths.items()
        ]
        for row, values in enumerate(chain([header], rows)):
            for start, cells in zip(starts, values, strict=True):
                for column, cell in enumerate(cells, start):
                    _write(sheet, (row, column), cell, formats)


def _check_rows(count: int) -> None:
    if count > _ROWS:
        raise SetupError(f"a sheet holds {_ROWS:,} rows, not {count:,}; write Parquet or CSV")


def _cells(value: Any) -> list[Any]:
    """No cell for a gap, and several for a long text."""
    if isinstance(value, bool) or _is_number(value) or _date_kind(value):
        return [value]
    units = cell_text(value).encode("utf-16-le", "replace")  # which are what Excel counts
    decoder = codecs.getincrementaldecoder("utf-16-le")()  # it keeps half a pair for the next cell
    texts, start = [], 0
    while start < len(units):
        end = start + 2 * _CELL_CHARACTERS - len(decoder.getstate()[0])
        texts.append(decoder.decode(units[start:end]))
        start = end
    return texts


def _write(sheet: Any, at: tuple[int, int], cell: Any, formats: dict[type, Any]) -> None:
    if isinstance(cell, bool):
        sheet.write_boolean(*at, cell)
    elif kind := _date_kind(cell):
        sheet.write_datetime(*at, cell, formats[kind])
    elif not isinstance(cell, str):
        sheet.write_number(*at, _Exact(cell) if isinstance(cell, float) else cell)
    elif cell.startswith("<r>") and cell.endswith("</r>"):
        # `write_string` would copy this into the file as XML, unescaped.
        sheet.write_rich_string(*at, cell[0], cell[1], cell[2:])
    else:
        sheet.write_string(*at, cell)


def _is_number(value: object) -> bool:
    if isinstance(value, Decimal):
        return value.is_finite() and len(value.as_tuple().digits) <= _DIGITS
    if isinstance(value, int):
        return bool(abs(value) < 10**_DIGITS)
    return isinstance(value, float) and math.isfinite(value)


def _date_kind(value: Any) -> type | None:
    """None too for what a sheet's dates cannot hold, such as a time zone or a microsecond."""
    kind = next((kind for kind in _DATE_FORMATS if isinstance(value, kind)), None)
    if isinstance(value, datetime.date) and value.toordinal() < _FIRST_DAY.toordinal():
        return None
    micro = getattr(value, "microsecond", 0) or getattr(value, "microseconds", 0)
    too_fine = micro % 1000 or getattr(value, "nanosecond", 0)
    return None if too_fine or getattr(value, "tzinfo", None) else kind
