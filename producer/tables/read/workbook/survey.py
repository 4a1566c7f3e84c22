"""What calamine does not tell of a workbook, read from its XML before calamine loads it.

It gives an empty cell for a formula without a value, knows neither errors nor merged cells in ods,
and takes memory for every empty cell up to the last one that holds something.
"""

import posixpath
from dataclasses import dataclass
from functools import lru_cache
from xml.parsers.expat import ExpatError

from blockq.producer.tables.read.bounds import Expansion, mebibytes
from blockq.producer.tables.read.workbook.archive import Archive, Attributes, TooLarge
from blockq.producer.tables.read.workbook.shared_texts import long_texts, repeats_past
from blockq.producer.tables.read.workbook.sheet import (
    Place,
    Sheet,
    Valueless,
    cell_name,
    error_cell,
)

_ROWS, _COLUMNS = 1 << 24, 1 << 14  # the most that any spreadsheet program has
_CELL_BYTES = 32  # that calamine takes, even for an empty one
_NOTE_BYTES = 400  # that a merged cell or one without a value takes here
_UNCALCULATED = (
    "holds a formula that was saved without its value; "
    "open the workbook in a spreadsheet program, and save it again"
)


@dataclass(slots=True)
class Survey:
    """Of one sheet, which may take `most_bytes`."""

    sheet: Sheet
    most_bytes: int
    only_repeats: bool = False  # if it is refused, its first rows can still be read
    notes: int = 0
    text_bytes: int = 0  # known only in ods
    lowest: Place = (0, 0)
    rightmost: Place = (0, 0)

    @property
    def loaded_bytes(self) -> int:
        """The least that calamine will take."""
        return _CELL_BYTES * (self.lowest[0] + 1) * (self.rightmost[1] + 1) + self.text_bytes

    def note(self, place: Place) -> None:
        if place[0] >= self.lowest[0]:
            self.lowest = place
        if place[1] >= self.rightmost[1]:
            self.rightmost = place

    def note_valueless(self, place: Place, cell: Valueless) -> None:
        if self._has_room():
            self.sheet.valueless.setdefault(place[0], {})[place[1]] = cell

    def note_merged(self, first: Place, last: Place) -> None:
        if self._has_room():
            self.sheet.merged.append((first, last))

    def refuse_for_size(self) -> None:
        ends = " and ".join(map(cell_name, dict.fromkeys((self.lowest, self.rightmost))))
        cause = (
            "repeats long texts"
            if 2 * self.text_bytes > self.loaded_bytes
            else f"reaches as far as {ends}"
        )
        self.sheet.refusal = self.sheet.refusal or (
            f"{cause}, and would take more than the limit of {mebibytes(self.most_bytes)} for a "
            "file of its size: delete what is no part of the table, or save it as xlsx"
        )

    def _has_room(self) -> bool:
        self.notes += 1
        if self.notes > (most := self.most_bytes // _NOTE_BYTES):
            self.sheet.refusal = f"has over {most:,} merged cells or formulas without a value"
        return self.notes <= most


def survey_xlsx(
    archive: Archive, wanted: str | None, most_bytes: int, expansion: Expansion | None
) -> dict[str, Survey]:
    """Of the `wanted` sheet or of all that are visible, by name.

    `expansion` bounds each, if all of its rows are to be read.
    """
    tags: list[tuple[str, Attributes]] = []

    def note(tag: str, attributes: Attributes) -> None:
        if _local(tag) in ("sheet", "calcPr", "Relationship"):
            tags.append((_local(tag), attributes))

    if "_rels/.rels" in archive:
        archive.parse("_rels/.rels", note)
    mains = (found["Target"] for _, found in tags if found.get("Type", "").endswith("Document"))
    folder, name = posixpath.split(next(mains, "xl/workbook.xml").lstrip("/"))
    for part in (name, f"_rels/{name}.rels"):
        if posixpath.join(folder, part) in archive:
            archive.parse(posixpath.join(folder, part), note)
    targets = {found["Id"]: found["Target"] for tag, found in tags if tag == "Relationship"}
    uncalculated = any(found.get("fullCalcOnLoad") in ("1", "true") for _, found in tags)
    surveys, lengths = {}, long_texts(archive) if expansion else {}
    for tag, found in tags:
        visible = found.get("state", "visible") == "visible"
        if tag == "sheet" and (visible if wanted is None else found["name"] == wanted):
            target = targets.get({_local(key): found[key] for key in found}.get("id", ""), "")
            path = posixpath.normpath(posixpath.join("/", folder, target))[1:]
            if (part := path if path in archive else target) in archive:
                survey = surveys[found["name"]] = Survey(Sheet(found["name"]), most_bytes)
                cells = _XlsxSheet(survey, uncalculated)
                try:
                    if expansion and repeats_past(archive, part, lengths, expansion.most):
                        survey.sheet.refusal, survey.only_repeats = expansion.refusal, True
                    else:
                        archive.parse(part, cells.start, cells.end, cells.characters)
                except TooLarge as error:
                    survey.sheet.refusal = str(error)
                except (ExpatError, ValueError) as error:
                    survey.sheet.refusal = f"is damaged ({error})"
    return surveys


class _XlsxSheet:
    """`uncalculated` is for a workbook that asks to be calculated when it is opened."""

    def __init__(self, survey: Survey, uncalculated: bool) -> None:
        self._survey = survey
        self._text = ""  # its start, since the last start of an element
        self._uncalculated, self._row, self._column, self._type = uncalculated, -1, -1, "n"
        self._parts: dict[str, str] = {}  # of the cell

    def start(self, tag: str, attributes: Attributes) -> None:
        self._text = ""
        if (tag := _local(tag)) == "c":
            self._type, self._parts = attributes.get("t", "n"), {}
            letters = attributes.get("r", "").rstrip("0123456789")
            self._column = _column(letters) if letters else self._column + 1
            if self._column >= _COLUMNS or self._row >= _ROWS:
                raise TooLarge(f"has a cell beyond {cell_name((_ROWS - 1, _COLUMNS - 1))}")
        elif tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 2)) - 1, -1
        elif tag == "mergeCell":
            first, _, last = attributes.get("ref", "").partition(":")
            self._survey.note_merged(_place(first), _place(last or first))

    def characters(self, piece: str) -> None:
        self._text = (self._text + piece)[:8192]  # as long as a formula can be

    def end(self, tag: str) -> None:
        if (tag := _local(tag)) in ("f", "v", "is"):
            self._parts[tag] = self._text
        elif tag == "c" and self._parts:
            place, value = (self._row, self._column), self._parts.get("v")
            self._survey.note(place)
            if "f" in self._parts and "is" not in self._parts and self._stands_in(value):
                self._survey.note_valueless(place, Valueless(f"={self._parts['f']}", _UNCALCULATED))

    def _stands_in(self, value: str | None) -> bool:
        """For a formula's value, openpyxl writes nothing, and XlsxWriter writes 0."""
        if self._type == "str":
            return value is None
        return not value or (value == "0" and self._type == "n" and self._uncalculated)


