"""From a table's records to requests, and to what goes beside their results."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from blockq.producer.openai.batch import parse_batch_row
from blockq.producer.openai.calls import EMBEDDINGS, Call
from blockq.producer.tables.cells import cell_text, to_json
from blockq.producer.tables.prompts.asking import Asker
from blockq.producer.tables.prompts.fields import without_gaps
from blockq.producer.tables.prompts.links import Links, check_shape
from blockq.producer.tables.prompts.outputs import Outputs
from blockq.producer.tables.prompts.recipe import Recipe
from blockq.producer.tables.read.records import Record
from blockq.protocol.errors import Code, InvalidRequest, SetupError, bad_field, shown
from blockq.protocol.fields import FIELDS, PROMPT_FIELDS, Kind
from blockq.protocol.request import Request
from blockq.protocol.result import Result
from blockq.protocol.values import mended, plain_text

_NESTED = (list, dict)


class Row(msgspec.Struct):
    """For the first step it has a request, or a result that says what is wrong with it.

    It has neither if that step's `when` skips it.
    """

    id: str  # the table's own, or else the row's number; never the id in the queue
    line: int
    place: str  # for messages, as in `line 3`
    number: int = 0  # of its record, from 0
    named: bool = False  # whether the id is the table's own
    request: Request | None = None
    result: Result | None = None
    record: Record | None = None  # if later steps, a check or `gold` need it
    columns: dict[str, Any] = {}  # to give back; they can be pickled
    size: int = 0  # of the columns, roughly in bytes
    call: Call | None = None  # in an OpenAI Batch file
    continued: bool = False  # the next row is another text of the same call; the last has `call`
    model: str = ""  # that has answered its `call`
    overruled_model: str | None = None  # the one that its `call` names, if the run's own wins


class Answer(NamedTuple):
    """What a step has come to. The result's text is the vote's winner, or one exploded item."""

    result: Result
    votes: int | None = None
    asked: bool = True  # False if it failed only because a step that it needs did
    repeated: bool = False  # whether an earlier line of an exploded row has it too


class Line(NamedTuple):
    """A row of the output. A row of the input has several if a step explodes."""

    row: Row
    answers: Sequence[Answer | None]  # of each step; None where it was skipped


Finished = Sequence[Line]


class Rows:
    """Reads the table through once, so that what is ambiguous shows before any work starts."""

    def __init__(self, name: str, read: Callable[[], Iterator[Record]], recipe: Recipe) -> None:
        self.name, self._read, self.recipe = name, read, recipe
        self.steps: list[Asker] = []
        for step in recipe.steps:
            with recipe.naming(step):
                self.steps.append(Asker(recipe, step))
        first = self.steps[0]
        self.template, self.defaults, self.columns = first.template, first.defaults, first.columns
        self.count = 0
        self.batch = False
        self.links: list[Links] = []
        self.outputs = Outputs(name, self.columns.names, recipe.steps)
        self._keeps_records = recipe.needs_records

        batch_kinds, in_bodies = self._survey()
        for asker in self.steps:
            with recipe.naming(asker.step):
                self.links.append(Links(name, asker, dict(self.outputs.columns), recipe.steps))
                asker.settle(name, batch_kinds)
                asker.fields |= in_bodies
                check_shape(asker.step, asker.fields, asker.kinds)
                self.outputs.add(self._schemas(asker))
        self.kinds = first.kinds

    def __iter__(self) -> Iterator[Row]:
        for number, record in enumerate(self.records()):
            row = Row(str(number + 1), record.line, record.place, number)
            if self.batch:
                yield from self._of_call(row, record)
                continue
            if not self.recipe.in_memory:
                record = _keep(row, record)
            if self._keeps_records:
                row.record = record
            yield _with_first(row, self._ask(row, record, 0, {}))

    def records(self) -> Iterator[Record]:
        return islice(self._read(), self.recipe.limit)

    def ask(self, row: Row, step: int, answers: Mapping[str, Any]) -> Request | Result | None:
        """A step's request, why it cannot be made, or None if its `when` skips the row.

        `answers` has a value for each name in the `answers` of that step's `links`.
        """
        if step == 0:
            return row.request or row.result
        assert row.record
        return self._ask(row, row.record, step, answers)

    def prefer_scores(self) -> None:
        for asker in self.steps:
            asker.prefer_scores()

    def gold(self, row: Row, step: int) -> Any:
        return row.record and row.record.values.get(self.links[step].gold or "")

    def _survey(self) -> tuple[list[Kind] | None, set[str]]:
        """Returns the kinds and the fields of its requests, if it is an OpenAI Batch file."""
        models = set(self.recipe.models)
        choosing = [each for each in self.steps if len(models) > 1 and not each.templates.needed()]
        kinds: list[Kind] = []
        in_bodies = {"n", "logprobs", "labels", "metadata"}
        further_texts = 0
        for record in self.records():
            self.count += 1
            if "custom_id" in record.values and "body" in record.values:
                body = record.values["body"]
                in_bodies |= FIELDS.keys() & (body if isinstance(body, dict) else ())
                embeds = record.values.get("url") in (EMBEDDINGS, EMBEDDINGS.removeprefix("/v1"))
                kind: Kind = "embed" if embeds else "generate"
                kinds += [kind] * (kind not in kinds)
                if embeds:
                    with suppress(InvalidRequest):
                        further_texts += len(_call(Row("", 0, ""), record).requests) - 1
            for asker in choosing:
                asker.columns.look_for_models(record, models)
            for asker in self.steps:
                asker.columns.note(record)
        if not self.count:
            raise SetupError(f"{self.name} holds no rows")
        plain = len(self.steps) == 1 and not self.steps[0].templates.needed()
        if not (kinds and plain and self.columns.names.keys().isdisjoint(PROMPT_FIELDS)):
            return None, set()
        self.batch, self.count = True, self.count + further_texts
        self.columns.names.clear()
        return kinds, in_bodies

    def _schemas(self, asker: Asker) -> Iterator[dict[str, Any] | None]:
        if self.batch:
            return (row.request.json_schema for row in self if row.request)
        return asker.schemas(self.records())

    def _ask(
        self, row: Row, record: Record, step: int, answers: Mapping[str, Any]
    ) -> Request | Result | None:
        asker, links = self.steps[step], self.links[step]
        fields: dict[str, Any] = {}
        try:
            problem = asker.read_fields(record, fields)
            given_id = fields.pop("id", None)
            if step == 0:
                _name(row, given_id)
            if links.when and not record.problem and not links.holds(record.values, answers):
                return None
            if problem:
                raise problem
            asker.add_inputs(record, answers, fields)
            return asker.request(fields)
        except InvalidRequest as error:
            return asker.refusal(row.id, fields, error)

    def _of_call(self, row: Row, record: Record) -> Iterator[Row]:
        asker = self.steps[0]
        try:
            row.call = _call(row, record)
        except InvalidRequest as error:
            yield _with_first(row, asker.refusal(row.id, {}, error))
            return
        for at, fields in enumerate(row.call.requests, 1):
            own = row if at == len(row.call.requests) else replace(row, call=None, continued=True)
            try:
                own.request = asker.request(self._overrule_model(own, fields), of_batch=True)
            except InvalidRequest as error:
                own.result = asker.refusal(own.id, fields, error)
            yield own

    def _overrule_model(self, row: Row, fields: dict[str, Any]) -> dict[str, Any]:
        """A Batch file was written for another service. It can still name a loaded adapter."""
        name, recipe = fields.get("model"), self.recipe
        if not isinstance(name, str) or name == self.defaults.get("model"):
            return fields
        if "model" in self.defaults or (recipe.own_model and name not in recipe.models):
            row.overruled_model = name
            return {key: value for key, value in fields.items() if key != "model"}
        return fields


def _with_first(row: Row, asked: Request | Result | None) -> Row:
    if isinstance(asked, Request):
        row.request = asked
    else:
        row.result = asked
    return row


def _call(row: Row, record: Record) -> Call:
    if record.problem:
        raise record.problem
    _name(row, record.values.get("custom_id"))
    return parse_batch_row(without_gaps(record.values) if record.typed else record.values)


def _keep(row: Row, record: Record) -> Record:
    """All that can be read is kept, so that an error row still shows which row it is."""
    problem = record.problem
    for column, value in record.values.items():
        try:
            _keep_cell(row, column, value)
        except InvalidRequest as error:
            problem = problem or error
    return record._replace(values=row.columns, problem=problem) if problem else record


def _keep_cell(row: Row, column: str, value: Any) -> None:
    try:
        row.size += len(to_json([column, value]))
        if isinstance(value, _NESTED):
            pickle.dumps([[[[[value]]]]])  # as deep as it will lie while the row waits on disk
    except UnicodeError:
        row.columns[mended(column)] = mended(value) if isinstance(value, str) else None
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
    row.id, row.named = mended(str(given) if isinstance(given, float) else cell_text(given)), True
    plain_text("id", given if isinstance(given, str) else "")
