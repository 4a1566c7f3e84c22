"""The summary, the progress and the dry run of a recipe."""

import json
import logging
from pathlib import Path

import pytest

from blockq.cli import progress

RECIPE = """
[[step]]
column = "kind"
template = "{says}"
json_schema = { enum = ["bad", "good"] }
gold = "labels"

[[step]]
column = "why"
when = { kind = "bad" }
template = "{text} {kind}"
"""
RUN = ("run", "a.jsonl", "--steps", "recipe.toml", "--no-chat")


@pytest.fixture(autouse=True)
def files():
    rows = [("bad", "BAD", "x y"), ("good", "bad", "x"), ("good", "", "x"), ("bad", "bad", None)]
    lines = ({"says": json.dumps(a), "labels": b, "text": c} for a, b, c in rows)
    Path("a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    Path("recipe.toml").write_text(RECIPE)


def test_summary_and_progress_show_each_step(blockq, engine, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    for output in ("o.jsonl", "o.csv"):  # the second asks nothing, and counts the same
        err = blockq(*RUN, "-o", output).err
        assert "kind: answers: 'bad' 2 (50%), 'good' 2 (50%)" in err
        assert "kind: accuracy 66.7% (95% interval 20.8% to 93.9%): 2 of 3" in err
        assert "'bad' answered as 'good' 1" in err and "4 rows, 1 failed" in err
        assert "; kind: 4 done; why: 1 done, 1 failed, 2 skipped" in err


def test_table_logs_the_accuracy_where_it_is_seen(client, engine, caplog):
    rows = [{"prompt": "a", "seed": "A"}, {"prompt": "b", "seed": "c"}]
    client.table(rows, gold="seed")
    seen = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert any("answer: accuracy 50.0%" in line for line in seen)
    assert {each.seed for each in engine.requests} == {None}


def test_dry_run_follows_the_steps_and_calls_no_webhook(blockq, engine):
    outcome = blockq(*RUN, "--dry-run", "--webhook", "http://127.0.0.1/never")
    (report,) = outcome.rows
    assert (report["rows"], report["failing_rows"], report["prompt_tokens"]) == (4, 1, 7)
    assert report["steps"] == [
        {"column": "kind", "requests": 4, "prompt_tokens": 4},
        {"column": "why", "requests": 1, "prompt_tokens": 3},
    ]
    assert """step 'why', as the model sees it: 'x y "bad"'""" in outcome.err
    assert report["seconds"] > 0 and not any(each.webhook for each in engine.requests)


def test_dry_run_without_a_worker_does_not_guess_at_later_steps(blockq):
    (report,) = blockq(*RUN, "--dry-run").rows
    assert [step["requests"] for step in report["steps"]] == [4, None]
    assert (report["failing_rows"], report["seconds"]) == (0, None)
