"""The columns of an output: the input's own, the result's, and the fields of a schema."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from blockq.producer.tables.cells import is_gap
from blockq.producer.tables.prompts.asking import Asker
from blockq.producer.tables.prompts.columns import COLUMNS
from blockq.producer.tables.prompts.outputs import free_name
from blockq.producer.tables.prompts.rows import Answer, Line, Row, Rows
from blockq.producer.tables.unusable import UNUSABLE
from blockq.protocol.errors import SetupError, shown
from blockq.protocol.fields import FIELDS, Kind
from blockq.protocol.result import Result, present_fields
from blockq.protocol.values import mended

# The fields of a result that hold each kind's answer. The first is the answer itself.
ANSWERS: dict[Kind, tuple[str, ...]] = {
    "generate": ("text",),
    "embed": ("embedding", "truncated"),
    "rerank": ("score", "truncated"),
    "classify": ("text", "score", "scores", "truncated"),
}
_OF_POOLING = ("embedding", "score", "truncated")
_OF_GENERATING = ("finish_reason", "cached_tokens", "completion_tokens", "first_token_ms")
_UNASKED = ("reasoning", "partial_text")  # any model may think, and any answer may be unusable
# The fields of a result that only some requests get, in the order of their columns.
_ON_REQUEST = (
    *("choices", "logprobs", "scores", "metadata"),
    *("reasoning", "tool_calls", "prompt_logprobs"),
)
# A column of the input keeps such a name, and the result's field becomes `answer_reasoning`.
_YIELDING = ("reasoning", "reasoning_tokens", "tool_calls", "prompt_logprobs", "partial_text")
_FIELDS = (*(name for name in Result.__struct_fields__ if name != "identity"), "partial_text")
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
_WHERE_PRESENT = ("error_code", "error", *_UNASKED)  # a line of JSON has these only with a value
DETAILS = ("status", "finish_reason", *_COUNTS)
TIMES = ("queue_ms", "first_token_ms", "total_ms")


class Layout:
    """A line has the input's columns, a result for the whole line, and each step's columns.

    The result of a single step is the line's. That of several has their tokens and first failure.

    Where a column of the input has the name of a result's field, one of the two is renamed: the
    input's (`input_text`), or if the answer's column is named, the result's (`answer_status`).
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        names = rows.columns.names
        # The columns that set `id` and `metadata` come back as the result's own.
        self.merged = {n for n in ("id", "metadata") if n in names and rows.columns.field(n)}
        self._of_steps: dict[str, tuple[int, str]] = {}  # each column's step, and its `part_of`
        self._answers: list[str] = []
        self._unasked: tuple[str, ...] = ()
        if len(rows.steps) == 1:
            self._results = self._name_for_one(rows.recipe.steps[0].column)
        else:
            self._results = self._name_for_several()
        self._unrenamed = {name for name, column in self._results.items() if name == column}
        self._taken = {*self._results.values(), *self._of_steps}
        self.inputs = {name: self._input(name) for name in names if name not in self.merged}
        taken = {*self._taken, *self.inputs.values()}
        self._spread: list[dict[str, str]] = []
        for step, spread in zip(rows.recipe.steps, rows.outputs.spread, strict=True):
            self._spread.append({})
            for name, column in spread.items():
                self._spread[-1][name] = column = free_name(column, step.column or "answer", taken)
                taken.add(column)

    def has(self, result_field: str) -> bool:
        return result_field in self._results

    def name(self, result_field: str) -> str:
        return self._results[result_field]

    def header(self, prompt_first: bool = False) -> list[str]:
        """For the formats in which all rows have the same columns."""
        if len(self._rows.columns.names) >= COLUMNS:
            raise SetupError(f"the rows have over {COLUMNS} columns in all; write JSONL instead")
        before = ("status", *self._answers)
        asked = asked_for(self._rows.steps[0])
        after = ("finish_reason", *asked, *_COUNTS, *TIMES, "error_code", "error")
        after += tuple(name for name in self._unasked if name not in after)
        of_steps: list[str] = []
        for step, spread in enumerate(self._spread):
            own = [name for name, (at, _) in self._of_steps.items() if at == step]
            of_steps += *own[:1], *spread.values(), *own[1:]
        return [
            self.name("id"),
            *sorted(self.inputs.values(), key=lambda name: not (prompt_first and name == "prompt")),
            *map(self.name, before),
            *of_steps,
            *(self.name(name) for name in after if self.has(name) and name not in before),
        ]

    def values(self, line: Line) -> dict[str, Any]:
        row, answers = line
        only = answers[0] if len(answers) == 1 else None
        result = only.result if only and not only.repeated else self._summed(answers)
        found = present_fields(result)
        if not result.text and "text" not in self._answers:
            found.pop("text", None)
        found["id"] = row.id
        if result.status != "done":
            found["error"] = row_error(row, result)
            if only and result.error_code in UNUSABLE:
                found["partial_text"] = result.text
        if result.status != "done" or not only:
            found |= {name: None for name in self._answers if name in (self._answers[0], "text")}
        names = self._results
        if found.keys() <= self._unrenamed:
            values = found
        else:
            values = {names[name]: value for name, value in found.items() if name in names}
        for at, spread in enumerate(self._spread):
            for name, (step, part) in self._of_steps.items():
                if step == at:
                    value = part_of(answers[at], part)
                    if value is not None or part not in _WHERE_PRESENT:
                        values[name] = value
            if spread:
                values |= zip(spread.values(), spread_of(answers[at], spread), strict=True)
        for name, value in row.columns.items():
            if name not in self.merged:
                values[self.inputs.get(name) or self._input(name)] = value
            elif name == "id" or not (is_gap(value) or value == ""):
                values[name] = value
        return values

    def typed_values(self, line: Line) -> dict[str, Any]:
        """For the formats whose columns have one type: no row's number stands in for an `id`."""
        return self.values(line) | {name: line.row.columns.get(name) for name in self.merged}

    def _name_for_one(self, answer: str | None) -> dict[str, str]:
        asker, names = self._rows.steps[0], self._rows.columns.names
        self._answers, generates = answer_fields(asker), "generate" in asker.kinds
        unused = {*_OF_POOLING, *(() if generates else _OF_GENERATING)} - {*self._answers}
        self._unasked = _UNASKED if generates else ()
        results = {name: name for name in _FIELDS if name not in unused}
        yielding = [*_YIELDING, *{"metadata"} - self.merged]
        yielding += () if generates else ("text", "scores", "choices", "logprobs")
        results |= {name: free_name(name, "answer", names) for name in yielding}
        if answer is not None:
            taken = {*names, answer} - self.merged
            results = {name: free_name(name, answer, taken) for name in results}
            results[self._answers[0]] = answer
            results["partial_text"] = free_name(f"{answer}_partial_text", answer, taken)
        if asker.step.vote:
            self._of_steps[free_name(f"{answer or 'text'}_votes", "answer", names)] = 0, "votes"
        return results

    def _name_for_several(self) -> dict[str, str]:
        taken = {*self._rows.columns.names, *self._rows.outputs.columns}
        for at, asker in enumerate(self._rows.steps):
            column, (answer, *parts) = asker.step.column or "", answer_fields(asker)
            self._of_steps[column] = at, answer
            parts += ["votes"] * asker.step.vote + asked_for(asker)
            parts += [*DETAILS * asker.step.details, "error_code", "error"]
            for part in dict.fromkeys([*parts, *_UNASKED * ("generate" in asker.kinds)]):
                taken.add(name := free_name(f"{column}_{part}", column, taken))
                self._of_steps[name] = at, part
        self.merged -= {"metadata"}
        own = ("id", "status", *_COUNTS, "error_code", "error")
        return {name: free_name(name, "row", taken - self.merged) for name in own}

    def _summed(self, answers: Sequence[Answer | None]) -> Result:
        results = [each.result for each in answers if each and not each.repeated]
        counts = {name: sum(getattr(result, name) for result in results) for name in _COUNTS}
        whole = first_failure(self._rows, answers) or Result(id="", status="done")
        return msgspec.structs.replace(whole, **counts)

    def _input(self, name: str) -> str:
        name = mended(name)
        if name not in self._taken:
            return name
        return free_name(f"input_{name}", "input", self._rows.columns.names)


