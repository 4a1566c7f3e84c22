"""JSONL, and a JSON array of any size."""

import json
import re
from collections.abc import Iterator
from typing import IO

import msgspec

from blockq.errors import Code, InvalidRequest, SetupError
from blockq.producer.files.records import FENCE, RECORD_CHARACTERS, Record, lines, undecodable
from blockq.request import shown

# Accepts NaN and lone surrogates, so that their error can name the field.
_LENIENT = json.JSONDecoder(strict=False)
_GAP = re.compile(rf"(?:[\s,]+|//.*|{FENCE}.*)*")
_CHUNK = 1 << 16


def opening(sample: str) -> str:
    """From the first character that counts."""
    return sample[_skip(sample, 0) :]


def read_jsonl(file: IO[str], column: str) -> Iterator[Record]:
    """A row that is a string is the value of `column`."""
    for number, text, problem in lines(file):
        text = text.strip().removesuffix(",")
        if problem:
            yield Record(number, {}, problem)
        elif text and not text.startswith(("//", FENCE)):
            yield _decode_line(number, text, column)


def read_json(file: IO[str], column: str, name: str) -> Iterator[Record]:
    """An array, or objects that follow each other. A syntax error hides where the next starts."""
    buffer, at, line = file.read(_CHUNK), 0, 1
    first, in_array = True, False
    while True:
        start = _skip(buffer, at)
        sign, value, end, failure = buffer[start : start + 1], None, start + 1, None
        bracket = (sign == "[" and first) or (sign == "]" and in_array)
        if sign and not bracket:
            try:
                value, end = _LENIENT.raw_decode(buffer, start)
            except (ValueError, RecursionError) as error:
                failure = error
        # What fails, or touches the end of the buffer, may go on in the next chunk.
        unsure = failure or end >= len(buffer) - 2
        if unsure and len(buffer) - at < RECORD_CHARACTERS:
            more = file.read(max(_CHUNK, len(buffer) - at))
            if more:
                buffer, at = buffer[at:] + more, 0
                continue
        line += buffer.count("\n", at, start)
        if failure:
            line += buffer.count("\n", start, getattr(failure, "pos", start))
            raise SetupError(f"{name}, line {line}: {_explain(failure)}")
        if not sign:
            if in_array:
                raise SetupError(f"{name}, line {line}: the array has no closing ]; is it cut off?")
            return
        if bracket:
            in_array = sign == "["
        elif problem := undecodable(buffer[start:end]):
            yield Record(line, {}, problem)
        else:
            yield _record(line, value, column)
        line += buffer.count("\n", start, end)
        at, first = end, False


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _decode_line(number: int, text: str, column: str) -> Record:
    try:
        return _record(number, msgspec.json.decode(text), column)
    except (msgspec.DecodeError, RecursionError):
        try:
            return _record(number, _LENIENT.decode(text), column)
        except (ValueError, RecursionError) as error:
            return Record(number, {}, InvalidRequest(_explain(error), Code.MALFORMED))


def _record(line: int, value: object, column: str) -> Record:
    if isinstance(value, dict):
        return Record(line, value)
    if isinstance(value, str):
        return Record(line, {column: value})
    problem = InvalidRequest(f"a row must be a JSON object, not {shown(value)}", Code.MALFORMED)
    return Record(line, {}, problem)


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')})"
    cause = "nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
    return f"not valid JSON ({cause})"
