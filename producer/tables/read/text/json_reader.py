"""JSONL, and a JSON array of any size, which may lie under a key of an object."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import IO

import ijson
import msgspec

from blockq.producer.tables.prompts.columns import COLUMNS
from blockq.producer.tables.prompts.fields import PROMPT_COLUMNS, plain_name
from blockq.producer.tables.read.headers import repeats
from blockq.producer.tables.read.records import (
    FENCE,
    RECORD_CHARACTERS,
    Needed,
    Record,
    lines,
    undecodable,
)
from blockq.producer.tables.read.text.json_events import (
    LENIENT,
    WRAPPED,
    Event,
    json_events,
    matched,
)
from blockq.protocol import limits
from blockq.protocol.errors import Code, InvalidRequest, SetupError, listed, shown
from blockq.protocol.values import JsonSize, json_size, most_values

log = logging.getLogger(__name__)

_GAP = re.compile(rf"(?:[\s,]+|//.*|{FENCE}.*)*")


class UnnamedItems(InvalidRequest):
    """A row is a list, and nothing says what its items are."""


@dataclass(slots=True)
class _Outline:
    """Of an object. A list is known by the keys that lead to it, joined with dots."""

    keys: list[str] = field(default_factory=list)
    objects: dict[str, set[str]] = field(default_factory=dict)  # with the keys of the first item
    texts: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)
    numbered: set[str] = field(default_factory=set)  # objects whose first key is "0"


def opening(sample: str) -> str:
    """From the first character that counts."""
    return sample[matched(_GAP, sample) :]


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
    events = containers = texts = characters = 0  # of the row
    stream = json_events(file, name)
    for line, event, value in stream if key is None else _under(key, stream):
        if depth == 0:
            outside = int(event == "start_array")
        if depth == outside:
            row, problem, start = ijson.ObjectBuilder(), None, line
            events = containers = texts = characters = 0
        if isinstance(value, str) and value.startswith(WRAPPED):
            value = json.loads(value[1:])
            problem = problem or undecodable(value)
        before = depth
        depth += event.startswith("start") - event.startswith("end")
        if min(before, depth) >= outside:
            events, containers = events + 1, containers + (depth > before)
            if isinstance(value, str):
                texts, characters = texts + 1, characters + len(value)
            if not problem and (events > limits.VALUES or characters > RECORD_CHARACTERS):
                size = JsonSize(containers, texts, events - containers - texts // 2)
                problem = (
                    _too_large() if size.is_too_large or characters > RECORD_CHARACTERS else None
                )
            if not problem:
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


def find_key(
    file: IO[str], name: str, given: str | None, needed: Needed, of_lists: bool
) -> str | None:
    """None for a file whose objects are its rows. `of_lists` says that rows are lists."""
    try:
        outline = _outline(file, name, None if given is not None or of_lists else needed)
    except SetupError:
        if given is not None:
            raise
        return None  # the reader of rows will say where it is broken
    lists = [*outline.objects, *outline.texts, *outline.lists] if outline else []
    if given is not None and given not in lists:
        others = f", only under {listed(lists)}" if lists else ""
        raise SetupError(f"{name} has no rows under {shown(given)}{others}")
    if given is not None or outline is None:
        return given
    if outline.keys and outline.numbered.issuperset(outline.keys):
        raise SetupError(f"{name} is saved by columns; in pandas, use to_json(orient='records')")
    found = outline.lists if of_lists else []
    if not found and _suffice(set(outline.keys), needed):
        return None
    found = found or [key for key, names in outline.objects.items() if _suffice(names, needed)]
    # A list of texts beside other keys is more likely a part of one row.
    lone = [key for key in outline.texts if outline.keys == [key] or plain_name(key) == "prompts"]
    found = found or list(outline.objects) or (lone if len(needed) <= 1 else []) or outline.lists
    if len(found) > 1:
        raise SetupError(f"{name} has rows under {listed(found)}; choose with --rows-key")
    if found:
        log.info("taking the rows under %s", shown(found[0]))
    return found[0] if found else None


def _suffice(names: set[str], needed: Needed) -> bool:
    present = set(map(plain_name, names))
    wanted = needed or [(*PROMPT_COLUMNS, "custom_id", "embed", "classify")]
    return all(not present.isdisjoint(map(plain_name, choices)) for choices in wanted)


def _outline(file: IO[str], name: str, needed: Needed | None) -> _Outline | None:
    """None if the file is anything but one object, or if that has the `needed` keys of a row."""
    outline = _Outline()
    path: list[str] = []  # the present key of each open object, down to the first list
    inside = item = 0  # how deep in that list, and how many of its items have begun
    for number, (_, event, value) in enumerate(json_events(file, name)):
        if not path and (number or event != "start_map"):
            return None
        if inside:
            if inside == 1 and not (item := item + 1) > 1 and _has_room(outline):
                if event == "start_map":
                    outline.objects[".".join(path)] = set()
                elif event == "string":
                    outline.texts.append(".".join(path))
                elif event == "start_array":
                    outline.lists.append(".".join(path))
            elif (inside, item, event) == (2, 1, "map_key"):
                keys = outline.objects.get(".".join(path), set())
                keys.update([value] if len(keys) < COLUMNS else ())
            inside += event.startswith("start") - event.startswith("end")
        elif event == "start_array":
            if needed is not None and len(path) == 1 and _suffice(set(outline.keys[:50]), needed):
                return None  # without reading the list, which may be long
            inside, item = 1, 0
        elif event == "start_map":
            path.append("")
        elif event == "end_map":
            path.pop()
        elif event == "map_key":
            if len(path) == 2 and (path[1], value) == ("", "0") and _has_room(outline):
                outline.numbered.add(path[0])
            path[-1] = value
            if len(path) == 1 and _has_room(outline):
                outline.keys.append(value)
    return outline


def _has_room(outline: _Outline) -> bool:
    return sum(map(len, (outline.keys, outline.objects, outline.texts, outline.lists))) < COLUMNS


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


def _too_large() -> InvalidRequest:
    message = f"the row is over {RECORD_CHARACTERS} characters, or {most_values()}"
    return InvalidRequest(message, Code.TOO_LARGE)


def _decode_line(number: int, text: str, column: str, names: Sequence[str]) -> Record:
    if len(text) > limits.VALUES and json_size(text.encode(errors="replace")).is_too_large:
        return Record(number, {}, _too_large())
    try:
        return _record(number, msgspec.json.decode(text), column, names)
    except (msgspec.DecodeError, RecursionError):
        try:
            return _record(number, LENIENT.decode(text), column, names)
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
        return Record(line, {}, UnnamedItems(message, Code.MALFORMED))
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
