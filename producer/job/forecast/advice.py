"""Finds a template with the same words, whose prompts share longer starts."""

from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress

from blockq.producer.job.scratch import Scratch
from blockq.producer.tables.prompts.rows import Row
from blockq.producer.tables.prompts.template import Template
from blockq.protocol import codec
from blockq.protocol.errors import InvalidRequest

_SCHEMA = "CREATE TABLE seen (name TEXT, value TEXT, PRIMARY KEY (name, value)) WITHOUT ROWID;"


def most_repeated(template: Template, rows: Iterable[Row]) -> str:
    """The column with the most text that an earlier row has too. In a tie, the earliest."""
    alone = {column: Template(f"{{{column}}}") for column in template.columns}
    repeated = Counter[str]()
    with closing(Scratch(_SCHEMA)) as seen:
        for row in rows:
            for column, only in alone.items():
                with suppress(InvalidRequest):  # the row lacks it
                    text = only.fill(row.columns)
                    value = codec.digest(text.encode(errors="replace"))
                    if not seen.run("INSERT OR IGNORE INTO seen VALUES (?, ?)", column, value):
                        repeated[column] += len(text)
    return max(map(str, alone), key=repeated.__getitem__)


def moved_first(template: Template, column: str) -> str:
    """The column goes before all others, with the words that lead up to it on its line."""
    text = template.text
    spans = {name: _span(text, name) for name in template.columns}
    start, end = spans[column]
    line_start, line_end = text.rfind("\n", 0, start) + 1, (text + "\n").index("\n", end)
    begin = max([line_start, *(stop for _, stop in spans.values() if stop <= start)])
    if begin == line_start and not any(end <= at < line_end for at, _ in spans.values()):
        begin, end = max(begin - 1, 0), line_end  # the whole line, with the line end before it
    first_line = text.rfind("\n", 0, min(spans.values())[0]) + 1
    return f"{text[:first_line]}{text[begin:end].strip()}\n{text[first_line:begin]}{text[end:]}"


def _span(text: str, column: str) -> tuple[int, int]:
    start = text.index(f"{{{column}}}")
    return start, start + len(column) + 2
