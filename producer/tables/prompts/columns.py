"""Which of a table's columns act as request fields, and which are only data."""

import difflib
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import islice
from typing import Any

from blockq.producer.tables.cells import is_gap
from blockq.producer.tables.prompts.fields import (
    PROMPT_COLUMNS,
    check_fields,
    field_value,
    kind_asked,
    plain_name,
)
from blockq.producer.tables.read.records import Record
from blockq.protocol.errors import Code, InvalidRequest, SetupError, listed, shown
from blockq.protocol.fields import FIELDS, INPUT_FIELDS, KINDS, POOLED_FIELDS, Kind, applies
from blockq.protocol.request import KNOWN_NAMES

log = logging.getLogger(__name__)

COLUMNS = 4096  # more than this are not noted, so that memory stays flat
_JUDGED = 1000  # a column is judged by its values in this many rows
_WARNINGS = 10
# As names of columns these are far more often data, so only `--fields` makes them fields.
_EVERYDAY = frozenset(
    {"audio", "modalities", "moderation", "prediction", "store", "user", "verbosity"}
    | {name for name, field in FIELDS.items() if not field.column}
)
# A column that is nearly one of these is a slip. Near a short name it is just a word, as `title`.
_DISTINCTIVE = sorted({name for name in FIELDS if "_" in name} | {"temperature", "logprobs"})
_POOLED = frozenset(POOLED_FIELDS)
_FOR_TOOLS = ("tools", "functions")  # fields only where they hold a list of objects
_WILD_TEMPERATURE = 5  # above this a model writes noise, so it is the weather's or a patient's
_COUNTING = 5  # an `n` that counts up for this many rows is the row's number


@dataclass(slots=True)
class _Evidence:
    """What the values of a column that is named like a field say about it."""

    good: int = 0
    odd: int = 0
    counting: int = 0  # for how many rows in a row the value has gone up by one
    last: Any = None
    first_odd: str = ""
    counts_rows: bool = False


