"""The columns that steps add to a row: their answers, and the fields of those that are spread."""

from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any, NamedTuple

from blockq.producer.tables.prompts.columns import COLUMNS
from blockq.producer.tables.prompts.recipe import Step
from blockq.producer.tables.prompts.schemas import properties
from blockq.protocol.errors import SetupError, shown


class Output(NamedTuple):
    step: int
    field: str | None = None  # of a spread answer


class Outputs:
    """`add` each step in turn. `names` are the table's own columns."""

    def __init__(self, table: str, names: Collection[str], steps: Sequence[Step]) -> None:
        self.columns: dict[str, Output] = {}
        self.spread: list[dict[str, str]] = []  # for each step, the column of each field
        self._table, self._names, self._steps = table, names, steps

    def add(self, schemas: Iterable[dict[str, Any] | None]) -> None:
        """Its `schemas` are read only if it spreads."""
        at = len(self.spread)
        step, column = self._steps[at], self._steps[at].column
        if column is not None and (column in self._names or not column.strip()):
            cause = f"{self._table} has a column of that name" if column.strip() else "it is empty"
            raise SetupError(f"the answer's column cannot be named {shown(column)}: {cause}")
        self.columns[column or "text"] = Output(at)
        self.spread.append({})
        taken = {*self._names, *self.columns, *(each.column for each in self._steps)}
        for name in _fields(schemas, step.explodes_items) if step.spread else ():
            self.spread[at][name] = own = free_name(name, column or "answer", taken)
            self.columns[own] = Output(at, name)
            taken.add(own)


def free_name(name: str, prefix: str, taken: Container[str | None]) -> str:
    while name in taken:
        name = f"{prefix}_{name}"
    return name


def _fields(schemas: Iterable[dict[str, Any] | None], of_items: bool) -> list[str]:
    names: dict[str, None] = {}
    last = None
    for schema in schemas:
        if schema and schema != last and len(names) < COLUMNS:
            names.update(dict.fromkeys(properties(last := schema, of_items)))
    if not names:
        raise SetupError("spreading an answer needs a JSON schema of an object with properties")
    return list(names)
