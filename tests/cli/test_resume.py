import json
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from blockq.producer.job.table.resume import _holds
from blockq.protocol import codec
from blockq.protocol.request import parse_request
from blockq.protocol.result import Result
from tests.cli.shell import json_lines
from tests.files.counting import engine as engine
from tests.support.roles import Roles
from tests.support.servers import RedisServer, eventually

OUT, RESUME_FILE = Path("out.jsonl"), Path(".out.jsonl.blockq")
RUN = ("run", "a.csv", "-o", OUT)
CANNOT_START = ("--model", "another", "--upstream", "not a url")


def write(*prompts, name="a.csv"):
    Path(name).write_text("\n".join(["prompt", *prompts]))


def texts(path=OUT):
    return [row["text"] for row in json_lines(path.read_text())]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("to_file", [True, False])
def test_stopped_run_repeats_no_row_even_one_finished_out_of_order(
    blockq, start, on_queue, engine, link, how, to_file
):
    prompts = ["first", "slow", *map(str, range(40))]
    write(*prompts)
    words, engine.holding = RUN if to_file else RUN[:2], True
    run = start(*words, *on_queue)
    # A result leaves Redis once the run has stored it.
    eventually(lambda: link.call("HLEN", link.keys["records"]) == 1 and len(engine.prompts) == 42)
    eventually(lambda: not link.call("KEYS", link.keys.out("*")))
    run.send_signal(how)
    assert run.wait() == (-how if how == signal.SIGKILL else 128 + how)
    assert "Traceback" not in run.err
    engine.holding = False
    again = blockq(*words)
    assert (texts() if to_file else [row["text"] for row in again.rows]) == prompts
    assert sorted(engine.prompts) == sorted(prompts)
    assert "41 kept from an earlier run" in again.err


def test_next_run_frees_a_redis_that_is_full_of_its_results(start, tmp_path):
    write("a", "b", "c")
    with RedisServer(tmp_path / "redis") as server, closing(Roles(server.url, "default")) as roles:
        run = start(*RUN, "--redis", server.url)
        eventually(lambda: "still waiting" in run.err)
        run.kill()
        run.wait()
        roles.aggregator()
        roles.worker()
        eventually(lambda: len(server.admin.keys("*:out:*")) == 3)
        server.admin.config_set("maxmemory", 1)
        assert start(*RUN, "--redis", server.url).wait(60) == 0
        assert (texts(), server.admin.keys("*:out:*")) == (["a", "b", "c"], [])


def test_killed_private_run_keeps_what_it_had_written(command, start):
    prompts = [f"row {number}" for number in range(8000)]
    write(*prompts)
    run = start(*RUN, "--model", "blockq:echo")
    eventually(lambda: OUT.exists() and OUT.stat().st_size)
    run.kill()
    run.wait()
    written = OUT.read_bytes()
    assert command(*RUN, "--model", "blockq:echo").status == 0
    assert OUT.read_bytes().startswith(written)  # a row that ran again would have other times
    assert texts() == prompts


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_output_that_was_cut_anywhere_is_made_whole(blockq, engine, kept):
    write("a", "b", "c")
    blockq(*RUN)
    whole = OUT.read_bytes()
    OUT.write_bytes(whole[:kept])
    assert blockq(*RUN).status == 0
    assert (OUT.read_bytes(), len(engine.prompts)) == (whole, 3)


def test_only_edited_and_new_rows_run_again(blockq, engine):
    write("a", "b", "c", "same", "gone", "gone too")
    blockq(*RUN)
    engine.prompts.clear()
    write("new", "a", "B", "c", "same", "same")
    blockq(*RUN, "--priority", "normal")
    assert texts() == ["new", "a", "B", "c", "same", "same"]
    assert sorted(engine.prompts) == ["B", "new", "same"]
    write("c")
    blockq(*RUN)
    assert texts() == ["c"]


def test_row_runs_again_when_a_flag_or_its_named_prompt_changes(blockq, engine, client):
    write("a b")
    client.add_prompt("p", "old ")
    blockq(*RUN, "--prefix", "p")
    client.add_prompt("p", "new ")
    blockq(*RUN, "--prefix", "p")
    assert texts() == ["new a b"]
    blockq(*RUN, "--prefix", "p", "--max-tokens", 2)
    assert texts() == ["new a"]


def test_answers_of_another_model_are_not_kept(blockq, command, engine):
    write("a")
    blockq(*RUN)
    outcome = command(*RUN, *CANNOT_START)
    assert outcome.status == 2 and "--upstream" in outcome.err
    assert texts() == ["a"]
    assert "serving" not in command(*RUN, "--model", "blockq:echo").err  # nothing left to start for


def test_failed_row_is_tried_again(blockq, engine):
    Path("a.csv").write_text("prompt,logprobs\na,1\n")
    prepared = []
    prepare, engine.prepare = engine.prepare, lambda task: prepared.append(task) or prepare(task)
    assert [blockq(*RUN).status for _ in range(2)] == [1, 1]
    assert len(prepared) == 2


def test_files_that_share_ids_keep_their_own_results(blockq, start, on_queue, engine):
    Path("a.csv").write_text("id,prompt\n1,slow\n2,from a\n")
    Path("b.csv").write_text("id,prompt\n1,from b\n1,also b\n")
    engine.holding = True
    first = start(*RUN, *on_queue)
    eventually(lambda: engine.held)
    assert [row["text"] for row in blockq("run", "b.csv").rows] == ["from b", "also b"]
    twin = blockq(*RUN)
    assert twin.status == 2 and "another `blockq run`" in twin.err
    engine.holding = False
    assert first.wait() == 0
    assert texts() == ["slow", "from a"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (RESUME_FILE.unlink, "not the output of an earlier run"),
        (lambda: OUT.write_text("my notes"), "did not write"),
        (lambda: OUT.write_text(OUT.read_text() + "my notes"), "did not write"),
        (lambda: OUT.write_text(OUT.read_text().replace('"b"', '"mine"')), "did not write"),
    ],
)
def test_file_that_is_not_its_own_output_is_left_alone(blockq, engine, change, message):
    write("a", "b")
    blockq(*RUN)
    change()
    before = OUT.read_bytes()
    outcome = blockq(*RUN)
    assert (outcome.status, OUT.read_bytes()) == (2, before)
    assert message in outcome.err
    assert (blockq(*RUN, "--overwrite").status, texts()) == (0, ["a", "b"])