def answer_fields(asker: Asker) -> list[str]:
    return list(dict.fromkeys(name for kind in asker.kinds for name in ANSWERS[kind]))


def asked_for(asker: Asker) -> list[str]:
    """The fields of a result that come only on request, and that some row has asked for."""
    asked = {FIELDS[name].adds for name in asker.fields if name in FIELDS}
    if asker.gives_scores:
        asked.add("scores")
    if asker.step.explode:  # each variant is a row
        asked.discard("choices")
    return [name for name in _ON_REQUEST if name in asked]


def part_of(answer: Answer | None, part: str) -> Any:
    """A field of its result, its `votes` or its `partial_text`."""
    if answer is None:
        return "skipped" if part == "status" else None
    result = answer.result
    if part == "votes":
        return answer.votes
    if part == "partial_text":
        return result.text if answer.asked and result.error_code in UNUSABLE else None
    if answer.repeated and part in _COUNTS:
        return 0
    return None if part == "text" and result.status != "done" else getattr(result, part)


def spread_of(answer: Answer | None, fields: Iterable[str]) -> list[Any]:
    parsed = parsed_answer(answer.result) if answer else {}
    return [parsed.get(name) for name in fields]


def first_failure(rows: Rows, answers: Sequence[Answer | None]) -> Result | None:
    """Among several steps, its error names the step."""
    for at, answer in enumerate(answers):
        if answer and (result := answer.result).status != "done":
            column = shown(rows.recipe.steps[at].column)
            error = f"step {column}: {result.error}" if answers[1:] else result.error
            return msgspec.structs.replace(result, error=error)
    return None


def row_error(row: Row, result: Result) -> str:
    return mended(f"{row.place}: {result.error}")


def parsed_answer(result: Result) -> dict[str, Any]:
    """Empty for a failure."""
    if result.status != "done":
        return {}
    try:
        return msgspec.json.decode(result.text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {}
