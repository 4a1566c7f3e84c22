"""Resuming never mixes two jobs: two models' answers, or two commands' rows."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from tests.cli.test_resume import OUT, RESUME_FILE, RUN, texts, write
from tests.files.counting import Counting
from tests.files.counting import engine as engine
from tests.support.servers import eventually


@pytest.fixture
def serve(roles):
    """Swaps the queue's model for one of the same name, with these weights."""
    roles.aggregator()
    stoppers = []

    def swap(weights, holding=False):
        while stoppers:
            stoppers.pop()()
        engine = Counting()
        engine.info = replace(engine.info, identity=weights, identities={"blockq:echo": weights})
        engine.holding = holding
        stoppers.append(roles.worker(engine, replace_model=True))
        return engine

    return swap


def waiting(link):
    return link.call("HLEN", link.keys["records"])


def test_retrained_model_answers_every_row_again(blockq, serve):
    write("a", "b")
    for weights, answered in (("old", 2), ("old", 0), ("new", 2), ("old", 0)):
        engine = serve(weights)
        assert (blockq(*RUN).status, len(engine.prompts)) == (0, answered)


def test_rows_that_the_old_model_finished_while_the_run_was_away_run_again(
    blockq, start, on_queue, serve, link
):
    write("slow")
    old = serve("old", holding=True)
    run = start(*RUN, *on_queue)
    eventually(lambda: old.held)
    run.kill()
    run.wait()
    old.holding = False
    eventually(lambda: not waiting(link))
    new = serve("new")
    assert (blockq(*RUN).status, new.prompts) == (0, ["slow"])


def test_run_stops_when_its_model_is_swapped(blockq, start, on_queue, serve):
    write("a", "slow")
    serve("old", holding=True)
    run = start(*RUN, *on_queue)
    eventually(lambda: OUT.exists() and OUT.stat().st_size)
    new = serve("new")
    assert run.wait() == 2 and "model has changed" in run.err
    assert (blockq(*RUN).status, texts(), new.prompts) == (0, ["a", "slow"], ["slow", "a"])


def test_released_results_adopt_the_weights_that_they_first_resume_under(blockq, serve):
    samples = Path(__file__).parents[1] / "samples/run-2"
    shutil.copy(samples / "a.csv", "a.csv")
    shutil.copy(samples / "out.jsonl", OUT)
    with closing(sqlite3.connect(RESUME_FILE)) as db:
        db.executescript((samples / "resume.sql").read_text())
    for weights, answered in (("first", 0), ("second", 3), ("first", 0)):
        engine = serve(weights)
        assert (blockq(*RUN).status, len(engine.prompts)) == (0, answered)


def test_rows_that_a_changed_command_no_longer_wants_are_cancelled(start, on_queue, roles, link):
    write(*map(str, range(50)))
    roles.aggregator()
    queued = set()
    for attempt in "abc":
        run = start(*RUN, *on_queue, "--no-chat", "--template", attempt + " {prompt}")
        eventually(lambda: len(set(link.call("HKEYS", link.keys["records"])) - queued) == 50)
        queued.update(link.call("HKEYS", link.keys["records"]))
        if attempt != "c":
            run.kill()
            run.wait()
    roles.worker(engine := Counting())
    assert run.wait() == 0
    assert sorted(engine.prompts) == sorted(texts()) == sorted(f"c {n}" for n in range(50))
    assert not link.call("KEYS", link.keys.out("*"))


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_limit_never_shortens_a_finished_output(blockq, engine, name):
    write("a", "b", "c")
    words = ("run", "a.csv", "-o", name)
    blockq(*words)
    whole = Path(name).read_bytes()
    assert (blockq(*words, "--limit", 1).status, Path(name).read_bytes()) == (0, whole)
    trial = (*words, "--limit", 1, "--template", "{prompt}!")
    refused = blockq(*trial)
    assert (refused.status, Path(name).read_bytes()) == (2, whole) and "3 rows" in refused.err
    assert blockq(*trial, "--overwrite").status == 0
    assert engine.prompts[3:] == ["a!"]
