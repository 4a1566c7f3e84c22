"""What a step reads: columns of the table, and earlier answers. Its `when` goes by those too."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from blockq.producer.tables.cells import cell_text, is_gap
from blockq.producer.tables.prompts.asking import Asker
from blockq.producer.tables.prompts.columns import COLUMNS
from blockq.producer.tables.prompts.fields import kind_asked, plain_name
from blockq.producer.tables.prompts.outputs import Output
from blockq.producer.tables.prompts.recipe import Step
from blockq.producer.tables.prompts.schemas import may_be_array, possible_values
from blockq.protocol.errors import SetupError, listed, shown


class Links:
    """Raises SetupError for a name that neither the table nor an earlier step has."""

    def __init__(
        self, table: str, asker: Asker, earlier: Mapping[str, Output], steps: Sequence[Step]
    ) -> None:
        self._names, self._earlier, step = asker.columns.names, earlier, asker.step
        needed = asker.templates.needed()
        found = [self._find(choices) for choices in needed]
        # Of a table with no columns or with too many, only its rows can tell what they lack.
        if 0 < len(self._names) < COLUMNS:
            lacking = [each[0] for each, name in zip(needed, found, strict=True) if not name]
            if lacking:
                raise SetupError(
                    f"{table} lacks a column of the template, which needs {listed(lacking)}: "
                    f"{self._known()}"
                )
            if not needed and not kind_asked(set(map(plain_name, self._names))):
                raise SetupError(f"{table} {asker.no_prompt(self._names)}")
        image = asker.templates.image
        if image and any(self._find(choices) in earlier for choices in image.choices()):
            raise SetupError("an image cannot be named by an answer, which could name any file")
        self.when = {self._require("when", table, name): each for name, each in step.when.items()}
        self.gold = step.gold and self._require("gold", table, step.gold)
        if self.gold in earlier:
            raise SetupError(f"gold names {shown(step.gold)}, which must be a column of {table}")
        self.columns = [name for name in found if name and name not in earlier]
        self.answers = {name: earlier[name] for name in (*found, *self.when) if name in earlier}
        self.needs = sorted({output.step for output in self.answers.values()})
        for name, (at, field) in self.answers.items():
            _refuse_impossible(name, self.when.get(name, ()), steps[at], field)

    def holds(self, values: Mapping[str, Any], answers: Mapping[str, Any]) -> bool:
        """Whether the row passes the step's `when`."""
        return all(
            any(is_same(answers.get(name, values.get(name)), each) for each in wanted)
            for name, wanted in self.when.items()
        )

    def _find(self, choices: Iterable[str]) -> str:
        """As a template does: by its very name, or else by its plain one."""
        for choice in choices:
            if choice in self._earlier or choice in self._names:
                return choice
            for name in reversed([*self._names, *self._earlier]):
                if plain_name(name) == plain_name(choice):
                    return name
        return ""

    def _require(self, option: str, table: str, name: str) -> str:
        if not (found := self._find([name])):
            raise SetupError(f"{option} names {shown(name)}, which {table} lacks: {self._known()}")
        return found

    def _known(self) -> str:
        answers = f", and the earlier steps give {listed(self._earlier)}" if self._earlier else ""
        return f"it has {listed(self._names)}{answers}"


def is_same(value: Any, wanted: Any) -> bool:
    """An answer or a cell is often text that stands for a number, or a JSON string in quotes."""
    if wanted is None:
        return is_gap(value) or value == ""
    text = cell_text(value).strip()
    if isinstance(wanted, bool):
        return text.lower() == str(wanted).lower()
    if isinstance(wanted, str) and text == wanted.strip():
        return True
    try:
        decoded = msgspec.json.decode(text, type=str | int | float)
    except (msgspec.DecodeError, UnicodeError):
        return False
    return bool(decoded == wanted)


def check_shape(step: Step, fields: Collection[str], kinds: Collection[str]) -> None:
    """Refuses what no answer could satisfy. `fields` are the request fields that some row has."""
    has_variants = "n" in fields and step.defaults.get("n") != 1
    if step.vote and step.explode:
        raise SetupError("vote makes one answer of the variants, and explode a row of each: choose")
    if step.vote and not has_variants:
        way = "; labels need none, as the likeliest always wins" if "labels" in fields else ""
        raise SetupError(f"a vote needs several variants, as with n of 5{way}")
    lists = "labels" not in fields and "generate" in kinds and may_be_array(step.schema or {})
    if step.explode and not (has_variants or lists):
        raise SetupError("explode needs several variants with n, or a JSON array as the answer")
    if step.check is not None and not {"generate", "classify"}.intersection(kinds):
        raise SetupError("a check needs an answer that is text")


def _refuse_impossible(name: str, wanted: Iterable[Any], step: Step, field: str | None) -> None:
    possible = step.defaults.get("labels")
    if possible is None and step.schema:
        possible = possible_values(step.schema, step.explodes_items, field)
    if possible is None or step.fields:  # with which a row may have labels of its own
        return
    for value in wanted:
        if value is not None and not any(is_same(each, value) for each in possible):
            raise SetupError(
                f"when wants {shown(name)} to be {shown(value)}, which it never is: "
                f"it can be {listed(list(possible))}"
            )