class OdsSheets:
    """calamine loads every sheet of an ods file, so `cuts` has the rows that it must not see."""

    def __init__(self, archive: Archive, most_bytes: int) -> None:
        self.surveys: dict[str, Survey] = {}
        self.cuts: list[range] = []  # of the bytes of its content
        self._archive, self._survey = archive, Survey(Sheet(""), most_bytes)
        self._row = self._column = self._row_offset = 0
        self._rows = self._cells = 1  # that the present row and cell stand for
        self._blank = True  # the present row, so far
        self._cutting = False  # from `_row_offset` up to the next tag
        archive.parse("content.xml", self._start, self._end, self._characters)

    def _start(self, tag: str, attributes: Attributes) -> None:
        self._end_cut()
        if tag == "table:table":
            name, self._row = attributes.get("table:name", ""), 0
            self._survey = self.surveys[name] = Survey(Sheet(name), self._survey.most_bytes)
        elif tag == "table:table-row":
            self._column, self._rows = 0, int(attributes.get("table:number-rows-repeated", 1))
            self._row_offset, self._blank = self._archive.offset, True
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            columns = int(attributes.get("table:number-columns-repeated", 1))
            self._cells = self._rows * columns
            self._cell(attributes, columns)
            self._column += columns
        elif tag == "text:s":
            self._survey.text_bytes += self._cells * int(attributes.get("text:c", 1))

    def _characters(self, piece: str) -> None:
        self._survey.text_bytes += self._cells * len(piece)
        self._blank = self._blank and not piece.strip()

    def _end(self, tag: str) -> None:
        self._end_cut()
        if tag == "table:table-row":
            self._row, self._cells = self._row + self._rows, 1
            self._cutting = self._survey.loaded_bytes > self._survey.most_bytes
            if self._cutting and not self._blank:
                self._survey.refuse_for_size()

    def _end_cut(self) -> None:
        if self._cutting:
            joins = self.cuts and self.cuts[-1].stop == self._row_offset
            start = self.cuts.pop().start if joins else self._row_offset
            self.cuts.append(range(start, self._archive.offset))
            self._cutting = False

    def _cell(self, attributes: Attributes, columns: int) -> None:
        place, survey = (self._row, self._column), self._survey
        down = int(attributes.get("table:number-rows-spanned", 1)) - 1
        across = int(attributes.get("table:number-columns-spanned", 1)) - 1
        if down or across:
            survey.note_merged(place, (self._row + down, self._column + across))
        if kind := attributes.get("office:value-type"):
            survey.note((self._row + self._rows - 1, self._column + columns - 1))
            self._characters(attributes.get("office:string-value", "" if kind == "string" else "0"))
        if attributes.get("calcext:value-type") == "error":
            survey.note_valueless(place, error_cell("#ERROR!"))


@lru_cache(256)
def _local(tag: str) -> str:
    return tag.rpartition(":")[2]


def _place(name: str) -> Place:
    letters = name.rstrip("0123456789")
    return int(name[len(letters) :]) - 1, _column(letters.replace("$", ""))


@lru_cache(1024)
def _column(letters: str) -> int:
    last = letters.upper()[:-5:-1]  # four are beyond any sheet already
    return sum(26**at * (ord(c) - ord("A") + 1) for at, c in enumerate(last)) - 1
