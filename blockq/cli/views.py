"""Tables for people to read. Users' text in them is never markup, and never drives a terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from blockq.cli.logs import escaped
from blockq.cli.output import print_text

_PIPE_WIDTH = 1000  # so that `grep` finds each sentence on one line


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A column is `<` or `>`, for its alignment, and then its heading."""
    headed = any(column[1:] for column in columns)
    made = Table(box=None, pad_edge=False, show_header=headed, header_style="bold")
    for column in columns:
        made.add_column(
            column[1:], justify="right" if column[0] == ">" else "left", overflow="fold"
        )
    for row in rows:
        made.add_row(*(Text(escaped(cell)) for cell in row))
    return made


def print_view(view: RenderableType, end_in_a_pipe: str = "\n") -> None:
    console = Console(highlight=False)
    if console.is_terminal:
        console.print(view)
    else:
        lines = Console(width=_PIPE_WIDTH).render_lines(view, pad=False)
        plain = ("".join(part.text for part in line).rstrip() for line in lines)
        print_text("\n".join(plain), end_in_a_pipe)
