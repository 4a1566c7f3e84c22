"""CSV and TSV: finds the delimiter and what the quotes mean, and goes on after a broken row."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import IO

from blockq.producer.tables.read.bounds import COLUMNS
from blockq.producer.tables.read.headers import HEADER_LINES, Header, misfit, repeats
from blockq.producer.tables.read.records import FENCE, RECORD_CHARACTERS, Record, TextLine, lines
from blockq.producer.tables.spreadsheets import is_output, unguard
from blockq.protocol.errors import Code, InvalidRequest, SetupError

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, whose commas are text
_HINT = re.compile(r'"?sep=([^"])"?\W*$', re.MULTILINE)  # Excel's own
_MOST_LINES = 500_000  # of one record
_MOST_CELLS = 4_000_000  # in one record, quoted or not: a cell may hold a long list of token ids


class _TooManyCells(Exception):
    pass


def quotes_are_text(file: IO[str], header: Header, name: str) -> bool:
    """Some programs put quotes around cells in a TSV file, and others write all text as it is.

    Read in the first way, a quote that opens one row's text would join it with the rows below.
    """
    quoting = plain = False
    joined = ""
    for cells, taken in _split(file, header):
        raw = "".join(line.text for line in taken)
        if cells is None:
            plain = True
        elif '"' not in raw:
            continue
        elif len(taken) > 1 and '""' not in raw and _are_rows(taken, cells, header):
            joined = joined or f"lines {taken[0].number} to {taken[-1].number}"
        elif any('"' in cell and cell.replace('"', '""') + '"' not in raw for cell in cells):
            plain = True
        else:
            quoting = quoting or len(taken) > 1 or any('"' in c or "\t" in c for c in cells)
    if quoting != plain:
        return plain and not header.quoted
    if joined and not header.quoted:
        raise SetupError(
            f"{name}, {joined}: these are one row if their quotes enclose a cell, and several if "
            "the quotes are text. Give --quotes cells or --quotes text"
        )
    return False


def _are_rows(taken: list[TextLine], cells: list[str], header: Header) -> bool:
    """Whether the lines of one record would make rows as well."""
    tabs = len(header.cells) - 1
    texts = [line.text for line in taken if line.text.strip()]
    whole = sum(text.count("\t") == tabs and not text.startswith("\t") for text in texts)
    swallowed = not tabs or any("\t" in cell and "\n" in cell for cell in cells)
    return swallowed and 2 * whole > len(texts)


def _split(
    file: IO[str], header: Header, quotes: bool = True
) -> Iterator[tuple[list[str] | None, list[TextLine]]]:
    """The cells of each record, with its lines. None stands for a line with a stray quote."""
    csv.field_size_limit(RECORD_CHARACTERS)
    feed = _Feed(islice(lines(file), header.line, None), header.delimiter)
    reader = csv.reader(
        feed,
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
    )
    while True:
        feed.start_record()
        try:
            yield next(reader), feed.taken
        except StopIteration:
            return
        except _TooManyCells:
            feed.give_back()
            message = f"the row has {header.delimiter!r} over {_MOST_CELLS:,} times"
            yield (
                [],
                [feed.taken[0]._replace(text="", problem=InvalidRequest(message, Code.TOO_LARGE))],
            )
        except csv.Error:
            feed.give_back()  # an open quote has swallowed the lines after it, which may be good
            yield None, feed.taken


def read_table(file: IO[str], header: Header, names: list[str], quotes: bool) -> Iterator[Record]:
    """`quotes` says whether they enclose cells."""
    if guarded := is_output(names):
        names = list(map(unguard, names))
    for cells, taken in _split(file, header, quotes):
        problem = None
        if cells is None:
            cells = taken[0].text.rstrip("\r\n").split(header.delimiter)
            if header.delimiter not in ("\t", _NO_DELIMITER):  # in these, quotes may be plain text
                message = "a quote is not closed, or stands in a quoted cell without being doubled"
                cells, problem = [], InvalidRequest(message, Code.MALFORMED)
        problem = problem or next((line.problem for line in taken if line.problem), None)
        if not problem and cells == [FENCE]:
            continue
        if not problem and not any(cell.strip() for cell in cells):
            yield Record(taken[0].number, {}, blank=1)
            continue
        if guarded:
            cells = list(map(unguard, cells))
        if not problem and any(cell.strip() for cell in cells[len(names) :]):
            message = (
                f"the row has {len(cells)} cells and the header {len(names)}; "
                f"put quotes around a cell that holds {header.delimiter!r}"
            )
            problem = InvalidRequest(message, Code.MALFORMED)
        cells += [""] * (len(names) - len(cells))
        values = {
            name or f"column_{number}": cell
            for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1)
            if name or cell
        }
        yield Record(taken[0].number, values, problem, cells=True)


class _Feed:
    """Lines for the csv module, with a note of those that the current row has taken."""

    def __init__(self, source: Iterator[TextLine], delimiter: str) -> None:
        self.taken: list[TextLine] = []
        self._source, self._delimiter = source, delimiter
        self._returned: deque[TextLine] = deque()
        self._characters = self._cells = 0

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        self.taken.append(self._returned.popleft() if self._returned else next(self._source))
        text = self.taken[-1].text
        self._characters += len(text)
        if self._characters > COLUMNS:
            self._check(text)
        return text

    def start_record(self) -> None:
        self.taken.clear()
        self._characters = self._cells = 0

    def _check(self, text: str) -> None:
        """Before the csv module makes a string of each cell."""
        if self._characters > RECORD_CHARACTERS or len(self.taken) > _MOST_LINES:
            raise csv.Error  # only an open quote goes on so far
        self._cells += text.count(self._delimiter)
        if self._cells > _MOST_CELLS:
            raise _TooManyCells

    def give_back(self) -> None:
        self._returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def candidates(sample: str, delimiters: str) -> Iterator[Header]:
    csv.field_size_limit(RECORD_CHARACTERS)
    texts = sample.split("\n")[:HEADER_LINES]
    for at, text in enumerate(texts):
        if declared := _HINT.match(text):
            delimiters = declared[1]
        elif text.strip():
            splits = [_candidate(texts, at, sign) for sign in delimiters]
            if all(len(header.cells) == 1 for header in splits):
                yield replace(splits[0], delimiter=_NO_DELIMITER)
            yield from (header for header in splits if header.cells[1:])


def _candidate(texts: list[str], at: int, delimiter: str) -> Header:
    """A name in quotes may go on in the next lines, as when a spreadsheet has wrapped it."""
    reader = csv.reader((text + "\n" for text in texts[at:]), delimiter=delimiter, strict=True)
    try:
        cells, line = next(reader), at + reader.line_num
    except csv.Error:
        cells, line = next(csv.reader([texts[at]], delimiter=delimiter)), at + 1
    return Header(line, cells, delimiter, quoted=texts[at].startswith('"'))


def given_header(sample: str, delimiters: str, names: list[str], name: str) -> Header:
    """For `--header`. The delimiter is the one that gives most lines as many cells as names."""
    found = list(candidates(sample, delimiters))
    if not found:
        raise SetupError(f"{name} holds no rows")
    first = [line for line in found if line.start == found[0].start]
    if named := [line for line in first if repeats(line.cells, names)]:
        return named[0]
    above = int(bool(_HINT.match(sample)))
    if len(names) == 1 and len(delimiters) > 1:
        return Header(above, names, _NO_DELIMITER)
    if not (fitting := [line for line in found if len(line.cells) == len(names)]):
        raise misfit(name, names, f"line {first[0].start}", max(len(line.cells) for line in first))
    votes = Counter(line.delimiter for line in fitting)
    # A comma is the likeliest to be part of a sentence, and a tab the least.
    best = max(fitting, key=lambda line: (votes[line.delimiter], ",;|\t".find(line.delimiter)))
    return Header(above, best.cells, best.delimiter)
