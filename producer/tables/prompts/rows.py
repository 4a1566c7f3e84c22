"""From a table's records to requests, and to what goes beside their results."""

import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from blockq.producer.openai.batch import parse_batch_row
from blockq.producer.openai.calls import EMBEDDINGS, Call
from blockq.producer.sdk.image_files import with_image_data
from blockq.producer.tables.cells import cell_text, to_json
from blockq.producer.tables.prompts import chats
from blockq.producer.tables.prompts.columns import COLUMNS, Columns
from blockq.producer.tables.prompts.fields import (
    PROMPT_COLUMNS,
    check_fields,
    field_value,
    kind_asked,
    plain_name,
    without_gaps,
)
from blockq.producer.tables.prompts.template import InputTemplates
from blockq.producer.tables.read.records import Record
from blockq.producer.tables.spreadsheets import without_failed_answers
from blockq.protocol import codec
from blockq.protocol.errors import Code, InvalidRequest, SetupError, bad_field, listed, shown
from blockq.protocol.fields import (
    FIELDS,
    INPUTS,
    POOLED_FIELDS,
    PROMPT_FIELDS,
    Kind,
    applies,
    over_defaults,
)
from blockq.protocol.request import Request, closest_field, parse_request, respelled
from blockq.protocol.result import Result, refusal_result
from blockq.protocol.values import plain_text
from blockq.settings.commands import ChatSettings
from blockq.settings.variables import flag


@dataclass(slots=True)
class Row:
    """It has a request, or else a result that says what is wrong with it."""

    id: str  # the table's own, or else the row's number; never the id in the queue
    line: int
    place: str  # for messages, as in `line 3`
    named: bool = False  # whether the id is the table's own
    request: Request | None = None
    result: Result | None = None
    columns: dict[str, Any] = field(default_factory=dict)  # to give back; they can be pickled
    size: int = 0  # of the columns, roughly in bytes
    call: Call | None = None  # in an OpenAI Batch file
    continued: bool = False  # the next row is another text of the same call; the last has `call`
    model: str = ""  # that has answered its `call`
    overruled_model: str | None = None  # the one that its `call` names, if the run's own wins


