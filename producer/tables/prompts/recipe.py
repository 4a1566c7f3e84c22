"""A recipe: the steps by which a row gets its answers. A single template is a recipe of one."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from blockq.producer.tables.checks import has_validators, is_model_class
from blockq.producer.tables.prompts.fields import plain_name
from blockq.producer.tables.prompts.schemas import properties
from blockq.producer.tables.prompts.template import InputTemplates
from blockq.producer.tables.read.records import Needed
from blockq.protocol.errors import InvalidRequest, SetupError, shown
from blockq.protocol.request import respelled
from blockq.settings.variables import flag

T = TypeVar("T")

FORMAT = 1
_CHECKED_TRIES = 3


class Step(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One question that is asked of each row. `read_steps` makes these of a user's words."""

    column: str | None = None  # None only in a run with no --column
    template: str | None = None
    image: str | None = None  # a template too
    chat: bool | None = None
    system: str | None = None
    spread: bool = False
    details: bool = False
    data: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    when: dict[str, list[Any]] = {}
    check: Any = None  # a pattern, or a function
    tries: int | None = None
    explode: bool = False
    vote: bool = False
    gold: str | None = None
    defaults: dict[str, Any] = {}  # request fields

    @property
    def model_class(self) -> Any:
        """The Pydantic class that is its schema, if one is."""
        schemas = map(self.defaults.get, ("json_schema", "response_format"))
        return next(filter(is_model_class, schemas), None)

    @property
    def schema(self) -> dict[str, Any] | None:
        if self.model_class:
            return dict(self.model_class.model_json_schema())
        schema = respelled(self.defaults).get("json_schema")
        return schema if isinstance(schema, dict) else None

    @property
    def explodes_items(self) -> bool:
        """Of an array, and not variants."""
        return self.explode and self.defaults.get("n", 1) == 1

    @property
    def runs_code(self) -> bool:
        """Whether a user's own code judges its answers."""
        return callable(self.check) or has_validators(self.model_class)

    @property
    def most_tries(self) -> int:
        return self.tries or (_CHECKED_TRIES if self.check or self.runs_code else 1)

    def templates(self, embeds_prompts: bool = False) -> InputTemplates:
        filled = "embed" if embeds_prompts else "prompt"
        return InputTemplates(self.template, self.defaults, filled, self.image)

    def outputs(self) -> list[str]:
        """The names under which later steps may know its answer, before the table is known."""
        spread = properties(self.schema or {}, self.explodes_items) if self.spread else []
        return [self.column or "", *spread, *(f"{self.column}_{name}" for name in spread)]


class _Stored(msgspec.Struct):
    format: int
    steps: tuple[Step, ...]
    listed: bool
    limit: int | None
    in_memory: bool
    embeds_prompts: bool
    scores: bool = True  # a job that was stored without this has asked for them


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How rows become requests."""

    steps: tuple[Step, ...] = field(default_factory=lambda: (Step(),))
    listed: bool = False  # whether the user gave a list of steps, so that errors must name one
    limit: int | None = None
    in_memory: bool = False  # a caller in Python holds the table, and has no need of its columns
    embeds_prompts: bool = False  # for an output that can hold no text
    scores: bool = False  # the request field, where neither a step nor a row sets it
    # The rest is about one run, and is not stored.
    models: Collection[str] = ()  # the names that are served
    can_chat: Callable[[str | None], bool] = lambda model: False
    own_model: bool = False  # whether the user has chosen the one model that the run loads
    whole_row: Callable[[int], Mapping[str, Any]] | None = None  # if records lack some columns

    @property
    def needs_records(self) -> bool:
        """Whether a row's cells are read again after its first request is made."""
        return len(self.steps) > 1 or self.steps[0].gold is not None

    def needed(self, steps: int | None = None) -> list[list[str]]:
        """For each place that no answer fills, the columns that could. Of the first `steps`."""
        needed: list[list[str]] = []
        answers: set[str] = set()
        for step in self.steps[:steps]:
            with self.naming(step):
                for choices in step.templates(self.embeds_prompts).needed():
                    if choices not in needed and answers.isdisjoint(map(plain_name, choices)):
                        needed.append(choices)
                answers.update(map(plain_name, step.outputs()))
        return needed

    def reader(self, open_reader: Callable[[Needed], T]) -> T:
        """Opens a file for the columns that are `needed`. If it lacks one, this names the step."""
        try:
            return open_reader(self.needed())
        except SetupError as error:
            if not (self.listed and "lacks a column" in str(error)):
                raise
            for count, step in enumerate(self.steps, 1):
                with self.naming(step):
                    open_reader(self.needed(count))
            raise

    def used(self) -> set[str]:
        """The plain names of all columns that a template, a `when` or `gold` may read."""
        names = [name for step in self.steps for name in (*step.when, step.gold or "")]
        names += [n for step in self.steps for each in step.templates().needed() for n in each]
        return set(map(plain_name, names))

    def option(self, name: str, value: str | None = None) -> str:
        """As the user gives it: as a flag, or as an argument in Python or a key of a step."""
        if self.in_memory or self.listed:
            return f"{name}=" if value is None else f"{name}=[{value!r}]"
        if value is None:
            return flag(name)
        return f"{flag(name)} {value if value.isidentifier() else shown(value)}"

    @contextmanager
    def naming(self, step: Step) -> Iterator[None]:
        """Has an error say which step it is about."""
        try:
            yield
        except (SetupError, InvalidRequest) as error:
            if not self.listed:
                raise
            raise SetupError(f"step {shown(step.column)}: {error}") from None

    def plain(self) -> list[dict[str, Any]]:
        """The steps with the keys that a user gives, for people to read."""
        steps = msgspec.to_builtins(self.steps, enc_hook=_plain, str_keys=True)
        for step in steps:
            step.update(step.pop("defaults", {}))
        return list(steps)

    def to_json(self) -> bytes:
        for step in self.steps:
            with self.naming(step):
                _refuse_code(step)
        flags = self.listed, self.limit, self.in_memory, self.embeds_prompts, self.scores
        return msgspec.json.encode(_Stored(FORMAT, self.steps, *flags), enc_hook=_plain)

    @classmethod
    def from_json(cls, data: bytes, **about_the_run: Any) -> "Recipe":
        """It opens no file."""
        stored = msgspec.json.decode(data)
        if (version := stored["format"]) > FORMAT:
            raise SetupError(
                f"the recipe has format {version}, newer than {FORMAT}: upgrade blockq"
            )
        fields = msgspec.structs.asdict(msgspec.convert(stored, _Stored))
        del fields["format"]
        return cls(**fields | about_the_run)


def _refuse_code(step: Step) -> None:
    cause = "a kept job goes on in a runner, which executes none of your code, so it cannot take"
    if callable(step.check):
        raise SetupError(
            f"{cause} a function as `check`; give a regular expression, or use `table`"
        )
    if step.runs_code:
        name = step.model_class.__name__
        raise SetupError(
            f"{cause} the validators of {name}; give {name}.model_json_schema(), or use `table`"
        )


def _plain(value: Any) -> Any:
    if is_model_class(value):
        return value.model_json_schema()
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    return value.tolist() if hasattr(value, "tolist") else str(value)
