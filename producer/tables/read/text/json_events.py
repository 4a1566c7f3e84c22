"""JSON as people and Python write it, as a stream of a strict parser's events."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

import ijson

from blockq.producer.tables.read.records import (
    FENCE,
    RECORD_CHARACTERS,
)
from blockq.protocol import limits
from blockq.protocol.errors import SetupError

Event = tuple[int, str, Any]

# Accepts NaN and lone surrogates, so that their error can name the field.
LENIENT = json.JSONDecoder(strict=False)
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
_ODD, WRAPPED = re.compile(r"[\x00-\x1f\udc80-\udcff]|\\u(?:[dD][89a-fA-F]|0000)"), "\0"


def json_events(file: IO[str], name: str) -> Iterator[Event]:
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
            if depth > limits.VALUES:
                raise ValueError("nested too deeply")
            line += text.endswith("\n")
    except (ijson.JSONError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise SetupError(f"{name}, line {line}: not valid JSON ({cause})") from None
    if depth:
        raise SetupError(f"{name}, line {line}: it has no closing bracket; is it cut off?")


def _strict_lines(file: IO[str]) -> Iterator[str]:
    """What people and Python write as JSON, as the JSON that a strict parser takes."""
    rest = ""
    while len(rest) < RECORD_CHARACTERS and (more := file.read(max(_CHUNK, len(rest)))):
        text = rest + more
        end = matched(_WHOLE_TOKENS, text)
        yield from _LINE.findall(_TOKEN.sub(_strict, text[:end]))
        rest = text[end:]
    if len(rest) >= RECORD_CHARACTERS and not re.match(_STRING, rest):
        raise ValueError(
            f"a text is over the limit of {RECORD_CHARACTERS} characters, or not closed"
        )
    yield from _LINE.findall(_TOKEN.sub(_strict, rest) + " ")


def _strict(token: re.Match[str]) -> str:
    text = token[0]
    if text[0].isdigit():
        return "?"  # too long for Python's `int`, which ijson does not survive
    if text[0] != '"':
        return {"NaN": "null", "Infinity": "1e999"}.get(text, "")
    return json.dumps(WRAPPED + json.dumps(LENIENT.decode(text))) if _ODD.search(text) else text


def matched(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0
