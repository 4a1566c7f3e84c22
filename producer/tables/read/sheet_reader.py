"""A sheet of a workbook: xlsx, and also xls and ods. Its cells keep their types."""

import io
import logging
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice, zip_longest
from typing import Any
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile

from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from blockq.producer.tables.cells import cell_text
from blockq.producer.tables.prompts.fields import PROMPT_COLUMNS, plain_name
from blockq.producer.tables.read import headers
from blockq.producer.tables.read.headers import Header
from blockq.producer.tables.read.records import Needed, Reader, Record
from blockq.producer.tables.read.sheet_survey import (
    Survey,
    Valueless,
    cell_name,
    error_cell,
    survey_sheets,
)
from blockq.producer.tables.read.source import Source
from blockq.producer.tables.spreadsheets import continued, is_output
from blockq.protocol.errors import Code, InvalidRequest, SetupError, listed, shown
from blockq.protocol.fields import FIELDS
from blockq.settings.commands import InputSettings

log = logging.getLogger(__name__)

_DAMAGE = (CalamineError, BadZipFile, ExpatError, zlib.error, KeyError, ValueError, RuntimeError)


class _Sheet:
    def __init__(self, book: CalamineWorkbook, name: str, survey: Survey) -> None:
        cells = book.get_sheet_by_name(name, load_merged_cells=not survey.is_ods)
        self.name, self._cells, self._valueless = name, cells, survey.valueless
        self.left = cells.start[1] if cells.start else 0  # the column of each row's first cell
        self.merged = sorted(survey.merged if survey.is_ods else cells.merged_cell_ranges)

    def rows(self) -> Iterator[tuple[int, list[Any]]]:
        """With the numbers that a spreadsheet shows. A blank row has no cells."""
        found: Iterator[list[Any]] = iter(())
        if self._cells.start:
            found = self._cells.iter_rows(preserve_errors=True)
        last = max(self._valueless, default=-1)  # calamine's rows may end before such a cell
        at = 0
        while (cells := next(found, None)) is not None or at <= last:
            row = cells or []
            if CellError in map(type, row):
                row = [error_cell(c.value) if isinstance(c, CellError) else c for c in row]
            for column, cell in self._valueless.get(at, {}).items():
                if column >= self.left:
                    row += [""] * (column - self.left + 1 - len(row))
                    row[column - self.left] = cell
            at += 1
            blank = row.count("") == len(row)  # the quick way, for a sheet that is mostly empty
            blank = blank or all(isinstance(cell, str) and not cell.strip() for cell in row)
            yield at, [] if blank else row

    def candidates(self) -> list[Header]:
        rows = islice(((n, row) for n, row in self.rows() if row), headers.HEADER_LINES)
        return [Header(n, [cell_text(_value(cell)) for cell in row]) for n, row in rows]


def open_reader(source: Source, settings: InputSettings, needed: Needed) -> Reader:
    """Of the sheet that --sheet names, or else of the only one that has the columns."""
    name, given = settings.sheet, headers.given_names(settings)
    sheets = [(sheet, rows) for sheet in _sheets(source, name) if (rows := sheet.candidates())]
    if not sheets:
        raise SetupError(f"{source.name} holds no rows")
    found = [
        (sheet, _given_header(rows[0], given) if given else headers.find_header(rows, needed))
        for sheet, rows in sheets
    ]
    fitting = [(sheet, header) for sheet, header in found if header]
    if not fitting:
        sheet, rows = sheets[0]
        where = f"sheet {shown(sheet.name)} of {source.name}"
        if given:
            raise headers.misfit(where, given, f"row {rows[0].line}", len(rows[0].cells))
        raise headers.no_header(where, rows, needed, unit="row")
    if len(fitting) > 1:
        names = listed([sheet.name for sheet, _ in fitting])
        raise SetupError(f"{source.name} has rows in the sheets {names}; choose one with --sheet")
    ((sheet, header),) = fitting
    if len(sheets) > 1:
        log.info("reading the sheet %s", shown(sheet.name))
    used = {plain_name(each) for choices in needed for each in choices}
    columns = headers.column_names(header, source.name, needed)
    return partial(_records, sheet, header, columns, used or {*FIELDS, *PROMPT_COLUMNS})


