"""Finds the rows of a JSON file that is one object with a list of rows in it."""

import logging
from dataclasses import dataclass, field
from typing import IO

from blockq.producer.tables.prompts.columns import COLUMNS, listed
from blockq.producer.tables.prompts.fields import PROMPT_COLUMNS, plain_name
from blockq.producer.tables.read.json_reader import events
from blockq.producer.tables.read.records import Needed
from blockq.protocol.errors import SetupError, shown

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Outline:
    """Of an object. A list is known by the keys that lead to it, joined with dots."""

    keys: list[str] = field(default_factory=list)
    objects: dict[str, set[str]] = field(default_factory=dict)  # with the keys of the first item
    texts: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)
    numbered: set[str] = field(default_factory=set)  # objects whose first key is "0"


def find_key(
    file: IO[str], name: str, given: str | None, needed: Needed, of_lists: bool
) -> str | None:
    """None for a file whose objects are its rows. `of_lists` says that rows are lists."""
    try:
        outline = _outline(file, name)
    except SetupError:
        if given is not None:
            raise
        return None  # the reader of rows will say where it is broken
    lists = [*outline.objects, *outline.texts, *outline.lists] if outline else []
    if given is not None and given not in lists:
        raise SetupError(f"{name} has no rows under {shown(given)}" + _others(lists))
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


def _others(lists: list[str]) -> str:
    return f", only under {listed(lists)}" if lists else ""


def _suffice(names: set[str], needed: Needed) -> bool:
    present = set(map(plain_name, names))
    wanted = needed or [(*PROMPT_COLUMNS, "custom_id", "embed", "classify")]
    return all(not present.isdisjoint(map(plain_name, choices)) for choices in wanted)


def _outline(file: IO[str], name: str) -> _Outline | None:
    """None if the file is anything but one object."""
    outline = _Outline()
    path: list[str] = []  # the present key of each open object, down to the first list
    inside = item = 0  # how deep in that list, and how many of its items have begun
    for number, (_, event, value) in enumerate(events(file, name)):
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
                outline.objects.get(".".join(path), set()).add(value)
            inside += event.startswith("start") - event.startswith("end")
        elif event == "start_array":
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
