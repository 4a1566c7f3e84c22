"""`--template` and its like: the inputs of a request, made from a row's columns."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from blockq.producer.tables.cells import is_gap, prompt_text
from blockq.producer.tables.prompts.fields import plain_name
from blockq.protocol.errors import Code, InvalidRequest, SetupError, listed, shown
from blockq.protocol.fields import POOLED_FIELDS, Kind, kind_of

# Quotes only in a step such as `["a b"]`, so that an example of JSON needs no escapes.
_KEY = r"""\[(?:"[^"{}\n]*"|'[^'{}\n]*')\]"""
_PLACE = rf"""\{{([^{{}}"'\n]*[^\s{{}}"'.\[](?:{_KEY}|[^{{}}"'\n])*)\}}"""
_STEP = re.compile(r"""\.([^.\[\]]+)|\[(?:"([^"]*)"|'([^']*)'|([^\[\]]+))\]""")
_STEPS = re.compile(rf"(?:{_STEP.pattern})+")
_URL = re.compile(r"data:|[a-z][a-z0-9+.-]{1,30}://", re.IGNORECASE)


class Template:
    """Unlike `str.format`, it reaches no attributes, and never reads a value as a template."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._pattern = re.compile(rf"\{{\{{|\}}\}}|{_PLACE}" if "{{" in text else _PLACE)
        # As they are written, such as `doc.title`.
        self.columns = list(dict.fromkeys(filter(None, self._pattern.findall(text))))
        if not self.columns:
            raise SetupError(
                "the template names no column; write one in braces: 'Summarise: {text}'"
            )
        self._readings = {place: _readings(place) for place in self.columns}

    def choices(self) -> list[list[str]]:
        """For each place in the template, the names of the columns that could fill it."""
        return [[column for column, _ in readings] for readings in self._readings.values()]

    def fill(self, values: Mapping[str, Any], may_be_empty: bool = False) -> str:
        texts = {place: prompt_text(self._value(place, values)) for place in self.columns}
        if not (may_be_empty or any(text.strip() for text in texts.values())):
            raise InvalidRequest(f"column {shown(self.columns[0])} is empty", Code.EMPTY_PROMPT)
        return self._pattern.sub(lambda found: texts.get(found[1], found[0][0]), self.text)

    def value(self, values: Mapping[str, Any]) -> Any:
        """As `fill`, but a template that is only a column gives the cell, of whatever type."""
        if self.text == f"{{{self.columns[0]}}}":
            cell = self._value(self.columns[0], values)
            if not isinstance(cell, str):
                return cell
        return self.fill(values)

    def _value(self, place: str, values: Mapping[str, Any]) -> Any:
        if not is_gap(value := values.get(place)):
            return value
        by_name = {plain_name(name): value for name, value in values.items()}
        for column, steps in self._readings[place]:
            if not is_gap(value := values.get(column, by_name.get(plain_name(column)))):
                for step in steps:
                    value = _inside(value, step, place)
                return value
        present = [name for name, value in values.items() if not is_gap(value)]
        raise _lacks(place, f"it has {listed(present)}")


class InputTemplates:
    """For a table, `embed`, `classify`, `query` and `document` are templates.

    A query, and the question about an image, may also be the same text for all rows.
    """

    def __init__(
        self, text: str | None, defaults: Mapping[str, Any], field: str, image: str | None = None
    ) -> None:
        """The template `text` fills `field`, unless the defaults show that it is for a document."""
        question = text if image and text is not None and "{" not in text else None
        self.template = template = None if text is None or question is not None else Template(text)
        given = {name: defaults[name] for name in POOLED_FIELDS if defaults.get(name) is not None}
        self.templates: dict[str, Template] = {}
        self._fixed: dict[str, Any] = {}
        if template and given.keys() - {"query"}:
            raise SetupError(f"give a template or {min(given)!r}, which is a template itself")
        if template:
            self.templates["document" if given else field] = template
        elif given.keys() & {"query", "document"}:
            given = {"query": "{query}", "document": "{document}"} | given
        for name, own in given.items():
            if not isinstance(own, str):
                raise SetupError(f"{name!r} must be a template, as in '{{text}}'")
            try:
                self.templates[name] = Template(own)
            except SetupError:
                if name != "query":
                    raise
                self._fixed[name] = own
        self.kind: Kind | None = kind_of(self.templates) if self.templates else None
        self.image = Template(image) if image else None
        if image:
            if given or field != "prompt":
                raise SetupError("an image goes with prompts, not with embeddings or scores")
            if question is not None:
                self._fixed["prompt"] = question
            elif not template:
                self.templates["prompt"] = Template("{prompt}")
            self.kind = "generate"

    def needed(self) -> list[list[str]]:
        """For each place in a template, the names of the columns that could fill it."""
        templates = filter(None, [*self.templates.values(), self.image])
        return [choices for each in templates for choices in each.choices()]

    def fill(self, values: Mapping[str, Any]) -> dict[str, Any]:
        fields = dict(self._fixed)
        for name, template in self.templates.items():
            fields[name] = template.fill(values, may_be_empty=name == "document")
        if not self.image:
            return fields
        image = {"type": "image_url", "image_url": {"url": _image(self.image.value(values))}}
        question = {"type": "text", "text": fields["prompt"]}
        return {"messages": [{"role": "user", "content": [image, question]}]}


def _image(cell: Any) -> Any:
    """The user has named this column as the images, so here a text may name a file."""
    if isinstance(cell, Mapping):  # as Hugging Face's datasets store an image
        cell = cell.get("bytes") or cell.get("path") or cell
    if isinstance(cell, str) and cell.lower().startswith("file:///"):
        return Path(unquote(urlsplit(cell).path))
    if isinstance(cell, int) or (isinstance(cell, str) and not _URL.match(cell)):
        return Path(str(cell))
    return cell


def _readings(place: str) -> list[tuple[str, list[str]]]:
    """Each way to cut a place into a column and steps. A column may itself be named `doc.title`."""
    readings: list[tuple[str, list[str]]] = [(place, [])]
    for at in range(len(place) - 1, 0, -1):
        if place[at] in ".[" and _STEPS.fullmatch(rest := place[at:].rstrip()):
            readings.append((place[:at], ["".join(step) for step in _STEP.findall(rest)]))
    return readings


def _inside(value: Any, step: str, place: str) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # JSON in a cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise _lacks(place, f"{shown(value)} is not JSON") from None
    if isinstance(value, Mapping):
        found = value.get(step)
        there = f"the object there has {listed([k for k in value if value[k] is not None])}"
    elif isinstance(value, list | tuple):
        fits = re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value)
        found = value[int(step)] if fits else None
        there = f"the list there has {len(value)} item{'s' * (len(value) != 1)}, counted from 0"
    else:
        found, there = None, f"{shown(value)} is neither a list nor an object"
    if is_gap(found):
        raise _lacks(place, there)
    return found


def _lacks(place: str, detail: str) -> InvalidRequest:
    return InvalidRequest(f"the template needs {shown(place)}, which this row lacks: {detail}")
