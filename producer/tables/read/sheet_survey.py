"""What calamine does not tell of a workbook, read from its XML before calamine loads it.

It gives an empty cell for a formula without a value, knows neither errors nor merged cells in ods,
and takes memory for every empty cell up to the last one that holds something.
"""

import io
import posixpath
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple
from xml.parsers import expat

Place = tuple[int, int]  # a row and a column, counted from 0
Attributes = dict[str, str]

_FEW_CELLS, _EMPTY_PER_FILLED = 1_000_000, 50  # a sheet within these loads quickly
_UNCALCULATED = (
    "holds a formula that was saved without its value; "
    "open the workbook in a spreadsheet program, and save it again"
)


class Valueless(NamedTuple):
    shown: str  # such as `#DIV/0!` or `=A1+1`
    cause: str


def error_cell(error: str) -> Valueless:
    shown = error or "an error"
    return Valueless(shown, f"holds {shown}")


@dataclass(slots=True)
class Survey:
    """Of one sheet."""

    valueless: dict[int, dict[int, Valueless]] = field(default_factory=dict)  # by row and column
    is_ods: bool = False
    merged: list[tuple[Place, Place]] = field(default_factory=list)  # only in ods
    filled: int = 0
    lowest: Place = (0, 0)
    rightmost: Place = (0, 0)

    def stray_cells(self) -> list[str]:
        """The outermost cells, if they make the sheet far larger than its content."""
        area = (self.lowest[0] + 1) * (self.rightmost[1] + 1)
        if area <= _FEW_CELLS + _EMPTY_PER_FILLED * self.filled:
            return []
        return list(map(cell_name, dict.fromkeys((self.lowest, self.rightmost))))

    def note(self, place: Place) -> None:
        self.filled += 1
        if place[0] >= self.lowest[0]:
            self.lowest = place
        if place[1] >= self.rightmost[1]:
            self.rightmost = place

    def note_valueless(self, place: Place, cell: Valueless) -> None:
        self.valueless.setdefault(place[0], {})[place[1]] = cell


def survey_sheets(content: bytes, wanted: str | None) -> dict[str, Survey]:
    """The `wanted` sheet or all that may be read, by name. Empty for xls and xlsb."""
    if not content.startswith(b"PK"):
        return {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "content.xml" in archive.namelist():
            sheets = _OdsSheets()
            _parse(archive, "content.xml", sheets.start, sheets.end)
            return sheets.surveys
        return _survey_xlsx(archive, wanted)


def cell_name(place: Place) -> str:
    letters, number = "", place[1] + 1
    while number:
        number, last = divmod(number - 1, 26)
        letters = chr(ord("A") + last) + letters
    return f"{letters}{place[0] + 1}"


def _survey_xlsx(archive: zipfile.ZipFile, wanted: str | None) -> dict[str, Survey]:
    parts = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
    tags: list[tuple[str, Attributes]] = []
    for part in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels"):
        if part in parts:
            _parse(archive, parts[part], lambda tag, found: tags.append((_local(tag), found)))
    targets = {found["Id"]: found["Target"] for tag, found in tags if tag == "Relationship"}
    uncalculated = any(found.get("fullCalcOnLoad") in ("1", "true") for _, found in tags)
    surveys = {}
    for tag, found in tags:
        visible = found.get("state", "visible") == "visible"
        if tag == "sheet" and (visible if wanted is None else found["name"] == wanted):
            target = targets.get({_local(key): found[key] for key in found}.get("id", ""), "")
            path = posixpath.normpath(posixpath.join("/xl", target))[1:].lower()
            if part := parts.get(path) or parts.get(target.lower(), ""):
                sheet = _XlsxSheet(uncalculated)
                _parse(archive, part, sheet.start, sheet.end, sheet.text.append)
                surveys[found["name"]] = sheet.survey
    return surveys


class _XlsxSheet:
    """`uncalculated` is for a workbook that asks to be calculated when it is opened."""

    def __init__(self, uncalculated: bool) -> None:
        self.survey = Survey()
        self.text: list[str] = []  # since the last start of an element
        self._uncalculated, self._row, self._column, self._type = uncalculated, -1, -1, "n"
        self._parts: dict[str, str] = {}  # of the cell

    def start(self, tag: str, attributes: Attributes) -> None:
        self.text.clear()
        if (tag := _local(tag)) == "c":
            self._type, self._parts = attributes.get("t", "n"), {}
            letters = attributes.get("r", "").rstrip("0123456789")
            self._column = _column(letters) if letters else self._column + 1
        elif tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 2)) - 1, -1

    def end(self, tag: str) -> None:
        if (tag := _local(tag)) in ("f", "v", "is"):
            self._parts[tag] = "".join(self.text)
        elif tag == "c" and self._parts:
            place, value = (self._row, self._column), self._parts.get("v")
            self.survey.note(place)
            if "f" in self._parts and "is" not in self._parts and self._stands_in(value):
                self.survey.note_valueless(place, Valueless(f"={self._parts['f']}", _UNCALCULATED))

    def _stands_in(self, value: str | None) -> bool:
        """For a formula's value, openpyxl writes nothing, and XlsxWriter writes 0."""
        if self._type == "str":
            return value is None
        return not value or (value == "0" and self._type == "n" and self._uncalculated)


class _OdsSheets:
    def __init__(self) -> None:
        self.surveys: dict[str, Survey] = {}
        self._survey = Survey()
        self._row = self._column = 0
        self._rows = 1  # that the present row stands for

    def start(self, tag: str, attributes: Attributes) -> None:
        if tag == "table:table":
            self._survey = self.surveys[attributes.get("table:name", "")] = Survey(is_ods=True)
            self._row = 0
        elif tag == "table:table-row":
            self._column, self._rows = 0, int(attributes.get("table:number-rows-repeated", 1))
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            columns = int(attributes.get("table:number-columns-repeated", 1))
            self._cell(attributes, columns)
            self._column += columns

    def end(self, tag: str) -> None:
        if tag == "table:table-row":
            self._row += self._rows

    def _cell(self, attributes: Attributes, columns: int) -> None:
        place, survey = (self._row, self._column), self._survey
        down = int(attributes.get("table:number-rows-spanned", 1)) - 1
        across = int(attributes.get("table:number-columns-spanned", 1)) - 1
        if down or across:
            survey.merged.append((place, (self._row + down, self._column + across)))
        if "office:value-type" in attributes:
            survey.note((self._row + self._rows - 1, self._column + columns - 1))
        if attributes.get("calcext:value-type") == "error":
            survey.note_valueless(place, error_cell("#ERROR!"))


def _parse(
    archive: zipfile.ZipFile,
    part: str,
    start: Callable[[str, Attributes], None],
    end: Callable[[str], None] | None = None,
    text: Callable[[str], None] | None = None,
) -> None:
    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.buffer_text = text, True
    with archive.open(part) as file:
        parser.ParseFile(file)


@lru_cache(256)
def _local(tag: str) -> str:
    return tag.rpartition(":")[2]


@lru_cache(1024)
def _column(letters: str) -> int:
    return sum(26**at * (ord(c) - ord("A") + 1) for at, c in enumerate(letters.upper()[::-1])) - 1