def _sheets(source: Source, name: str | None) -> list[_Sheet]:
    with source.binary() as file:
        content = file.read()
    try:
        surveys = survey_sheets(content, name)
        for each, survey in surveys.items():
            if stray := survey.stray_cells():
                raise SetupError(
                    f"sheet {shown(each)} of {source.name} is nearly empty, but reaches as far as "
                    f"{' and '.join(stray)}; delete what lies that far from the table"
                )
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        if name is not None and name not in book.sheet_names:
            names = listed(book.sheet_names)
            raise SetupError(f"{source.name} has no sheet {shown(name)}, only {names}")
        visible = [
            sheet.name
            for sheet in book.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        ]
        return [
            _Sheet(book, each, surveys.get(each) or Survey())
            for each in (visible if name is None else [name])
        ]
    except _DAMAGE as error:
        raise SetupError(
            f"{source.name} cannot be read as a workbook ({error}). If it is a ZIP archive, unpack "
            "it; if it has a password, save it without"
        ) from None


def _given_header(first: Header, names: list[str]) -> Header | None:
    width = len(first.cells)
    if width < len(names) or any(cell.strip() for cell in first.cells[len(names) :]):
        return None
    return Header(first.line - (not headers.repeats(first.cells[: len(names)], names)), names)


def _records(sheet: _Sheet, header: Header, names: list[str], used: set[str]) -> Iterator[Record]:
    """A cell without a value fails its row if its column is `used`, and else is what it shows."""
    ours = is_output(names)
    for number, row in _below(sheet, header, used):
        if not row:
            yield Record(number, {}, unit="row", blank=True)
            continue
        values: dict[str, Any] = {}
        problem = None
        for at, (name, cell) in enumerate(zip_longest(names, row, fillvalue="")):
            if isinstance(cell, Valueless) and plain_name(name) in used:
                where = cell_name((number - 1, sheet.left + at))
                problem = problem or InvalidRequest(f"cell {where} {cell.cause}", Code.MALFORMED)
            value = _value(cell, keep_line_ends=ours)
            if ours and (begun := continued(name)) in values:
                if value is not None:
                    values[begun] = cell_text(values[begun]) + cell_text(value)
            elif name or value is not None:
                values[name or f"column_{at + 1}"] = value
        yield Record(number, values, problem, cells=True, unit="row")


def _below(sheet: _Sheet, header: Header, used: set[str]) -> Iterator[tuple[int, list[Any]]]:
    """The rows below the header. A merged cell's value is in each named column that it covers."""
    # The name of a column may be more than one row high.
    cells = enumerate(header.cells, sheet.left)
    names = {(header.line - 1, at) for at, name in cells if plain_name(name) in used}
    top = max((end[0] + 1 for start, end in sheet.merged if start in names), default=header.line)
    named = [at for at, name in enumerate(header.cells) if name.strip()]
    waiting = [area for area in reversed(sheet.merged) if area[0][0] >= top]
    covering: dict[int, tuple[int, Any]] = {}  # for a column, the last row and the value
    for number, row in islice(sheet.rows(), top, None):
        while waiting and waiting[-1][0][0] < number:
            (_, first), (bottom, last) = waiting.pop()
            first, last = first - sheet.left, last - sheet.left
            if 0 <= first < len(row):
                covering |= {at: (bottom + 1, row[first]) for at in named if first <= at <= last}
        for at, (until, value) in covering.items():
            if number <= until and at < len(row):
                row[at] = value
        yield number, row


def _value(cell: Any, keep_line_ends: bool = False) -> Any:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53:
        return int(cell)  # a workbook has only one kind of number
    if isinstance(cell, str):
        return (cell if keep_line_ends else cell.replace("\r\n", "\n")) or None
    return cell.shown if isinstance(cell, Valueless) else cell
