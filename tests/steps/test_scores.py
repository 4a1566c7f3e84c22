"""A table's rows come with the scores of their labels only on request."""

import csv
import dataclasses
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from blockq.producer.tables.prompts.recipe import Recipe
from blockq.protocol.request import parse_request

ROWS = [{"text": "a"}, {"text": "b"}]
SCORES = {"x": -1.0, "y": -2.0}
ASK = {"template": "{text}", "labels": list(SCORES)}
RUN = ("run", "a.csv", "--template", "{text}", "--labels", "x,y", "-o", "out.csv")


@pytest.fixture(autouse=True)
def scoring(engine, monkeypatch):
    finish = engine._finish

    def scored(echo):
        scores = SCORES if echo.task.request.scores else None
        return dataclasses.replace(finish(echo), scores=scores)

    monkeypatch.setattr(engine, "_finish", scored)


def forget_note(path):
    """As a release did that had no field `scores`."""
    with closing(sqlite3.connect(path)) as db, db:
        assert db.execute("DELETE FROM notes WHERE name = 'scores'").rowcount


def test_rows_run_again_only_for_scores_that_they_lack(client, engine):
    assert client.table(ROWS, **ASK, resume="kept")[0] == {"text": "a", "answer": "a"}
    assert engine.asked() == ["a", "b"]
    assert client.table(ROWS, **ASK, resume="kept", scores=True)[0]["answer_scores"] == SCORES
    assert engine.asked() == ["a", "b"]
    assert client.table(ROWS, **ASK, resume="kept")[0] == {"text": "a", "answer": "a"}
    assert engine.asked() == []


def test_step_has_its_own_choice(client):
    steps = [ASK | {"column": "one", "scores": True}, ASK | {"column": "two"}]
    (row,) = client.table(ROWS[:1], steps=steps)
    assert row == {"text": "a", "one": "a", "one_scores": SCORES, "two": "a"}


@pytest.mark.parametrize(
    ("cells", "asked"), [([True, False], [True, False]), ([1, 0], [False] * 2)]
)
def test_column_is_the_field_only_if_it_holds_true_and_false(client, engine, cells, asked):
    rows = [{"prompt": text, "scores": cell} for text, cell in zip("ab", cells, strict=True)]
    client.table(rows, labels=["x", "y"])
    assert {each.prompt: each.scores for each in engine.requests} == {"a": asked[0], "b": asked[1]}


def test_column_of_other_scores_stays_data(client):
    frame = pd.DataFrame({"prompt": ["a", "b"], "scores": [np.ones(2), {"x": 0.5}]})
    assert list(client.table(frame, labels=["x", "y"])) == ["prompt", "scores", "answer"]


def test_run_that_began_with_scores_unasked_goes_on_with_them(blockq, engine):
    def scores():
        with Path("out.csv").open(encoding="utf-8-sig") as file:
            return [bool(row.get("scores")) for row in csv.DictReader(file)]

    Path("a.csv").write_text("text\na\n")
    blockq(*RUN, "--scores")
    forget_note(".out.csv.blockq")
    Path("a.csv").write_text("text\na\nb\n")
    blockq(*RUN)
    assert (scores(), engine.asked()) == ([True, True], ["a", "b"])
    blockq(*RUN, "--no-scores")
    assert (scores(), engine.asked()) == ([False, False], [])


def test_kept_job_that_was_stored_without_the_field_has_scores():
    stored = Path(__file__).parents[1] / "samples/steps-1/recipe.json"
    assert Recipe.from_json(stored.read_bytes()).scores
    assert not Recipe.from_json(Recipe().to_json()).scores


def test_request_without_labels_is_the_same_with_either_value():
    assert parse_request({"prompt": "a", "scores": False}) == parse_request({"prompt": "a"})
