"""A text file: whether it is JSON, a table or plain lines, by its name and by its start."""

import logging
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import IO

from blockq.producer.tables.read import headers
from blockq.producer.tables.read.bounds import COLUMNS
from blockq.producer.tables.read.headers import Header
from blockq.producer.tables.read.records import Needed, Reader, Record, lines
from blockq.producer.tables.read.source import Source
from blockq.producer.tables.read.text import csv_reader, json_reader
from blockq.producer.tables.spreadsheets import is_output
from blockq.protocol.errors import SetupError
from blockq.protocol.fields import FIELDS
from blockq.settings.commands import InputSettings

log = logging.getLogger(__name__)

TextReader = Callable[[IO[str]], Iterator[Record]]

_SAMPLE_CHARACTERS = 100_000
_HEADER_CHARACTERS = 64 * COLUMNS  # of the widest table
_JSON_ROWS = re.compile(r'\{\s*"|\[\s*(\{|"|\[\s*"|\]\s*$)')
_ARRAY_AMONG_LINES = re.compile(r"\[.*\][ \t]*\n\s*[\[{\"]")


def open_reader(source: Source, settings: InputSettings, needed: Needed) -> Reader:
    names, kind = headers.given_names(settings), source.named_format(settings.input_format)
    if kind == "text" and settings.input_format == "auto":
        kind = None  # a `.txt` file may hold any of the formats
    with source.open() as file:
        sample = file.read(_SAMPLE_CHARACTERS)
        if "\n" not in sample:
            sample += file.readline(_HEADER_CHARACTERS)
    if sample.count("\0") > 8 + len(sample) // 1000 and settings.input_format == "auto":
        raise SetupError(f"{source.name} is not text; if it is, give --encoding and --input-format")
    column = (names or (needed[0] if needed else ["prompt"]))[0]  # for a row that is only text

    start = json_reader.opening(sample)
    if kind in ("json", "jsonl") or (not kind and _JSON_ROWS.match(start)):
        with source.open() as file:
            key = json_reader.find_key(file, source.name, settings.rows_key, needed, bool(names))
        return _json_reader(source, start, key, column, names)
    if settings.rows_key is not None:
        raise SetupError(f"--rows-key is for JSON, which {source.name} is not")
    if kind == "text" and names[1:]:
        raise SetupError("a text file has one column, so --header takes one name")
    if kind == "text":
        return partial(_records, source, partial(_read_lines, column=column))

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
    return partial(_records, source, partial(_read_lines, column=column))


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
        if not isinstance(record.problem, json_reader.UnnamedItems):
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


def _read_lines(file: IO[str], column: str) -> Iterator[Record]:
    for number, text, problem in lines(file):
        if problem or text.strip():
            yield Record(number, {} if problem else {column: text.rstrip(" \t\n")}, problem)
        else:
            yield Record(number, {}, blank=1)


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
