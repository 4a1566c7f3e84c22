"""Which line of a CSV file, or row of a sheet, names the columns."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from blockq.producer.tables.prompts.fields import kind_asked, plain_name
from blockq.producer.tables.read.bounds import check_width
from blockq.producer.tables.read.records import Needed
from blockq.protocol.errors import SetupError, listed, shown
from blockq.protocol.fields import FIELDS, PROMPT_FIELDS, applies
from blockq.protocol.request import closest_field
from blockq.settings.commands import InputSettings

HEADER_LINES = 50  # the header is one of the first so many
_NAME = re.compile(r"[\w#%()/. -]{1,30}(?<!\.)")  # what a column is usually called
_HEADLESS = "If it has no header, name its columns with --header A,B"


@dataclass(frozen=True, slots=True)
class Header:
    line: int  # the rows start below it
    cells: list[str]
    delimiter: str = ""
    quoted: bool = False  # whether the line starts with a quote

    @property
    def start(self) -> int:
        """In a text file, its first line."""
        return self.line - sum(cell.count("\n") for cell in self.cells)

    @property
    def padded(self) -> bool:
        """Whether a space follows each delimiter."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    @property
    def names(self) -> set[str]:
        return {plain_name(cell.strip(' "')) for cell in self.cells}


def split_names(text: str | None) -> list[str]:
    """Of an option such as `--header A,B`."""
    (cells,) = csv.reader([(text or "").replace("\n", ",")], skipinitialspace=True)
    return [name.strip() for name in cells if name.strip()]


def given_names(settings: InputSettings) -> list[str]:
    names = split_names(settings.header)
    if settings.header is not None and not 0 < len(names) == len(set(map(plain_name, names))):
        raise SetupError(f"--header needs a name for each column, as A,B, not {settings.header!r}")
    return names


def repeats(cells: Sequence[object], names: Sequence[str]) -> bool:
    """Whether a first row is a header after all, with the names that `--header` gives."""
    return [plain_name(str(cell)) for cell in cells] == list(map(plain_name, names))


def misfit(name: str, names: Sequence[str], place: str, width: int) -> SetupError:
    cells = f"{width} cell{'s' * (width != 1)}"
    return SetupError(f"--header names {listed(names)}, but {place} of {name} has {cells}")


def find_header(candidates: Iterable[Header], needed: Needed) -> Header | None:
    """The line that names all of the columns that are needed, or with none, a prompt."""
    places = [set(map(plain_name, choices)) for choices in needed]
    known = set(FIELDS).union(*places)
    best, most = None, 0
    for header in candidates:
        names = header.names
        fits = all(names & choices for choices in places) if places else kind_asked(names)
        if fits and len(names & known) > most:
            best, most = header, len(names & known)
    return best


def no_header(
    name: str, candidates: Iterable[Header], needed: Needed, unit: str = "line"
) -> SetupError:
    header = _likeliest_header(candidates)
    if header is None:
        return SetupError(f"{name} holds no rows")
    found = f"{unit} {header.line} has {listed(header.cells)}"
    if needed:
        wanted = listed([choices[0] for choices in needed])
        return SetupError(
            f"{name} lacks a column of --template, which needs {wanted}: {found}. {_HEADLESS}"
        )
    for cell in header.cells:
        if (meant := closest_field(cell)) in PROMPT_FIELDS:
            return SetupError(f"{name}: {found}; did you mean {meant!r} for {shown(cell)}?")
    whole = ", or take whole lines with --input-format text" if unit == "line" else ""
    return SetupError(
        f"{name} has no 'prompt' column: {found}. Name a column with "
        f"--template '{{COLUMN}}'{whole}. {_HEADLESS}"
    )


def _likeliest_header(candidates: Iterable[Header]) -> Header | None:
    """The first line, unless it is a title above a line of names."""
    widest: dict[int, Header] = {}
    for header in candidates:
        if header.line not in widest or len(header.cells) > len(widest[header.line].cells):
            widest[header.line] = header
    if not widest:
        return None
    first, *others = widest.values()
    for header in others[:4] if sum(map(bool, first.cells)) < 2 else ():
        # Right below a single column's name, a comma and a space are part of a sentence.
        sentence = header.padded and header.line == first.line + 1
        if header.cells[1:] and all(map(_NAME.fullmatch, header.cells)) and not sentence:
            return header
    return first


def column_names(header: Header, name: str, needed: Needed) -> list[str]:
    check_width(name, len(header.cells))
    kind = kind_asked(header.names) or "generate"
    meaningful = {field for field in FIELDS if applies(field, kind)}
    meaningful |= {plain_name(column) for choices in needed for column in choices}
    cells = header.cells
    if header.padded:
        cells = [cell.strip().strip('"') for cell in cells]
    names: dict[str, str] = {}
    for number, cell in enumerate(map(str.strip, cells), 1):
        if plain_name(cell) in names and plain_name(cell) in meaningful:
            raise SetupError(f"{name}, line {header.line}: two columns are named {shown(cell)}")
        if cell and plain_name(cell) in names:
            cell = f"{cell}_{number}"
        names[plain_name(cell) or f"\n{number}"] = cell
    return list(names.values())
