"""Which reader a file gets. A new input format is a reader, and a case here."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import IO

from blockq.producer.tables.extra import require_extra
from blockq.producer.tables.prompts.fields import plain_name
from blockq.producer.tables.read import csv_reader, headers, json_keys, json_reader
from blockq.producer.tables.read.headers import Header
from blockq.producer.tables.read.records import Needed, Record, read_text
from blockq.producer.tables.read.source import Source
from blockq.producer.tables.spreadsheets import is_output
from blockq.protocol.errors import SetupError
from blockq.protocol.fields import FIELDS
from blockq.settings.commands import InputSettings

log = logging.getLogger(__name__)

Reader = Callable[[], Iterable[Record]]
TextReader = Callable[[IO[str]], Iterator[Record]]

FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "xlsx"),
    ".json": "json",
    ".csv": "csv",
    ".txt": "text",
}
_BINARY = ("parquet", "arrow", "xlsx")
_SAMPLE_CHARACTERS = 100_000
_JSON_ROWS = re.compile(r'\{\s*"|\[\s*(\{|"|\[\s*"|\]\s*$)')
_ARRAY_AMONG_LINES = re.compile(r"\[.*\][ \t]*\n\s*[\[{\"]")


def choose_reader(source: Source, settings: InputSettings, needed: Needed) -> Reader:
    kind = source.binary_format
    given = None if settings.input_format == "auto" else settings.input_format
    # Many programs export a text table under the name of a workbook, so that one may be text.
    named = given or (None if source.suffix == ".xls" else FORMAT_BY_SUFFIX.get(source.suffix))
    if named in _BINARY and source.is_empty:
        raise SetupError(f"{source.name} holds no rows")
    if named in _BINARY and not kind:
        raise SetupError(
            f"{source.name} is not in the format {named}; if it is text, give --input-format"
        )
    if settings.sheet is not None and kind != "xlsx":
        raise SetupError(f"--sheet is for a workbook, which {source.name} is not")
    names = _given_names(settings)
    if kind == "xlsx":
        require_extra("reading a workbook", "python_calamine")
        from blockq.producer.tables.read.sheet_reader import sheet_reader

        return sheet_reader(source, settings.sheet, needed, names)
    if kind and names:
        raise SetupError(f"--header is not for {source.name}, whose columns have names")
    if kind:
        require_extra(f"reading {kind.title()}", "pyarrow")
        from blockq.producer.tables.read.arrow_reader import read_arrow

        return partial(read_arrow, source)
    # A `.txt` file may hold any of the formats.
    kind = given or (None if named == "text" else named)
    return _text_reader(source, settings, kind, needed, names)


def _given_names(settings: InputSettings) -> list[str]:
    names = headers.split_names(settings.header)
    if settings.header is not None and not 0 < len(names) == len(set(map(plain_name, names))):
        raise SetupError(f"--header needs a name for each column, as A,B, not {settings.header!r}")
    return names


def _text_reader(
    source: Source, settings: InputSettings, kind: str | None, needed: Needed, names: list[str]
) -> Reader:
    with source.open() as file:
        sample = file.read(_SAMPLE_CHARACTERS)
    if sample.count("\0") > 8 + len(sample) // 1000 and settings.input_format == "auto":
        raise SetupError(f"{source.name} is not text; if it is, give --encoding and --input-format")
    column = (names or (needed[0] if needed else ["prompt"]))[0]  # for a row that is only text

    start = json_reader.opening(sample)
    if kind in ("json", "jsonl") or (not kind and _JSON_ROWS.match(start)):
        with source.open() as file:
            key = json_keys.find_key(file, source.name, settings.rows_key, needed, bool(names))
        return _json_reader(source, start, key, column, names)
    if settings.rows_key is not None:
        raise SetupError(f"--rows-key is for JSON, which {source.name} is not")
    if kind == "text" and names[1:]:
        raise SetupError("a text file has one column, so --header takes one name")
    if kind == "text":
        return partial(_records, source, partial(read_text, column=column))

    delimiters = _delimiters(settings, source)
    if names and (kind or settings.delimiter or names[1:]):
        if kind == "tsv" and not (settings.delimiter or names[1:]):
            delimiters = "\t"  # so that a second column is not taken for a part of the only one
        given = csv_reader.given_header(sample, delimiters, names, source.name)
        return _table_reader(source, settings, kind, given, names)
    candidates = list(csv_reader.candidates(sample, delimiters))
    header = headers.find_header(candidates, needed)
    is_table = bool(kind or settings.delimiter or needed[1:])
    # Among lines of plain text, one further down may well read "prompt".
    if header and (is_table or header.start == 1 or len(header.names & FIELDS.keys()) > 1):
        if any(line.strip() for line in sample.split("\n")[: header.start - 1]):
            log.info("taking line %d as the header, and skipping those above", header.start)
        names = headers.column_names(header, source.name, needed)
        return _table_reader(source, settings, kind, header, names)
    if is_table:
        raise headers.no_header(source.name, candidates, needed)
    return partial(_records, source, partial(read_text, column=column))


def _json_reader(
    source: Source, start: str, key: str | None, column: str, names: list[str]
) -> Reader:
    array = start.startswith("[") and not _ARRAY_AMONG_LINES.match(start)
    if names[1:] and not re.match(r"\[\s*[\[{]", start):
        array = False  # it is a single row
    read: TextReader = partial(json_reader.read_jsonl, column=column, names=names)
    if array or key is not None or re.match(r'\{[ \t]*\n\s*"', start):
        read = partial(json_reader.read_json, column=column, name=source.name, key=key, names=names)
    if names:
        return lambda: json_reader.without_header(_records(source, read), names)
    first = None  # a single list among objects is only a bad row
    for record in islice(_records(source, read), 3):
        if not isinstance(record.problem, json_reader.Unnamed):
            return partial(_records, source, read)
        first = first or record
    if first:
        raise SetupError(f"{source.name}, {first.place}: {first.problem}")
    return partial(_records, source, read)


def _table_reader(
    source: Source, settings: InputSettings, kind: str | None, header: Header, names: list[str]
) -> Reader:
    quotes = settings.quotes != "text"
    tabbed = header.delimiter == "\t" or (kind == "tsv" and len(names) == 1)
    if tabbed and settings.quotes == "auto":
        with source.open() as file:
            quotes = not csv_reader.quotes_are_text(file, header, source.name)
    read = partial(csv_reader.read_table, header=header, names=names, quotes=quotes)
    return partial(_records, source, read, keep_line_ends=is_output(names))


def _records(source: Source, read: TextReader, keep_line_ends: bool = False) -> Iterator[Record]:
    with source.open(keep_line_ends) as file:
        yield from read(file)


def _delimiters(settings: InputSettings, source: Source) -> str:
    if settings.delimiter is None:
        # Excel saves a table with tabs as .txt, where a comma is more likely part of a sentence.
        text = source.suffix == ".txt" and settings.input_format != "csv"
        return "\t" if text else csv_reader.DELIMITERS
    delimiter = "\t" if settings.delimiter in ("\\t", "tab") else settings.delimiter
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise SetupError(f"--delimiter must be one character or `tab`, not {delimiter!r}")
    return delimiter