def test_output_of_another_input_and_the_input_itself_are_left_alone(blockq, engine):
    write("a")
    write("b", name="b.csv")
    Path("link.csv").symlink_to("b.csv")
    blockq(*RUN)
    assert "another input" in blockq("run", "b.csv", "-o", OUT).err
    assert "is the input" in blockq("run", "b.csv", "-o", "link.csv", "--overwrite").err
    assert (texts(), Path("b.csv").read_text()) == (["a"], "prompt\nb")


def test_deleting_or_overwriting_a_finished_output_starts_afresh(blockq, engine):
    write("a")
    blockq(*RUN)
    OUT.unlink()
    blockq(*RUN)
    blockq(*RUN, "--overwrite")
    assert engine.prompts == ["a"] * 3


def test_run_that_cannot_start_leaves_no_files(command):
    write("a")
    assert command(*RUN, *CANNOT_START).status == 2
    assert [path.name for path in Path().iterdir()] == ["a.csv"]


def test_resume_file_of_a_later_release_is_refused(blockq, engine):
    write("a")
    blockq(*RUN)
    with closing(sqlite3.connect(RESUME_FILE)) as db:
        db.execute("PRAGMA user_version = 99")
    assert "upgrade blockq" in blockq(*RUN).err


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_stored_resume_file_still_resumes(blockq, version):
    samples = Path(__file__).parents[1] / f"samples/run-{version}"
    shutil.copy(samples / "a.csv", "a.csv")
    with closing(sqlite3.connect(RESUME_FILE)) as db:
        db.executescript((samples / "resume.sql").read_text())
    shutil.copy(samples / "out.jsonl", OUT)
    assert "3 kept from an earlier run" in blockq(*RUN).err
    assert texts() == ["one", "two", "two"]


def schema(*names):
    return "--json-schema", json.dumps({"properties": dict.fromkeys(names, True)})


def test_another_order_of_a_schemas_keys_runs_the_rows_again(blockq, engine):
    write("a")
    for order, runs in (("xy", 1), ("xy", 1), ("yx", 2)):
        blockq(*RUN, *schema(*order))
        assert len(engine.prompts) == runs


def test_resume_file_of_format_1_keeps_answers_that_have_the_schemas_order(blockq, engine):
    answer = '{"x":1,"y":2}'
    write(answer)
    blockq(*RUN, *schema("x", "y"), "--max-tokens", 9)
    fields = {"prompt": answer, "max_tokens": 9, "json_schema": json.loads(schema("x", "y")[1])}
    unordered = codec.fingerprint(parse_request(fields)).partition(".")[0]
    with closing(sqlite3.connect(RESUME_FILE)) as db:
        db.execute("UPDATE results SET key = ?", [codec.digest(f'["{unordered}","",""]'.encode())])
        db.executescript(
            "ALTER TABLE results DROP COLUMN identity; ALTER TABLE results DROP COLUMN max_tokens;"
            "ALTER TABLE run DROP COLUMN rows; DROP TABLE in_flight; DROP TABLE notes;"
            "PRAGMA user_version = 1"
        )
    for order, runs in (("xy", 1), ("xy", 1), ("yx", 2), ("yx", 2)):
        assert blockq(*RUN, *schema(*order), "--max-tokens", 9).status == 0
        assert len(engine.prompts) == runs


def test_raising_max_tokens_runs_only_the_answers_that_were_cut_off(blockq, engine):
    long = '{"x": 1, "y": [2, 3]}'
    write('{"x":0}', long)
    words = (*RUN, *schema("x", "y"), "--spread", "--max-tokens")
    first = blockq(*words, 3)
    assert first.status == 1 and "the JSON is incomplete: max_tokens" in first.err
    assert [row["x"] for row in json_lines(OUT.read_text())] == [0, None]
    assert blockq(*words, 30).status == 0
    assert [(row["x"], row["y"]) for row in json_lines(OUT.read_text())] == [(0, None), (1, [2, 3])]
    assert engine.prompts[2:] == [long]
    assert "1 failed" in blockq(*words, 3).err
    assert engine.prompts[2:] == [long, long]


def test_plain_text_that_max_tokens_cut_is_kept_under_that_limit(blockq, engine):
    write("a b c")
    for limit, text, runs in ((2, "a b", 1), (9, "a b c", 2), (2, "a b", 2)):
        outcome = blockq(*RUN, "--max-tokens", limit)
        assert (outcome.status, texts(), len(engine.prompts)) == (0, [text], runs)
        assert ("1 cut off by max_tokens" in outcome.err) == (limit == 2)


def test_row_that_only_scored_its_prompt_is_kept_until_a_text_is_wanted():
    scored = Result(id="a", status="done", finish_reason="length")
    assert _holds(scored, 0, 0) and not _holds(scored, 0, 256)


def test_rows_of_a_limited_run_are_kept_for_the_whole_one(blockq, engine):
    write("a", "b", "c")
    blockq(*RUN, "--limit", 2)
    assert texts() == ["a", "b"]
    blockq(*RUN)
    assert texts() == sorted(engine.prompts) == ["a", "b", "c"]
