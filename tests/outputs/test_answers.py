"""The counts of answers, and their accuracy."""

import enum
import json
import math

import pydantic
import pytest

from blockq.producer.job.table.answers import AnswerCounts, describe, wilson
from blockq.protocol.result import Result, error_result


def report(fields, *pairs, gold="truth"):
    counts = AnswerCounts(fields, gold)
    for answer, cell in pairs:
        failed = error_result("a", "cut_off", "no")
        counts.add(failed if answer is None else Result(id="a", status="done", text=answer), cell)
    return json.loads(json.dumps(counts.report()))


@pytest.mark.parametrize(
    ("right", "rows", "interval"),  # as in Newcombe's paper of 1998
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_interval_is_wilsons(right, rows, interval):
    assert wilson(right, rows) == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize(
    ("answer", "cell", "right"),
    [
        *[("Very good", " very  GOOD\n", 1), ("1", 1, 1), ("1", 1.0, 1), ("0.50", ".5", 1)],
        *[("Yes", True, 1), ("false", False, 1), ("no", 0, 1), ("é", "É".encode(), 1)],
        *[("nan", "NaN", 1), ("yes", False, 0), ("1", 2, 0), ("good", "very good", 0)],
        (str(2**60), 2**60 + 1, 0),
    ],
)
def test_right_answer_may_be_written_in_another_way(answer, cell, right):
    gold = report({}, (answer, cell))["gold"]
    assert (gold["rows"], gold["right"]) == (1, right)


def test_failed_row_is_wrong_and_one_without_gold_is_left_out():
    wrong = [("b", "a"), ("b", "A "), ("a", "b")]
    empty = [("a", None), ("a", " "), (None, math.nan)]
    assert list(
        describe(report({"labels": ["a", "b"]}, ("a", "a"), (None, "a"), *wrong, *empty))
    ) == [
        "answers: 'a' 4 (67%), 'b' 2 (33%)",
        "accuracy 20.0% (95% interval 3.6% to 62.4%): 1 of 5 agree with 'truth'; "
        "1 failed and count as wrong; 3 without gold left out",
        "commonest confusions: 'a' answered as 'b' 2, 'b' answered as 'a' 1",
    ]
    assert "no accuracy" in next(describe(report({}, *empty)))


def test_enum_is_counted_also_as_a_property_and_free_text_is_not():
    class Verdict(pydantic.BaseModel):
        why: str
        kind: enum.Enum("Kind", {"a": "a", "b": "b"})
        sure: bool | None

    answer = json.dumps({"why": "so", "kind": "a", "sure": True})
    found = report({"json_schema": Verdict}, (answer, "A"), (answer, "b"), gold="kind")
    assert [(each["property"], each["answers"]) for each in found["counts"]] == [
        *(("kind", {"a": 2}), ("sure", {"true": 2}))
    ]
    assert found["gold"]["accuracy"] == 0.5
    assert report({"json_schema": Verdict}, (answer, '{"sure": true}'))["gold"]["right"] == 1
    found = report({"json_schema": {"enum": ["a", "b"]}}, ('"a"', "a"))
    assert (found["counts"][0]["answers"], found["gold"]["right"]) == ({"a": 1}, 1)
    assert report({}, ("a", None), gold=None) == {}