Finished = Sequence[tuple[Row, Result]]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How rows become requests."""

    template: str | None = None
    image: str | None = None  # a template too
    chat: ChatSettings = field(default_factory=ChatSettings)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    data: Collection[str] = ()
    fields: Collection[str] = ()
    limit: int | None = None
    in_memory: bool = False  # a caller in Python holds the table, and has no need of its columns
    embeds_prompts: bool = False  # for an output that can hold no text
    models: Collection[str] = ()  # the names that are served
    can_chat: Callable[[str | None], bool] = lambda model: False
    own_model: bool = False  # whether the user has chosen the one model that the run loads

    def templates(self) -> InputTemplates:
        filled = "embed" if self.embeds_prompts else "prompt"
        return InputTemplates(self.template, self.defaults, filled, self.image)

    def option(self, name: str, value: str | None = None) -> str:
        """As the user gives it: as a flag, or as an argument in Python."""
        if self.in_memory:
            return f"{name}=" if value is None else f"{name}=[{value!r}]"
        if value is None:
            return flag(name)
        return f"{flag(name)} {value if value.isidentifier() else shown(value)}"


class Rows:
    """Reads the table through once, so that what is ambiguous shows before any work starts."""

    def __init__(self, name: str, read: Callable[[], Iterator[Record]], recipe: Recipe) -> None:
        self._read, self._recipe = read, recipe
        self._templates = recipe.templates()
        self.name, self.template = name, self._templates.template
        self.defaults = respelled(
            {k: v for k, v in recipe.defaults.items() if k not in POOLED_FIELDS}
        )
        check_fields(self.defaults)  # a wrong flag is the caller's mistake
        self._defaults = {"priority": "bulk", **self.defaults}
        needed = self._templates.needed()
        used = [name for choices in needed for name in choices]
        self.columns = Columns(
            used, recipe.data, recipe.fields, recipe.option, self._templates.kind
        )

        self.count = batch_rows = 0
        in_bodies: set[str] = set()
        in_batch: list[Kind] = []
        further_texts = 0
        choice = set(recipe.models) if len(recipe.models) > 1 and not used else set()
        for record in self.records():
            self.count += 1
            if choice:
                self.columns.look_for_models(record, choice)
            if "custom_id" in record.values and "body" in record.values:
                batch_rows += 1
                body = record.values["body"]
                in_bodies |= FIELDS.keys() & (body if isinstance(body, dict) else ())
                embeds = record.values.get("url") in (EMBEDDINGS, EMBEDDINGS.removeprefix("/v1"))
                kind: Kind = "embed" if embeds else "generate"
                in_batch += [kind] * (kind not in in_batch)
                if embeds:
                    with suppress(InvalidRequest):
                        further_texts += len(_call(Row("", 0, ""), record).requests) - 1
            self.columns.note(record)
        if not self.count:
            raise SetupError(f"{name} holds no rows")
        names = self.columns.names
        self.batch = batch_rows > 0 and not needed and names.keys().isdisjoint(PROMPT_FIELDS)
        if self.batch:
            names.clear()
            self.count += further_texts
        elif 0 < len(names) < COLUMNS:
            self._require(needed)
        self.columns.settle(name)
        self.kinds = in_batch if self.batch else self.columns.kinds
        self._embeds_prompts = (
            recipe.embeds_prompts and self.kinds == ["generate"] and not self.batch
        )
        if self._embeds_prompts:
            self.kinds = ["embed"]
        for default in self.defaults:
            if not any(applies(default, kind) for kind in self.kinds):
                raise SetupError(f"{recipe.option(default)} fits no row of {name}")
        # The request fields that some row has.
        self.fields = {*self.defaults, *filter(None, map(self.columns.field, names))}
        if self.batch:
            self.fields |= {"n", "logprobs", "labels", "metadata", *in_bodies}

    def __iter__(self) -> Iterator[Row]:
        for number, record in enumerate(self.records(), 1):
            row = Row(str(number), record.line, record.place)
            fields: dict[str, Any] = {}
            try:
                if self.batch:
                    row.call = _call(row, record)
                    *others, fields = row.call.requests
                    for own in others:
                        yield self._asking(replace(row, call=None, continued=True), own)
                else:
                    self._fill(row, record, fields)
            except InvalidRequest as error:
                yield self._refused(row, fields, error)
            else:
                yield self._asking(row, fields)

    def _asking(self, row: Row, fields: dict[str, Any]) -> Row:
        try:
            if self.batch:
                fields = self._overrule_model(row, fields)
            merged = over_defaults(respelled(fields | {"id": None}), self._defaults)
            if not self.batch:
                merged = chats.without_recorded_answer(merged)
            row.request = parse_request(
                with_image_data(chats.with_chat(merged, self._chat(merged)))
            )
        except InvalidRequest as error:
            return self._refused(row, fields, error)
        return row

    def _overrule_model(self, row: Row, fields: dict[str, Any]) -> dict[str, Any]:
        """A Batch file was written for another service. It can still name a loaded adapter."""
        name, recipe = fields.get("model"), self._recipe
        if not isinstance(name, str) or name == self.defaults.get("model"):
            return fields
        if "model" in self.defaults or (recipe.own_model and name not in recipe.models):
            row.overruled_model = name
            return {key: value for key, value in fields.items() if key != "model"}
        return fields

    def _chat(self, fields: Mapping[str, Any]) -> ChatSettings:
        """A template makes a chat, unless the user says otherwise or the model cannot chat."""
        settings = self._recipe.chat
        if settings.chat is not None or not self.template or "prompt" not in fields:
            return settings
        model = fields.get("model")
        if not self._recipe.can_chat(model if isinstance(model, str) else None):
            return settings
        return ChatSettings(chat=True, system=settings.system)

    def _refused(self, row: Row, fields: dict[str, Any], error: InvalidRequest) -> Row:
        row.result = refusal_result(row.id, error, codec.salvage(self._defaults | fields).metadata)
        return row

    def records(self) -> Iterator[Record]:
        return islice(self._read(), self._recipe.limit)

    def _require(self, needed: Sequence[Sequence[str]]) -> None:
        names = self.columns.names
        present = set(map(plain_name, names))
        lacking = [each[0] for each in needed if present.isdisjoint(map(plain_name, each))]
        if lacking:
            raise SetupError(
                f"{self.name} lacks a column of the template, which needs {listed(lacking)}: "
                f"it has {listed(names)}"
            )
        if not needed and not kind_asked(present):
            raise SetupError(f"{self.name} {self._no_prompt(names)}")

    def _no_prompt(self, names: Collection[str]) -> str:
        advice = f"{self._recipe.option('template')} makes a prompt from other columns"
        advice += f", and {self._recipe.option('embed')} a text to embed"
        for name in islice(names, 20):
            if (meant := closest_field(name)) in PROMPT_FIELDS and meant != plain_name(name):
                advice = f"did you mean {meant!r} for {shown(name)}?"
        return f"has no 'prompt', 'messages' or 'prompt_token_ids', only {listed(names)}; {advice}"

    def _fill(self, row: Row, record: Record, fields: dict[str, Any]) -> None:
        """All that can be read is kept, so that an error row still shows which row it is."""
        problem, kind = record.problem, self.columns.kind(record)
        for column, value in record.values.items():
            try:
                if not self._recipe.in_memory:
                    _keep(row, column, value)
                if (name := self.columns.field(column)) and applies(name, kind):
                    if name in fields:
                        raise bad_field(name, "is given twice")
                    if (value := field_value(name, value, record)) is not None:
                        fields[name] = value
            except InvalidRequest as error:
                problem = problem or error
        if record.cells and fields.get("prompt") == "" and len(fields.keys() & PROMPT_FIELDS) > 1:
            del fields["prompt"]
        _name(row, fields.pop("id", None))
        if problem:
            raise problem
        if self._templates.kind:
            values = record.values
            if record.cells:
                values = {name: "" if cell is None else cell for name, cell in values.items()}
                values = without_failed_answers(values)
            fields |= self._templates.fill(values)
        elif self._embeds_prompts:
            fields["embed"] = fields.pop("prompt", "")
        elif kind != "generate":
            fields |= {name: "" for name in INPUTS[kind] if name not in fields}
        elif fields.keys().isdisjoint(PROMPT_FIELDS):
            fields["messages"] = chats.from_sharegpt(self._conversation(record))
        elif chats.is_sharegpt(fields.get("messages")):
            fields["messages"] = chats.from_sharegpt(fields["messages"])

    def _conversation(self, record: Record) -> Any:
        present = {name: value for name, value in record.values.items() if value not in (None, "")}
        for name, value in present.items():
            if plain_name(name) in PROMPT_COLUMNS and plain_name(name) not in PROMPT_FIELDS:
                turns = field_value("messages", value, record)
                system = present.get("system")
                if isinstance(system, str) and isinstance(turns, list):
                    return [{"role": "system", "content": system}, *turns]
                return turns
        raise InvalidRequest(f"the row {self._no_prompt(present)}")


def _call(row: Row, record: Record) -> Call:
    if record.problem:
        raise record.problem
    _name(row, record.values.get("custom_id"))
    return parse_batch_row(without_gaps(record.values) if record.typed else record.values)


def _keep(row: Row, column: str, value: Any) -> None:
    try:
        row.size += len(to_json([column, value]))
        if isinstance(value, list | dict):
            pickle.dumps([[[[[value]]]]])  # as deep as it will lie while the row waits on disk
    except UnicodeError:
        row.columns[_mended(column)] = _mended(value) if isinstance(value, str) else None
        message = f"column {shown(column)} is not valid UTF-8, or holds half of a surrogate pair"
        raise InvalidRequest(message, Code.MALFORMED) from None
    except RecursionError:
        message = f"column {shown(column)} is nested too deeply"
        raise InvalidRequest(message, Code.MALFORMED) from None
    row.columns[column] = value


def _name(row: Row, given: object) -> None:
    if given is None or given == "":
        return
    if isinstance(given, bool | list | dict):
        raise bad_field("id", f"must be text or a number, not {shown(given)}")
    row.id, row.named = _mended(str(given) if isinstance(given, float) else cell_text(given)), True
    plain_text("id", given if isinstance(given, str) else "")


def _mended(text: str) -> str:
    return text.encode(errors="replace").decode()
