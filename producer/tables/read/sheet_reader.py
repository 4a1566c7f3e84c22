"""A sheet of a workbook: which one has the rows, and what its cells mean. They keep their types."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

from blockq.producer.tables.cells import cell_text
from blockq.producer.tables.prompts.fields import PROMPT_COLUMNS, plain_name
from blockq.producer.tables.read import headers
from blockq.producer.tables.read.bounds import VALUE_BYTES, Expansion, mebibytes
from blockq.producer.tables.read.headers import Header
from blockq.producer.tables.read.records import Needed, Reader, Record
from blockq.producer.tables.read.source import Source
from blockq.producer.tables.read.workbook.loading import explained, sheets
from blockq.producer.tables.read.workbook.sheet import Cells, Row, Sheet, Valueless, cell_name
from blockq.producer.tables.spreadsheets import continued, is_output
from blockq.protocol.errors import Code, InvalidRequest, SetupError, listed, shown
from blockq.protocol.fields import FIELDS
from blockq.settings.commands import InputSettings

log = logging.getLogger(__name__)

_NAME_CHARACTERS = 1000  # of a column
_STRAY_GAP = 10  # columns between a table and what is no part of it


def open_reader(source: Source, settings: InputSettings, needed: Needed) -> Reader:
    """Of the sheet that --sheet names, or else of the only one that has the columns."""
    given = headers.given_names(settings)
    offered = sheets(source, settings.sheet, all_rows=not settings.limit)
    with explained(source.name):
        sheet, header = _choose(offered, source.name, given, needed)
    _check(sheet, source.name)
    names = headers.column_names(header, source.name, needed)
    used = {plain_name(each) for choices in needed for each in choices}
    named = {at: name for at, name in enumerate(names, sheet.columns.start) if name}
    return _Table(source, sheet, header.line, named, used or {*FIELDS, *PROMPT_COLUMNS}).records


def _choose(
    offered: list[Sheet], name: str, given: list[str], needed: Needed
) -> tuple[Sheet, Header]:
    """A sheet that is damaged or too large matters only if it is the one, or if none is."""
    filled = [(sheet, rows) for sheet in offered if (rows := _candidates(sheet))]
    found = [
        (
            sheet,
            _given_header(rows[0], sheet, given) if given else headers.find_header(rows, needed),
        )
        for sheet, rows in filled
    ]
    fitting = [(sheet, header) for sheet, header in found if header]
    if not fitting:
        for sheet in offered:
            _check(sheet, name)
        if not filled:
            raise SetupError(f"{name} holds no rows")
        sheet, rows = filled[0]
        where = f"sheet {shown(sheet.name)} of {name}"
        if given:
            raise headers.misfit(where, given, f"row {rows[0].line}", len(sheet.columns))
        raise headers.no_header(where, rows, needed, unit="row")
    if len(fitting) > 1:
        names = listed([sheet.name for sheet, _ in fitting])
        raise SetupError(f"{name} has rows in the sheets {names}; choose one with --sheet")
    if len(filled) + sum(bool(sheet.refusal) for sheet in offered if not sheet.columns) > 1:
        log.info("reading the sheet %s", shown(fitting[0][0].name))
    return fitting[0]


def _candidates(sheet: Sheet) -> list[Header]:
    found, left = [], sheet.columns.start
    for number, cells in islice(sheet.rows(), headers.HEADER_LINES):
        texts = [""] * (max(cells) + 1 - left)
        for at, cell in cells.items():
            texts[at - left] = cell_text(_value(cell))[:_NAME_CHARACTERS]
        found.append(Header(number + 1, texts))
    return found


def _given_header(first: Header, sheet: Sheet, names: list[str]) -> Header | None:
    if len(sheet.columns) < len(names) or any(cell.strip() for cell in first.cells[len(names) :]):
        return None
    return Header(first.line - (not headers.repeats(first.cells[: len(names)], names)), names)


def _check(sheet: Sheet, name: str) -> None:
    if sheet.refusal:
        raise SetupError(f"sheet {shown(sheet.name)} of {name} {sheet.refusal}")


class _Table:
    """The rows below a header. A cell without a value fails its row if its column is `used`."""

    def __init__(
        self, source: Source, sheet: Sheet, line: int, names: dict[int, str], used: set[str]
    ) -> None:
        self._source, self._sheet, self._names = source, sheet, names
        self._used = {at for at, name in names.items() if plain_name(name) in used}
        self._ours = is_output(names.values())
        self._near = range(
            min(names, default=0) - _STRAY_GAP, max(names, default=0) + _STRAY_GAP + 1
        )
        self._warned = False
        # The name of a column may be more than one row high.
        heads = {(line - 1, at) for at in self._used}
        self._top = max((end[0] + 1 for start, end in sheet.merged if start in heads), default=line)

    def records(self) -> Iterator[Record]:
        expansion, last = Expansion(self._source.name, self._source.size), self._top
        for row, cells in self._rows():
            if self._names.keys().isdisjoint(cells) and self._is_stray(row, cells):
                continue
            if row > last:
                yield Record(last + 1, {}, unit="row", blank=row - last)
            last = row + 1
            texts = [len(cell) for cell in cells.values() if type(cell) is str]
            expansion.add(size := sum(texts) + VALUE_BYTES * max(len(cells), len(self._names)))
            if size > expansion.row_bytes:
                message = f"the row is over the limit of {mebibytes(expansion.row_bytes)}"
                yield Record(last, {}, InvalidRequest(message, Code.TOO_LARGE), unit="row")
            else:
                yield self._record(row, cells)

    def _record(self, row: int, cells: Cells) -> Record:
        values: dict[str, Any] = {}
        problem, names = None, self._names
        for at in names if cells.keys() <= names.keys() else sorted({*names, *cells}):
            cell = cells.get(at)
            if type(cell) is str and at in names and not (self._ours or "\r" in cell):
                values[names[at]] = cell  # the quick way, for most cells
                continue
            if isinstance(cell, Valueless) and at in self._used:
                cause = f"cell {cell_name((row, at))} {cell.cause}"
                problem = problem or InvalidRequest(cause, Code.MALFORMED)
            value = _value(cell, keep_line_ends=self._ours)
            name = names.get(at) or f"column_{at + 1 - self._sheet.columns.start}"
            if self._ours and (begun := continued(name)) in values:
                if value is not None:
                    values[begun] = cell_text(values[begun]) + cell_text(value)
            else:
                values[name] = value
        return Record(row + 1, values, problem, cells=True, unit="row")

    def _rows(self) -> Iterator[Row]:
        """A merged cell's value is in each named column that it covers, but not in a blank row."""
        waiting = sorted((a for a in self._sheet.merged if a[0][0] >= self._top), reverse=True)
        covering: dict[int, tuple[int, Any]] = {}  # for a column, the last row and the value
        with explained(self._source.name):
            for row, cells in self._sheet.rows():
                while waiting and waiting[-1][0][0] <= row:
                    (top, first), (bottom, last) = waiting.pop()
                    if top == row and first in cells:
                        covered = (at for at in self._names if first <= at <= last)
                        covering |= dict.fromkeys(covered, (bottom, cells[first]))
                if covering:
                    covering = {at: each for at, each in covering.items() if row <= each[0]}
                    cells = cells | {at: value for at, (_, value) in covering.items()}
                if row >= self._top:
                    yield row, cells

    def _is_stray(self, row: int, cells: Cells) -> bool:
        """Whether all that a row holds is far to the side of the table."""
        if any(at in self._near for at in cells):
            return False
        if not self._warned:
            self._warned = True
            log.warning(
                "%s: leaving out cell %s, and any other row that has only cells far from the table",
                *(self._source.name, cell_name((row, min(cells)))),
            )
        return True


def _value(cell: Any, keep_line_ends: bool = False) -> Any:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53:
        return int(cell)  # a workbook has only one kind of number
    if isinstance(cell, str):
        return cell if keep_line_ends or "\r" not in cell else cell.replace("\r\n", "\n")
    return cell.shown if isinstance(cell, Valueless) else cell
