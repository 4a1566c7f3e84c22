"""JSONL, and a JSON array of any size."""

import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import IO, Any

import ijson
import msgspec

from blockq.producer.tables.read.headers import repeats
from blockq.producer.tables.read.records import FENCE, RECORD_CHARACTERS, Record, lines, undecodable
from blockq.protocol.errors import Code, InvalidRequest, SetupError, shown

Event = tuple[int, str, Any]

# Accepts NaN and lone surrogates, so that their error can name the field.
_LENIENT = json.JSONDecoder(strict=False)
_GAP = re.compile(rf"(?:[\s,]+|//.*|{FENCE}.*)*")
_CHUNK = 1 << 16

_STRING, _REMARK = r'"(?:[^"\\]++|\\[\s\S])*+"', rf"(?://|{FENCE}).*+"
_TOKEN = re.compile(rf"{_STRING}|{_REMARK}|NaN|Infinity|,(?=\s*[\]}}])|(?<!\d)\d{{4000,}}")
# As far as the next chunk cannot change what `_TOKEN` finds.
_WHOLE_TOKENS = re.compile(
    rf'(?:{_STRING}|{_REMARK}\n|[^"/`,NI\d]++|\d++(?=\D)|NaN|Infinity|,(?=\s*\S))*+'
)
_LINE = re.compile(r".*\n|.+")
# ijson refuses a control character, and changes half a surrogate pair. Such a string passes
# through it as JSON within a string, after this mark.
_ODD, _WRAPPED = re.compile(r"[\x00-\x1f\udc80-\udcff]|\\u(?:[dD][89a-fA-F]|0000)"), "\0"


class Unnamed(InvalidRequest):
    """A row is a list, and nothing says what its items are."""


def opening(sample: str) -> str:
    """From the first character that counts."""
    return sample[_matched(_GAP, sample) :]


def read_jsonl(file: IO[str], column: str, names: Sequence[str] = ()) -> Iterator[Record]:
    """A row that is a string is the value of `column`, and a list has a value for each name."""
    for number, text, problem in lines(file):
        text = text.strip().removesuffix(",")
        if problem:
            yield Record(number, {}, problem)
        elif text and not text.startswith(("//", FENCE)):
            yield _decode_line(number, text, column, names)


def read_json(
    file: IO[str], column: str, name: str, key: str | None = None, names: Sequence[str] = ()
) -> Iterator[Record]:
    """An array, objects that follow each other, or the array under `key`.

    A syntax error hides where the next row starts, so it ends the reading.
    """
    start = 1
    depth = outside = 0  # a row is a value at the depth `outside`
    row, problem = ijson.ObjectBuilder(), None
    stream = events(file, name)
    for line, event, value in stream if key is None else _under(key, stream):
        if depth == 0:
            outside = int(event == "start_array")
        if depth == outside:
            row, problem, start = ijson.ObjectBuilder(), None, line
        if isinstance(value, str) and value.startswith(_WRAPPED):
            value = json.loads(value[1:])
            problem = problem or undecodable(value)
        before = depth
        depth += event.startswith("start") - event.startswith("end")
        if min(before, depth) >= outside:
            row.event(event, float(value) if isinstance(value, Decimal) else value)
            if depth == outside and problem:
                yield Record(start, {}, problem)
            elif depth == outside:
                yield _record(start, row.value, column, names)


def without_header(records: Iterator[Record], names: Sequence[str]) -> Iterator[Record]:
    """Lists that were saved from a sheet may begin with one that holds the names."""
    first = next(records, None)
    if first and not repeats(list(first.values.values()), names):
        yield first
    yield from records


def events(file: IO[str], name: str) -> Iterator[Event]:
    """Those of ijson, each with its line. Raises SetupError."""
    found = ijson.sendable_list()
    parser = ijson.basic_parse_coro(found, multiple_values=True)
    line, depth = 1, 0
    try:
        for text in _strict_lines(file):
            parser.send(text.encode(errors="replace"))
            for event, value in found:
                depth += event.startswith("start") - event.startswith("end")
                yield line, event, value
            found.clear()
            line += text.endswith("\n")
    except (ijson.JSONError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise SetupError(f"{name}, line {line}: not valid JSON ({cause})") from None
    if depth:
        raise SetupError(f"{name}, line {line}: it has no closing bracket; is it cut off?")


def _under(key: str, stream: Iterator[Event]) -> Iterator[Event]:
    path: list[str] = []
    inside, wanted = 0, False  # how deep in a list, and whether that is the one
    for line, event, value in stream:
        if inside or event == "start_array":
            wanted = wanted if inside else ".".join(path) == key
            inside += event.startswith("start") - event.startswith("end")
            if wanted:
                yield line, event, value
        elif event == "start_map":
            path.append("")
        elif event == "end_map":
            path.pop()
        elif event == "map_key":
            path[-1] = value


def _strict_lines(file: IO[str]) -> Iterator[str]:
    """What people and Python write as JSON, as the JSON that a strict parser takes."""
    rest = ""
    while len(rest) < RECORD_CHARACTERS and (more := file.read(max(_CHUNK, len(rest)))):
        text = rest + more
        end = _matched(_WHOLE_TOKENS, text)
        yield from _LINE.findall(_TOKEN.sub(_strict, text[:end]))
        rest = text[end:]
    yield from _LINE.findall(_TOKEN.sub(_strict, rest) + " ")


def _strict(token: re.Match[str]) -> str:
    text = token[0]
    if text[0].isdigit():
        return "?"  # too long for Python's `int`, which ijson does not survive
    if text[0] != '"':
        return {"NaN": "null", "Infinity": "1e999"}.get(text, "")
    return json.dumps(_WRAPPED + json.dumps(_LENIENT.decode(text))) if _ODD.search(text) else text


def _matched(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0


def _decode_line(number: int, text: str, column: str, names: Sequence[str]) -> Record:
    try:
        return _record(number, msgspec.json.decode(text), column, names)
    except (msgspec.DecodeError, RecursionError):
        try:
            return _record(number, _LENIENT.decode(text), column, names)
        except (ValueError, RecursionError) as error:
            return Record(number, {}, InvalidRequest(_explain(error), Code.MALFORMED))


def _record(line: int, value: object, column: str, names: Sequence[str]) -> Record:
    if isinstance(value, dict):
        return Record(line, value)
    if isinstance(value, str):
        return Record(line, {column: value})
    if not isinstance(value, list):
        message = f"a row must be a JSON object, not {shown(value)}"
    elif not names:
        message = "the row is a list; name its items with --header A,B"
        return Record(line, {}, Unnamed(message, Code.MALFORMED))
    elif len(value) == len(names):
        return Record(line, dict(zip(names, value, strict=True)))
    else:
        message = f"the row has {len(value)} items, and --header names {len(names)}"
    return Record(line, {}, InvalidRequest(message, Code.MALFORMED))


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')})"
    cause = "nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
    return f"not valid JSON ({cause})"
