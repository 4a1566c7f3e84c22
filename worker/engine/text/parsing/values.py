"""Reads arguments that are not written as JSON. Whatever fails raises ValueError."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from blockq.protocol.chat import Json
from blockq.worker.engine.schemas.tree import applying, as_list, as_map

GEMMA_QUOTE = '<|"|>'
_DOUBLE, _SINGLE = r'"(?:[^"\\]|\\.)*+"', r"'(?:[^'\\]|\\.)*+'"
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "nullable": "null"}
_NAME = r"[\w.:/-]+"
_KEY = r"""([^\s=,()'"\[\]{}][^=,()'"\[\]{}\n]*?)\s*=\s*"""
# What follows a value in a list of Python's calls: an argument, another call, or the end.
_AFTER_VALUE = rf"(?=\s*(?:,\s*{_KEY}|,?\s*\)\s*(?:,\s*{_NAME}\(|,?\s*\]$)))"


def refuse(text: str) -> NoReturn:
    raise ValueError(f"not a call: {text[:40]!r}")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else refuse(text)


# Models leave line breaks in strings.
JSON = json.JSONDecoder(strict=False, parse_constant=refuse, parse_float=_finite)


def literal(text: str) -> Any:
    """A value as JSON or Python writes it. Templates mix the two."""

    def as_json(found: re.Match[str]) -> str:
        return _CONSTANTS.get(found[0]) or json.dumps(_string(found[0]))

    pattern = rf"""{_DOUBLE}|{_SINGLE}|True|False|None|["'].*"""
    return JSON.decode(re.sub(pattern, as_json, text, flags=re.DOTALL))


def typed(text: str, schema: Json, key: str, quoted: bool = False) -> Any:
    """The argument `key` of a tool with that `schema`, from a text that does not show its type.

    If the model `quoted` it, it stays text unless the schema allows none.
    """
    types: set[str] = set()
    listed: list[Any] = []
    nodes = list(applying(schema, _schemas_of(key, schema)))
    for node in nodes:
        values = [node["const"]] if "const" in node else as_list(node.get("enum"))
        listed += values
        if not values:
            declared = as_list(node.get("type")) or [node.get("type")]
            types |= {name for name in declared if isinstance(name, str)}
        types |= {name for sign, name in _IMPLIED_TYPES.items() if node.get(sign)}
    anything = {} in nodes or not (types or listed)
    if text in listed or (quoted and (anything or "string" in types)):
        return text
    types |= {name for value in listed for name in _TYPES.get(type(value), ())}
    if anything:
        types = set().union(*_TYPES.values())
    bare = text.strip()
    if "boolean" in types and bare.lower() in ("true", "false"):
        return bare.lower() == "true"
    if types <= {"boolean", "null"} and "boolean" in types and bare in ("0", "1"):
        return bare == "1"
    with suppress(ValueError, RecursionError):
        value = literal(bare)
        if isinstance(value, float) and value.is_integer() and "number" not in types:
            value = int(value)
        # Where text is allowed too, "1.10" and "1e5" are more likely names than numbers.
        lossy = type(value) in (int, float) and str(value) != text
        if types & _TYPES.get(type(value), set()) and not (
            lossy and (anything or "string" in types)
        ):
            return value
    return text


def gemma_object(text: str) -> Any:
    """Like JSON, but its keys are bare, and its strings have a mark at each end and no escapes."""

    def as_json(found: re.Match[str]) -> str:
        if found["key"]:
            return json.dumps(found["key"].strip()) + ":"
        return _CONSTANTS.get(found[0], found[0])

    pattern = rf'{_DOUBLE}|(?<=[{{,])(?P<key>[^{{}}\[\],"]+):|True|False|None'
    pieces = text.split(GEMMA_QUOTE)
    pieces[::2] = (re.sub(pattern, as_json, piece, flags=re.DOTALL) for piece in pieces[::2])
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return JSON.decode("".join(pieces))


def python_calls(text: str, escapes: bool = True) -> Iterator[tuple[str, Any]]:
    """From `[f(a=1), g()]`. Without `escapes`, a string in single quotes stands for itself."""
    at = 0

    def take(pattern: str) -> re.Match[str] | None:
        nonlocal at
        found = re.compile(pattern, re.DOTALL).match(text, at)
        at = found.end() if found else at
        return found

    def value() -> Any:
        nonlocal at
        if escapes or text[at : at + 1] != "'":
            if found := take(rf"(?:{_DOUBLE}|{_SINGLE}|[\w.+-]+){_AFTER_VALUE}"):
                return literal(found[0])
            depth = 0
            tokens = re.compile(rf"{_DOUBLE}|{_SINGLE}|[\[\]{{}}]", re.DOTALL).finditer(text, at)
            for token in tokens if text.startswith(("[", "{"), at) else ():
                depth += (token[0] in "[{") - (token[0] in "]}")
                if not depth:
                    start, at = at, token.end()
                    return literal(text[start:at])
        return (take(rf"""(['"])(.*?)\1{_AFTER_VALUE}""") or refuse(text[at:]))[2]

    take(r"\[")
    while call := take(rf"\s*({_NAME})\(\s*"):
        arguments: Json = {}
        if text.startswith("{", at):  # as those of a strict tool are held to
            arguments, at = JSON.raw_decode(text, at)
        while key := take(_KEY):
            arguments[key[1]] = value()
            take(r"\s*,?\s*")
        take(r"\)\s*,?") or refuse(text[at:])
        yield call[1], arguments
    take(r"\s*\]$") or refuse(text[at:])


def _string(quoted: str) -> str:
    def unescaped(found: re.Match[str]) -> str:
        escape = found[1]
        return chr(int(escape[1:], 16)) if escape[1:] else _ESCAPES.get(escape, found[0])

    if not re.fullmatch(f"{_DOUBLE}|{_SINGLE}", quoted, re.DOTALL):
        refuse(quoted)
    with suppress(ValueError):
        return str(JSON.decode(quoted))
    digits = "x[0-9a-f]{2}|u[0-9a-fA-F]{4}|U00[0-9a-f]{6}"
    return re.sub(rf"\\({digits}|.)", unescaped, quoted[1:-1], flags=re.DOTALL)


def _schemas_of(key: str, schema: Json) -> list[Any]:
    nodes = list(applying(schema, [schema]))
    named = [as_map(node.get("properties")).get(key) for node in nodes]
    others = [node.get("additionalProperties") for node in nodes]
    others += [each for node in nodes for each in as_map(node.get("patternProperties")).values()]
    return [each for each in named if each is not None] or others
