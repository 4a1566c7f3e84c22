"""A sheet, whichever library reads it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from heapq import merge
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

Place = tuple[int, int]  # a row and a column, counted from 0
Cells = dict[int, Any]  # those that hold something, by their column
Row = tuple[int, Cells]

_SAMPLE_ROWS = 1000


class Valueless(NamedTuple):
    shown: str  # such as `#DIV/0!` or `=A1+1`
    cause: str


@dataclass
class Sheet:
    """One with a `refusal` gives at most its first rows, which tell whether it is wanted."""

    name: str
    read: Callable[[], Iterator[Row]] = lambda: iter(())
    merged: list[tuple[Place, Place]] = field(default_factory=list)
    valueless: dict[int, Cells] = field(default_factory=dict)  # they replace what `read` gives
    refusal: str = ""  # it goes on from the sheet's name

    def rows(self) -> Iterator[Row]:
        """Those that are not blank."""
        rows = self.read()
        if self.valueless:
            both = groupby(merge(rows, self.valueless.items(), key=itemgetter(0)), itemgetter(0))
            rows = ((n, {at: c for _, cs in same for at, c in cs.items()}) for n, same in both)
        for row in rows:
            for cell in row[1].values():
                if not (isinstance(cell, str) and cell.isspace()):
                    yield row
                    break

    @cached_property
    def columns(self) -> range:
        """Those that its first rows reach."""
        ends = [end(cells) for _, cells in islice(self.rows(), _SAMPLE_ROWS) for end in (min, max)]
        return range(min(ends, default=0), max(ends, default=-1) + 1)


def error_cell(error: str) -> Valueless:
    shown = error or "an error"
    return Valueless(shown, f"holds {shown}")


def cell_name(place: Place) -> str:
    letters, number = "", place[1] + 1
    while number:
        number, last = divmod(number - 1, 26)
        letters = chr(ord("A") + last) + letters
    return f"{letters}{place[0] + 1}"
