"""The templates that fill the inputs of a table's requests."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from blockq.producer.tables.prompts.template import Template
from blockq.protocol.errors import SetupError
from blockq.protocol.fields import POOLED_FIELDS, Kind, kind_of

_URL = re.compile(r"data:|[a-z][a-z0-9+.-]{1,30}://", re.IGNORECASE)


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
        self._image = Template(image) if image else None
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
        templates = filter(None, [*self.templates.values(), self._image])
        return [choices for each in templates for choices in each.choices()]

    def fill(self, values: Mapping[str, Any]) -> dict[str, Any]:
        fields = dict(self._fixed)
        for name, template in self.templates.items():
            fields[name] = template.fill(values, may_be_empty=name == "document")
        if not self._image:
            return fields
        image = {"type": "image_url", "image_url": {"url": _image(self._image.value(values))}}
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
