"""What every reader gives: records, each with the line on which it starts."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from blockq.protocol import limits
from blockq.protocol.errors import Code, InvalidRequest

RECORD_CHARACTERS = 2 * limits.REQUEST_BYTES  # leaves room for other columns, and for escapes
_UNDECODED = re.compile("[\udc80-\udcff]")
FENCE = "```"  # comes along when a file is copied from a chat or a README

# For each place in a template, the names of the columns that could fill it.
Needed = Sequence[Sequence[str]]


class Record(NamedTuple):
    line: int
    values: dict[str, Any]
    problem: InvalidRequest | None = None
    cells: bool = False  # whether text has yet to get its type, and an empty cell is empty text
    typed: bool = False  # whether a gap may be NaN, and each object has the keys of all the others
    unit: str = "line"  # what `line` counts; among several files, it also names the file
    blank: int = 0  # it only holds the places of so many rows

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"


Reader = Callable[[], Iterable[Record]]  # each call gives a file's records from its start


class TextLine(NamedTuple):
    number: int
    text: str
    problem: InvalidRequest | None = None


def lines(file: IO[str]) -> Iterator[TextLine]:
    """Only \\n, \\r and \\r\\n end a line. Memory stays bounded however long one is."""
    number = 0
    while text := file.readline(RECORD_CHARACTERS):
        number += 1
        if len(text) == RECORD_CHARACTERS and text[-1] not in "\r\n":
            while text and text[-1] not in "\r\n":
                text = file.readline(RECORD_CHARACTERS)
            message = f"the line is over the limit of {RECORD_CHARACTERS} characters"
            yield TextLine(number, "\n", InvalidRequest(message, Code.TOO_LARGE))
        elif text.isascii():
            yield TextLine(number, text)
        else:
            # Files that were joined with `cat` have a byte-order mark at each seam.
            yield TextLine(number, text.removeprefix("\ufeff"), undecodable(text))


def undecodable(text: str) -> InvalidRequest | None:
    if not _UNDECODED.search(text):
        return None
    message = "it holds bytes that are not valid in the file's encoding; see --encoding"
    return InvalidRequest(message, Code.MALFORMED)


def blanks_failed(records: Iterable[Record]) -> Iterator[Record]:
    """With an error row for each blank one that has a row after it."""
    first = count = 0
    for record in records:
        if record.blank:
            first, count = first or record.line, count + record.blank
            continue
        for line in range(first, first + count):
            problem = InvalidRequest("the row is blank", Code.EMPTY_PROMPT)
            yield Record(line, {}, problem, unit=record.unit)
        first = count = 0
        yield record
