"""The columns of an output: the input's own, the result's, and the fields of a schema."""

from collections.abc import Container
from typing import Any

import msgspec

from blockq.producer.tables.cells import is_gap
from blockq.producer.tables.prompts.columns import COLUMNS
from blockq.producer.tables.prompts.rows import Row, Rows
from blockq.producer.tables.unusable import UNUSABLE
from blockq.protocol.errors import SetupError, shown
from blockq.protocol.fields import FIELDS, Kind
from blockq.protocol.references import target
from blockq.protocol.result import Result, present_fields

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
TIMES = ("queue_ms", "first_token_ms", "total_ms")


class Layout:
    """`answer` names the answer's column, and `spread` gives each field of the schema its own.

    Where a column of the input has the name of a result's field, one of the two is renamed:
    the input's (`input_text`), or with `answer`, the result's (`answer_status`).
    """

    def __init__(self, rows: Rows, answer: str | None = None, spread: bool = False) -> None:
        self._rows = rows
        names = rows.columns.names
        if answer is not None and (answer in names or not answer.strip()):
            cause = f"{rows.name} has a column of that name" if answer.strip() else "it is empty"
            raise SetupError(f"the answer's column cannot be named {shown(answer)}: {cause}")
        # The columns that set `id` and `metadata` come back as the result's own.
        self.merged = {n for n in ("id", "metadata") if n in names and rows.columns.field(n)}
        self._answers = list(dict.fromkeys(name for kind in rows.kinds for name in ANSWERS[kind]))
        generates = "generate" in rows.kinds
        unused = {*_OF_POOLING, *(() if generates else _OF_GENERATING)} - {*self._answers}
        self._unasked = _UNASKED if generates else ()
        self._results = {name: name for name in _FIELDS if name not in unused}
        yielding = [*_YIELDING, *{"metadata"} - self.merged]
        yielding += () if generates else ("text", "scores", "choices", "logprobs")
        self._results |= {name: free_name(name, "answer", names) for name in yielding}
        if answer is not None:
            taken = {*names, answer} - self.merged
            self._results = {name: free_name(name, answer, taken) for name in self._results}
            self._results[self._answers[0]] = answer
            self._results["partial_text"] = free_name(f"{answer}_partial_text", answer, taken)
        self._taken = set(self._results.values())
        self.inputs = {name: self._input(name) for name in names if name not in self.merged}
        taken = {*self._taken, *self.inputs.values()}
        self.spread: dict[str, str] = {}
        for name in schema_fields(rows) if spread else ():
            self.spread[name] = free_name(name, answer or "answer", taken)
            taken.add(self.spread[name])

    def has(self, result_field: str) -> bool:
        return result_field in self._results

    def name(self, result_field: str) -> str:
        return self._results[result_field]

    def header(self, prompt_first: bool = False) -> list[str]:
        """For the formats in which all rows have the same columns."""
        if len(self._rows.columns.names) >= COLUMNS:
            raise SetupError(f"the rows have over {COLUMNS} columns in all; write JSONL instead")
        before = ("status", *self._answers)
        after = ("finish_reason", *asked_for(self._rows), *_COUNTS, *TIMES, "error_code", "error")
        after += tuple(name for name in self._unasked if name not in after)
        return [
            self.name("id"),
            *sorted(self.inputs.values(), key=lambda name: not (prompt_first and name == "prompt")),
            *map(self.name, before),
            *self.spread.values(),
            *(self.name(name) for name in after if self.has(name) and name not in before),
        ]

    def values(self, row: Row, result: Result) -> dict[str, Any]:
        found = present_fields(result)
        if not result.text and "text" not in self._answers:
            found.pop("text", None)
        found["id"] = row.id
        if result.status != "done":
            found |= {self._answers[0]: None, "error": row_error(row, result)}
            if "text" in self._answers:
                found["text"] = None
            if result.error_code in UNUSABLE:
                found["partial_text"] = result.text
        values = {self._results[name]: value for name, value in found.items() if self.has(name)}
        if self.spread:
            answer = parsed_answer(result)
            values.update({column: answer.get(name) for name, column in self.spread.items()})
        for name, value in row.columns.items():
            if name not in self.merged:
                values[self.inputs.get(name) or self._input(name)] = value
            elif name == "id" or not (is_gap(value) or value == ""):
                values[name] = value
        return values

    def typed_values(self, row: Row, result: Result) -> dict[str, Any]:
        """For the formats whose columns have one type: no row's number stands in for an `id`."""
        return self.values(row, result) | {name: row.columns.get(name) for name in self.merged}

    def _input(self, name: str) -> str:
        name = name.encode(errors="replace").decode()
        if name not in self._taken:
            return name
        return free_name(f"input_{name}", "input", self._rows.columns.names)


def asked_for(rows: Rows) -> list[str]:
    """The fields of a result that come only on request, and that some row has asked for."""
    asked = {FIELDS[name].adds for name in rows.fields if name in FIELDS}
    return [name for name in _ON_REQUEST if name in asked]


def row_error(row: Row, result: Result) -> str:
    return f"{row.place}: {result.error}".encode(errors="replace").decode()


def parsed_answer(result: Result) -> dict[str, Any]:
    """Empty for a failure."""
    if result.status != "done":
        return {}
    try:
        return msgspec.json.decode(result.text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {}


def schema_fields(rows: Rows) -> list[str]:
    """The properties of the rows' schemas, in their order."""
    names: dict[str, None] = {}
    last = None
    own = any(
        rows.columns.field(n) in ("json_schema", "response_format") for n in rows.columns.names
    )
    for row in rows:
        if row.request and (schema := row.request.json_schema) and schema != last:
            last = schema
            names.update(dict.fromkeys(_properties(schema)))
            if not (own or rows.batch) or len(names) >= COLUMNS:
                break
    if not names:
        raise SetupError("spreading an answer needs a JSON schema of an object with properties")
    return list(names)


def _properties(root: dict[str, Any]) -> list[str]:
    """Also those behind a `$ref`, and of each alternative."""
    names: list[str] = []
    parts: list[Any] = [root]
    followed = set()
    for part in parts:  # which grows meanwhile
        if not isinstance(part, dict):
            continue
        if isinstance(part.get("properties"), dict):
            names += part["properties"]
        for keyword in ("allOf", "anyOf", "oneOf"):
            parts += part[keyword] if isinstance(part.get(keyword), list) else ()
        if isinstance(found := target(root, part), dict) and id(found) not in followed:
            followed.add(id(found))
            parts.append(found)
    return names


def free_name(name: str, prefix: str, taken: Container[str]) -> str:
    while name in taken:
        name = f"{prefix}_{name}"
    return name
