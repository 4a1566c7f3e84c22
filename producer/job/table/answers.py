"""Is it any good? How often each label was the answer, and how often the answer was right."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import Any

import msgspec

from blockq.producer.tables.cells import cell_text, is_gap
from blockq.protocol.references import inlined
from blockq.protocol.request import parse_request, respelled
from blockq.protocol.result import Result
from blockq.protocol.values import mended

_Z = 1.959964  # of a 95% interval
_KINDS = 10_000  # of answers or confusions that are told apart, which bounds the memory
_REPORTED_ANSWERS, _SHOWN_ANSWERS, _CONFUSIONS = 100, 12, 5
_CHARACTERS = 60
_WHOLE = ""  # in the place of a property's name: the answer itself
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


class AnswerCounts:
    """Of one step. `fields` are its request fields, and `gold` names the column of right answers.

    An answer that is an object is counted by each property that has few values. With `gold`, it
    is compared by the property of that name, or else by its only such property, or else whole.
    """

    def __init__(self, fields: Mapping[str, Any], gold: str | None = None) -> None:
        schema = _schema(fields)
        self._is_json, self._gold = schema is not None, gold
        properties = _properties(schema or {})
        few = [name for name, part in properties.items() if _has_few_values(part)]
        if fields.get("labels") or fields.get("classify") or _has_few_values(schema):
            few = [_WHOLE]
        self._counts = {name: Counter[str]() for name in few}
        named = [name for name in properties if gold and name.casefold() == gold.casefold()]
        choices = named or few or list(properties)
        self._compared = choices[0] if len(choices) == 1 else _WHOLE
        self._right = self._wrong = self._failed = self._without_gold = 0
        self._confusions = Counter[tuple[str, str]]()
        self._spellings: dict[str, str] = {}  # the first of each right answer

    def add(self, result: Result, gold: object = None) -> None:
        """A row's last result, with its cell of the `gold` column."""
        if not (self._counts or self._gold):
            return
        done = result.status == "done"
        answer = _parsed(result.text) if done and self._is_json else result.text
        for name, counts in self._counts.items() if done else ():
            _count(counts, _short(_text(_part(answer, name))))
        if not self._gold:
            return
        if is_gap(gold) or (isinstance(gold, str) and not gold.strip()):
            self._without_gold += 1
        elif not done:
            self._failed += 1
        else:
            self._compare(answer, _parsed(gold) if self._is_json else gold)

    def report(self) -> dict[str, Any]:
        """Plain data, which is empty if there is nothing to say. A failed row counts as wrong."""
        report: dict[str, Any] = {}
        for name, counts in self._counts.items():
            commonest = dict(_commonest(counts, _REPORTED_ANSWERS))
            if commonest:
                entry = {"property": name} if name else {}
                total = {"rows": counts.total(), "answers": commonest}
                report.setdefault("counts", []).append(entry | total)
        if self._gold:
            rows = self._right + self._wrong + self._failed
            report["gold"] = {
                "column": self._gold,
                "rows": rows,
                "right": self._right,
                "failed": self._failed,
                "without_gold": self._without_gold,
                "accuracy": round(self._right / rows, 4) if rows else None,
                "interval": [round(end, 4) for end in wilson(self._right, rows)] if rows else None,
                "confusions": [
                    {"gold": gold, "answer": answer, "rows": count}
                    for (gold, answer), count in _commonest(self._confusions, _CONFUSIONS)
                ],
            }
        return report

    def _compare(self, answer: Any, gold: Any) -> None:
        if isinstance(gold, dict) and isinstance(answer, dict):
            answer = {name: answer.get(name) for name in gold}
        else:
            answer = _part(answer, self._compared)
        if _comparable(answer) == (wanted := _comparable(gold)):
            self._right += 1
            return
        self._wrong += 1
        spelling = _short(_text(gold))
        if len(self._spellings) < _KINDS:
            spelling = self._spellings.setdefault(_short(str(wanted)), spelling)
        _count(self._confusions, (spelling, _short(_text(answer))))


def wilson(right: int, rows: int) -> tuple[float, float]:
    """Wilson's 95% interval, which holds for few rows and near 0 and 1 too."""
    square = _Z * _Z
    middle = (right + square / 2) / (rows + square)
    half = _Z * math.sqrt(right * (rows - right) / rows + square / 4) / (rows + square)
    return max(middle - half, 0.0), min(middle + half, 1.0)


def describe(report: Mapping[str, Any]) -> Iterator[str]:
    """The lines of a summary, from `AnswerCounts.report`."""
    for counts in report.get("counts", ()):
        rows, shown = counts["rows"], list(counts["answers"].items())[:_SHOWN_ANSWERS]
        each = [f"{answer!r} {count:,} ({count / rows:.0%})" for answer, count in shown]
        if rest := rows - sum(count for _, count in shown):
            each.append(f"others {rest:,}")
        of = f" for {counts['property']!r}" if "property" in counts else ""
        yield f"answers{of}: {', '.join(each)}"
    if not (gold := report.get("gold")):
        return
    if not gold["rows"]:
        yield f"no accuracy: no row has a right answer in {gold['column']!r}"
        return
    low, high = wilson(gold["right"], gold["rows"])
    line = (
        f"accuracy {gold['right'] / gold['rows']:.1%} (95% interval {low:.1%} to {high:.1%}): "
        f"{gold['right']:,} of {gold['rows']:,} agree with {gold['column']!r}"
    )
    line += f"; {gold['failed']:,} failed and count as wrong" * bool(gold["failed"])
    yield line + f"; {gold['without_gold']:,} without gold left out" * bool(gold["without_gold"])
    if confusions := gold["confusions"]:
        each = ["{gold!r} answered as {answer!r} {rows:,}".format_map(one) for one in confusions]
        yield f"commonest confusions: {', '.join(each)}"


def _schema(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    given = respelled(dict(fields)).get("json_schema")
    if given is None:
        return None
    return inlined(parse_request({"prompt": "-", "json_schema": given}).json_schema or {})


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def _has_few_values(schema: object) -> bool:
    if not isinstance(schema, dict):
        return False
    if "enum" in schema or "const" in schema or schema.get("type") in ("boolean", "null"):
        return True
    parts = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    return isinstance(parts, list) and all(map(_has_few_values, parts))


def _parsed(value: object) -> Any:
    if isinstance(value, str):
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            return msgspec.json.decode(value)
    return value


def _part(answer: Any, name: str) -> Any:
    return answer.get(name) if name and isinstance(answer, dict) else answer


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _comparable(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_comparable, value))
    text = _text(value)
    return _plain(text) if len(text) <= _CHARACTERS else " ".join(text.casefold().split())


@lru_cache(1024)
def _plain(text: str) -> str | Decimal:
    """Case and spacing make no difference, nor does the way to write a number or a truth."""
    text = " ".join(text.casefold().split())
    with suppress(InvalidOperation):
        if (number := Decimal(_TRUTHS.get(text, text))).is_finite() and "_" not in text:
            return number
    return text


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "null" if value is None else cell_text(value)


def _short(text: str) -> str:
    text = text.strip()
    text = text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS - 3]}..."
    return mended(text)


def _commonest(counts: Counter[Any], most: int) -> list[tuple[Any, int]]:
    """Ties do not go by the order in which the rows happened to finish."""
    return heapq.nsmallest(most, counts.items(), key=lambda each: (-each[1], each[0]))


def _count(counts: Counter[Any], key: object) -> None:
    if key in counts or len(counts) < _KINDS:
        counts[key] += 1
