"""A moved output, and another format of the same run."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from blockq.cli.backends import Shared
from blockq.producer.job.output.output import Output
from tests.cli.test_resume import texts, write
from tests.outputs.test_faults import kill
from tests.support.servers import eventually


@pytest.fixture
def run(blockq, engine):
    """Returns how many rows the model was asked."""
    write("a", "b")
    Path("far").mkdir()

    def asked(output, *words, source="a.csv"):
        before, outcome = len(engine.prompts), blockq("run", source, "-o", output, *words)
        assert outcome.status in (0, 1), outcome.err
        return len(engine.prompts) - before

    return asked


@pytest.mark.parametrize(
    ("old", "new"), [("o.jsonl", "far/n.jsonl"), ("o.parquet", "n.parquet"), ("o/", "far/n/")]
)
def test_moved_output_recomputes_nothing_and_takes_its_answers_along(run, command, old, new):
    run(old)
    record = command("about", old).out
    Path(old).rename(new)
    assert command("about", new).out == record
    assert (run(new), command("about", new).out) == (0, record)
    assert not list(Path().glob(".o*"))
    write("a", "b", "c")
    assert run(new) == 1


def test_output_that_was_moved_with_its_input_recomputes_nothing(run):
    run("o.csv")
    for name in ("a.csv", "o.csv"):
        shutil.move(name, "far")
    assert run("far/o.csv", source="far/a.csv") == 0


def test_renamed_output_keeps_its_answers_when_its_old_name_is_used_again(run):
    run("o.jsonl")
    Path("o.jsonl").rename("first.jsonl")
    assert (run("o.jsonl"), run("first.jsonl")) == (2, 0)


def test_extract_or_output_of_another_input_is_not_taken_for_a_moved_one(run, blockq):
    run("o.jsonl")
    write("x", name="b.csv")
    Path("some.jsonl").write_text(Path("o.jsonl").read_text().splitlines(True)[0])
    shutil.copy("o.jsonl", "copy.jsonl")
    assert blockq("run", "a.csv", "-o", "some.jsonl").status == 2
    assert blockq("run", "b.csv", "-o", "copy.jsonl").status == 2
    assert (texts(Path("some.jsonl")), texts(Path("copy.jsonl"))) == (["a"], ["a", "b"])
    assert (run("copy.jsonl"), run("o.jsonl")) == (0, 0)


def test_another_format_recomputes_nothing_and_has_the_same_record(run, command):
    assert [run(name) for name in ("o.jsonl", "o.parquet", "far/x.csv", "parts/")] == [2, 0, 0, 0]
    assert run("named.tsv", "--column", "answer") == 0
    record = json.loads(pq.read_metadata("o.parquet").metadata[b"blockq"])
    assert record == json.loads(command("about", "o.jsonl").out)


@pytest.mark.parametrize(
    "words",
    [("--tenant", "bob"), ("--template", "Say {prompt}"), ("--seed", 1), ("--system", "Be brief.")],
)
def test_another_format_takes_no_answer_of_another_question_or_tenant(run, words):
    assert [run("o.jsonl"), run("o.csv", *words), run("o.tsv", *words)] == [2, 2, 0]


def test_another_format_takes_no_answer_of_an_edited_row(run):
    run("o.jsonl")
    write("a", "c")
    assert (run("far/x.json"), run("o.jsonl")) == (1, 1)
    assert [row["text"] for row in json.loads(Path("far/x.json").read_text())] == ["a", "c"]


def test_another_format_takes_no_answer_of_another_server(run, monkeypatch):
    run("o.jsonl")
    monkeypatch.setattr(Shared, "circumstances", lambda _: "int8")
    assert (run("o.csv"), run("o.tsv")) == (2, 0)
    write("a", "b", "c")
    assert run("o.jsonl") == 1  # which now has answers of both
    Path(".o.csv.blockq").unlink(), Path(".o.tsv.blockq").unlink()
    assert run("o.json") == 3


def test_resume_file_of_a_table_is_not_taken_for_an_output(run, client):
    client.table(["a"], resume=".o.blockq")
    assert run("o.csv") == 2


def test_another_format_shows_the_same_failures(run):
    words = ("--json-schema", "{}", "--max-tokens", 1)
    write("[1 2")
    assert [run(name, *words) for name in ("o.jsonl", "o.csv", "o.csv")] == [1, 0, 1]


def test_second_output_of_one_format_is_a_run_of_its_own(run):
    assert [run(name) for name in ("1.jsonl", "1.csv", "2.jsonl", "3.csv")] == [2, 0, 2, 0]
    assert run("1.tsv") == 0
    times = {name: Path(name).read_text().replace("\t", ",") for name in ("1.csv", "1.tsv")}
    assert times["1.csv"] == times["1.tsv"]


def test_overwriting_or_deleting_gives_fresh_answers_whatever_else_has_them(run):
    assert (run("o.jsonl"), run("o.csv", "--overwrite")) == (2, 2)
    Path("o.csv").unlink()
    assert run("o.csv") == 2


def test_overwriting_gives_fresh_answers_after_stopping_a_run_that_took_others(
    run, blockq, monkeypatch
):
    run("o.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(Output, "add", kill)
        assert blockq("run", "a.csv", "-o", "o.csv").status == 130
    assert run("o.csv", "--overwrite") == 2


def test_answers_lie_only_beside_their_outputs_and_only_for_their_user(run):
    run("o.jsonl"), run("o.csv")
    assert all(path.is_symlink() or path.is_dir() for path in Path("state").rglob("*"))
    private = (".o.jsonl.blockq", ".o.csv.blockq", "state/blockq/outputs")
    assert not any(Path(name).stat().st_mode & 0o077 for name in private)


def test_output_of_a_killed_run_goes_on_under_another_name(run, start, on_queue, engine):
    write("a", "slow")
    engine.holding = True
    killed = start("run", "a.csv", "-o", "o.jsonl", *on_queue)
    eventually(lambda: engine.held and Path("o.jsonl").stat().st_size)
    eventually(lambda: list(Path("state").glob("blockq/outputs/*")))
    killed.kill()
    killed.wait()
    engine.holding = False
    Path("o.jsonl").rename("far/n.jsonl")
    assert (run("far/n.jsonl"), texts(Path("far/n.jsonl"))) == (0, ["a", "slow"])
    assert not list(Path().glob(".o*"))