class Columns:
    """Show it every record with `note`, and then call `settle`.

    `used` are the template's columns, and `data` and `fields` the user's own word. `kind` is None
    where each row says its own. `option` is `Recipe.option`.
    """

    def __init__(
        self,
        used: Collection[str],
        data: Collection[str],
        fields: Collection[str],
        option: Callable[..., str],
        kind: Kind | None = None,
    ) -> None:
        self.kinds: list[Kind] = []  # that the rows ask for
        self._kind = kind
        self.names: dict[str, None] = {}  # all columns, in the order in which they first appear
        self._used, self._option = set(map(plain_name, used)), option
        self._declared = {"data": data, "fields": fields}
        said_data, self._forced = set(map(plain_name, data)), set(map(plain_name, fields))
        for name in fields:
            if plain_name(name) in said_data:
                raise SetupError(f"column {shown(name)} cannot be both data and a request field")
            if plain_name(name) not in KNOWN_NAMES:
                raise SetupError(f"{option('fields', name)}: there is no such field")
            if used and plain_name(name) in INPUT_FIELDS:
                raise SetupError(f"{option('fields', name)}: the template is the prompt")
        self._data = said_data
        implied = {"id"} if used else KNOWN_NAMES - _EVERYDAY
        self._fields = set(implied - said_data) | self._forced
        self._evidence: dict[str, _Evidence] = {}
        self._rows = 0

    def field(self, column: str) -> str | None:
        """The request field that this column sets."""
        name = plain_name(column)
        return name if name in self._fields else None

    def kind(self, record: Record) -> Kind:
        """A row whose inputs are empty is of the kind that its columns suggest."""
        if self._kind:
            return self._kind
        if _POOLED.isdisjoint(map(plain_name, record.values)):
            return "generate"
        cells = {plain_name(column): value for column, value in record.values.items()}
        inputs = [name for name in cells if name in self._fields or name in PROMPT_COLUMNS]
        filled = [name for name in inputs if not (is_gap(cells[name]) or cells[name] == "")]
        return kind_asked(filled) or kind_asked(inputs) or "generate"

    def note(self, record: Record) -> None:
        self._rows += 1
        if len(self.names) < COLUMNS:
            self.names.update(dict.fromkeys(record.values))
        if record.problem:
            return
        if (kind := self.kind(record)) not in self.kinds:
            self.kinds.append(kind)
        for column, value in record.values.items():
            name = self.field(column)
            if (
                name
                and name not in INPUT_FIELDS
                and name not in self._forced
                and applies(name, kind)
            ):
                self._weigh(column, name, value, record)

    def look_for_models(self, record: Record, served: Collection[str]) -> None:
        """A column `model` is a field once it names one of several models that are served."""
        for column, value in record.values.items():
            if isinstance(value, str) and value in served and plain_name(column) == "model":
                self._fields |= {"model"} - self._data

    def settle(self, table: str) -> None:
        """Says which columns act as fields. Raises SetupError where that is in doubt."""
        present = set(map(plain_name, self.names))
        for option, names in self._declared.items():
            for name in names:
                if plain_name(name) not in present:
                    raise SetupError(
                        f"{self._option(option, name)}: {table} has no such column; "
                        f"it has {listed(self.names)}"
                    )
        # A stray row with no input at all does not make it a table of prompts.
        prompts = self._kind or not present.isdisjoint(PROMPT_COLUMNS)
        asked = [kind for kind in KINDS if kind in self.kinds and (prompts or kind != "generate")]
        self.kinds = asked or [self._kind or "generate"]
        self._fields = {name for name in self._fields if self._fits(name)} | self._forced
        doubts = []
        for column, evidence in self._evidence.items():
            name = plain_name(column)
            if (name in _FOR_TOOLS and not evidence.good) or (name == "scores" and evidence.odd):
                self._fields.discard(name)
            elif reason := self._doubt(evidence):
                doubts.append(
                    f"column {shown(column)} is named like a request field, but {reason}. "
                    f"Give {self._option('data', column)} to keep it as data, "
                    f"or {self._option('fields', column)} to have it set the field"
                )
        if doubts:
            raise SetupError(f"{table}: {'. Also, '.join(doubts)}")
        self._tell()

    def _fits(self, name: str | None) -> bool:
        return name is not None and any(applies(name, kind) for kind in self.kinds)

    def _weigh(self, column: str, name: str, raw: Any, record: Record) -> None:
        evidence = self._evidence.setdefault(column, _Evidence())
        if evidence.good + evidence.odd >= _JUDGED:
            return
        if name == "add_generation_prompt":  # it means nothing without the rest of its row
            return
        try:
            if (value := field_value(name, raw, record)) is None:
                return
            # A column `scores` is a field only if it holds nothing but true and false, not even 1.
            is_data = name == "scores" and str(raw).strip().lower() not in ("true", "false")
            oddity = "data" if is_data else self._oddity(name, value)
        except InvalidRequest as error:
            value, oddity = None, f"a value that the field cannot take ({error})"
        evidence.odd += bool(oddity)
        evidence.good += not oddity
        if oddity:
            evidence.first_odd = evidence.first_odd or f"{record.place} holds {oddity}"
        if name == "n" and type(value) is int:
            evidence.counting = evidence.counting + 1 if evidence.last == value - 1 else 1
            evidence.last = value
            evidence.counts_rows |= evidence.counting == self._rows >= _COUNTING

    def _oddity(self, name: str, value: Any) -> str:
        """Raises InvalidRequest."""
        if name in _FOR_TOOLS:
            fits = isinstance(value, list) and value and isinstance(value[0], dict)
            return "" if fits else "no tools"
        if name == "id":  # a row's id is looser than a request's
            return shown(value) if isinstance(value, bool | list | dict) else ""
        try:
            check_fields({name: value})
        except InvalidRequest as error:
            if error.error_code != Code.UNSUPPORTED:
                raise
        if name == "labels" and isinstance(value, list) and len(value) == 1:
            return f"the single label {shown(value[0])}, which would be the answer"
        if name == "temperature" and value > _WILD_TEMPERATURE:
            return f"{value}, far above what a model is run at"
        return ""

    def _doubt(self, evidence: _Evidence) -> str:
        """A few wrong values are only error rows."""
        if evidence.counts_rows:
            return "it counts the rows"
        most = 2 * evidence.odd > min(self._rows, _JUDGED)
        return evidence.first_odd if most and evidence.odd >= 2 and not evidence.good else ""

    def _tell(self) -> None:
        settled = {"id", *INPUT_FIELDS, *self._used, *self._data, *self._forced}
        names = [name for name in self.names if plain_name(name) not in settled]
        if self._used:
            could = [name for name in names if plain_name(name) in _DISTINCTIVE]
            if could := [name for name in could if self._fits(plain_name(name))]:
                log.info(
                    "under a template these columns are data: %s. To have one set its request "
                    "field, give %s",
                    *(listed(could), self._option("fields", could[0])),
                )
            return
        if acting := list(filter(self.field, names)):
            log.info(
                "these columns act as request fields: %s. To keep one as data, give %s",
                *(listed(acting), self._option("data", acting[0])),
            )
        slips = ((name, _meant(plain_name(name))) for name in names)
        for name, meant in islice((slip for slip in slips if self._fits(slip[1])), _WARNINGS):
            log.warning(
                "column %s is no request field, and is only passed on; did you mean %r?",
                *(shown(name), meant),
            )


def _meant(name: str) -> str | None:
    """The field that a column's name misspells."""
    close = difflib.get_close_matches(name[:64], _DISTINCTIVE, n=1, cutoff=0.9)
    return close[0] if close and name not in KNOWN_NAMES else None
