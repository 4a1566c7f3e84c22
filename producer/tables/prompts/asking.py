"""How one step makes a request of a record."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec.structs import replace

from blockq.producer.sdk.image_files import with_image_data
from blockq.producer.tables.prompts import chats
from blockq.producer.tables.prompts.columns import Columns
from blockq.producer.tables.prompts.fields import (
    PROMPT_COLUMNS,
    check_fields,
    field_value,
    plain_name,
)
from blockq.producer.tables.prompts.recipe import Recipe, Step
from blockq.producer.tables.read.records import Record
from blockq.producer.tables.spreadsheets import without_failed_answers
from blockq.protocol import codec, limits
from blockq.protocol.errors import InvalidRequest, SetupError, bad_field, listed, shown
from blockq.protocol.fields import (
    INPUTS,
    POOLED_FIELDS,
    PROMPT_FIELDS,
    Kind,
    applies,
    over_defaults,
)
from blockq.protocol.request import Request, closest_field, parse_request, respelled
from blockq.protocol.result import Result, refusal_result
from blockq.settings.commands import ChatSettings

_SCHEMAS = {"json_schema", "response_format"}
_TEXTS = ("prompt", "embed", "classify")


class Asker:
    """Show its `columns` every record, and call `settle`, before it makes a request."""

    def __init__(self, recipe: Recipe, step: Step) -> None:
        self._recipe, self.step = recipe, step
        self.templates = step.templates(recipe.embeds_prompts)
        self.template = self.templates.template
        self.defaults = respelled(
            {k: v for k, v in step.defaults.items() if k not in POOLED_FIELDS}
        )
        check_fields(self.defaults)  # a wrong flag is the caller's mistake
        self._defaults = {"priority": "bulk", "scores": recipe.scores, **self.defaults}
        self._chat = ChatSettings(chat=step.chat, system=step.system)
        self._as_chat = ChatSettings(chat=True, system=step.system)
        used = [name for choices in self.templates.needed() for name in choices]
        data = [*step.data, *filter(None, [step.gold])]
        self.columns = Columns(used, data, step.fields, recipe.option, self.templates.kind)
        self.kinds: list[Kind] = []
        self.fields: set[str] = set()  # the request fields that some row has
        self._embeds_prompts = False
        self._examples: dict[tuple[str, bool], Request] = {}

    def settle(self, table: str, batch_kinds: list[Kind] | None) -> None:
        self.columns.settle(table)
        self.kinds = batch_kinds or self.columns.kinds
        if self._recipe.embeds_prompts and self.kinds == ["generate"] and not batch_kinds:
            self._embeds_prompts, self.kinds = True, ["embed"]
        for default in self.defaults:
            if not any(applies(default, kind) for kind in self.kinds):
                raise SetupError(f"{self._recipe.option(default)} fits no row of {table}")
        self.fields = {*self.defaults, *filter(None, map(self.columns.field, self.columns.names))}

    @property
    def gives_scores(self) -> bool:
        """Whether some row may come with the scores of its labels."""
        rows_say = "scores" in self.fields and "scores" not in self.defaults
        return "labels" in self.fields and bool(self._defaults["scores"] or rows_say)

    def prefer_scores(self) -> None:
        """For the rows of which neither the step nor a column says otherwise."""
        self._defaults["scores"] = self.defaults.get("scores", True)
        self._examples.clear()

    def read_fields(self, record: Record, fields: dict[str, Any]) -> InvalidRequest | None:
        """Adds all that the record's columns set, and returns the first thing that is wrong."""
        problem, kind = record.problem, self.columns.kind(record)
        for column, value in record.values.items():
            try:
                if (name := self.columns.field(column)) and applies(name, kind):
                    if name in fields:
                        raise bad_field(name, "is given twice")
                    if (value := field_value(name, value, record)) is not None:
                        fields[name] = value
            except InvalidRequest as error:
                problem = problem or error
        if record.cells and fields.get("prompt") == "" and len(fields.keys() & PROMPT_FIELDS) > 1:
            del fields["prompt"]
        return problem

    def add_inputs(
        self, record: Record, answers: Mapping[str, Any], fields: dict[str, Any]
    ) -> None:
        """Raises InvalidRequest."""
        if self.templates.kind:
            values = record.values
            if record.cells:
                values = {name: "" if cell is None else cell for name, cell in values.items()}
                values = without_failed_answers(values)
            fields |= self.templates.fill({**values, **answers} if answers else values)
        elif self._embeds_prompts:
            fields["embed"] = fields.pop("prompt", "")
        elif (kind := self.columns.kind(record)) != "generate":
            fields |= {name: "" for name in INPUTS[kind] if name not in fields}
        elif fields.keys().isdisjoint(PROMPT_FIELDS):
            fields["messages"] = chats.from_sharegpt(self._conversation(record))
        elif chats.is_sharegpt(fields.get("messages")):
            fields["messages"] = chats.from_sharegpt(fields["messages"])

    def request(self, fields: dict[str, Any], of_batch: bool = False) -> Request:
        """Raises InvalidRequest."""
        if of_batch or len(fields) != 1:
            return self._checked(fields, of_batch)
        ((name, text),) = fields.items()
        if name not in _TEXTS or not _is_ordinary(text):
            return self._checked(fields)
        # Most rows differ only in their text, so the other fields are checked only once.
        alike = name, self._chat_for(self._defaults | fields) is self._as_chat
        if (example := self._examples.get(alike)) is None:
            example = self._examples[alike] = self._checked(fields)
        if example.messages is None:
            return replace(example, **fields)
        turn = {"role": "user", "content": text}
        return replace(example, messages=[*example.messages[:-1], turn])

    def schemas(self, records: Iterable[Record]) -> Iterator[dict[str, Any] | None]:
        """The step's, and those that rows have of their own."""
        yield self.step.schema
        has_own = not _SCHEMAS.isdisjoint(map(self.columns.field, self.columns.names))
        for record in records if has_own else ():
            self.read_fields(record, fields := dict[str, Any]())
            with suppress(InvalidRequest):
                yield check_fields({n: fields[n] for n in _SCHEMAS & fields.keys()}).json_schema

    def refusal(self, row_id: str, fields: dict[str, Any], error: InvalidRequest) -> Result:
        return refusal_result(row_id, error, codec.salvage(self._defaults | fields).metadata)

    def no_prompt(self, names: Collection[str]) -> str:
        advice = f"{self._recipe.option('template')} makes a prompt from other columns"
        advice += f", and {self._recipe.option('embed')} a text to embed"
        for name in islice(names, 20):
            if (meant := closest_field(name)) in PROMPT_FIELDS and meant != plain_name(name):
                advice = f"did you mean {meant!r} for {shown(name)}?"
        return f"has no 'prompt', 'messages' or 'prompt_token_ids', only {listed(names)}; {advice}"

    def _checked(self, fields: dict[str, Any], of_batch: bool = False) -> Request:
        merged = over_defaults(respelled(fields | {"id": None}), self._defaults)
        if not of_batch:
            merged = chats.without_recorded_answer(merged)
        return parse_request(with_image_data(chats.with_chat(merged, self._chat_for(merged))))

    def _chat_for(self, fields: Mapping[str, Any]) -> ChatSettings:
        """A template makes a chat, unless the user says otherwise or the model cannot chat."""
        if self._chat.chat is not None or not self.template or "prompt" not in fields:
            return self._chat
        model = fields.get("model")
        can_chat = self._recipe.can_chat(model if isinstance(model, str) else None)
        return self._as_chat if can_chat else self._chat

    def _conversation(self, record: Record) -> Any:
        present = {name: value for name, value in record.values.items() if value not in (None, "")}
        for name, value in present.items():
            if plain_name(name) in PROMPT_COLUMNS and plain_name(name) not in PROMPT_FIELDS:
                turns = field_value("messages", value, record)
                system = present.get("system")
                if isinstance(system, str) and isinstance(turns, list):
                    return [{"role": "system", "content": system}, *turns]
                return turns
        raise InvalidRequest(f"the row {self.no_prompt(present)}")


def _is_ordinary(text: object) -> bool:
    """Whether any request can hold it: even escaped as JSON, it is far below the limit."""
    if type(text) is not str or not 0 < len(text) < limits.REQUEST_BYTES // 64:
        return False
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeError:
        return False
