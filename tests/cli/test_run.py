import csv
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from blockq.store.queue.results import due_webhooks, read_results
from tests.cli.shell import json_lines
from tests.support.servers import RedisServer, eventually


def write_rows(name, *rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_rows_come_back_in_order_with_their_other_columns(blockq, echo_pipeline):
    texts = [" ".join(["w"] * (1 + 7 * n % 13) + [str(n)]) for n in range(4500)]
    write_rows("a.jsonl", *({"text": text, "tags": [1]} for text in texts))
    outcome = blockq("run", "a.jsonl", "--template", "Q {text}")
    assert outcome.status == 0
    assert [(row["id"], row["text"], row["input_text"], row["tags"]) for row in outcome.rows] == [
        (str(number), f"Q {text}", text, [1]) for number, text in enumerate(texts, 1)
    ]
    assert "4,500 requests, 0 failed" in outcome.err and "tokens/s" in outcome.err


def test_run_leaves_no_results_in_redis_and_no_resume_file(blockq, echo_pipeline, link, tmp_path):
    write_rows("a.jsonl", "a", "b")
    assert len(blockq("run", "a.jsonl").rows) == 2
    assert link.call("KEYS", link.keys.out("*")) == []
    assert list((tmp_path / "state/blockq/runs").iterdir()) == []


def test_bad_rows_become_error_rows_and_the_status_is_1(blockq, echo_pipeline):
    Path("a.jsonl").write_text(
        '{"prompt": "a"}\n\n{oops\n{"id": "x", "prompt": "b", "n": 0, "topic": "t"}\n'
        '{"prompt": "c", "prefix": "nobody"}\n{"prompt": "d", "logprobs": 1}\n{"prompt": "e"}\n'
    )
    outcome = blockq("run", "a.jsonl")
    rows = outcome.rows
    assert outcome.status == 1
    assert [row.get("error_code") or row["text"] for row in rows] == [
        *("a", "malformed", "invalid_request", "unknown_prefix", "unsupported", "e")
    ]
    assert rows[1]["error"].startswith("line 3: ")
    assert (rows[2]["id"], rows[2]["topic"]) == ("x", "t")


def test_openai_batch_file_is_answered_in_its_format(blockq, echo_pipeline):
    row = {"method": "POST", "url": "/v1/chat/completions"}
    body = {"messages": [{"role": "user", "content": "a b c"}], "max_tokens": 2}
    bad = row | {"custom_id": "two", "body": body | {"functions": [{}]}}
    write_rows("a.jsonl", row | {"custom_id": "one", "body": body}, bad)
    good, failed = blockq("run", "a.jsonl").rows
    reply = good["response"]["body"]
    assert (good["custom_id"], good["error"], reply["model"]) == ("one", None, "blockq:echo")
    assert reply["choices"][0]["message"]["content"] == "a b"
    assert (failed["custom_id"], failed["error"]["code"]) == ("two", "unsupported")


def test_csv_cells_stay_text_in_a_spreadsheet(blockq, echo_pipeline):
    row = {"id": "@id", "prompt": " =1+1", "+name": "-cmd", "delta": "-5", "note": 'é;"x"\ny'}
    write_rows("a.jsonl", row)
    assert blockq("run", "a.jsonl", "-o", "out.csv").status == 0
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        (found,) = csv.DictReader(file)
    wanted = {"id": "@id", "text": "' =1+1", "'+name": "'-cmd", "delta": "-5", "note": row["note"]}
    assert {name: found[name] for name in wanted} == wanted


def test_output_line_is_one_line_for_any_reader(blockq, echo_pipeline):
    write_rows("a.jsonl", "a\u2028b\x85c")
    assert [row["text"] for row in blockq("run", "a.jsonl").rows] == ["a\u2028b\x85c"]


def test_one_prompt_prints_its_text_or_fails(blockq, echo_pipeline):
    assert blockq("run", "--prompt", "a b c", "--max-tokens", 2, "--n", 2).out == "a b\na b\n"
    failed = blockq("run", "--prompt", "a", "--logprobs", 1)
    assert (failed.status, failed.out) == (1, "")
    assert blockq("run", "--prompt", "a", "-o", "out.jsonl").status == 0
    assert json_lines(Path("out.jsonl").read_text())[0]["text"] == "a"


def test_short_ttl_loses_no_row(blockq, echo_pipeline):
    write_rows("a.jsonl", "a")
    assert blockq("run", "a.jsonl", "--ttl", 0.001).rows[0]["text"] == "a"


def test_end_of_the_file_flushes_a_static_worker(blockq, roles):
    roles.aggregator(block_size=16)
    roles.worker(batching="static")
    write_rows("a.jsonl", *map(str, range(19)))
    assert len(blockq("run", "a.jsonl").rows) == 19


def test_full_queue_slows_the_run_and_fails_no_row(blockq, roles):
    roles.aggregator(max_backlog=20)
    roles.worker()
    write_rows("a.jsonl", *map(str, range(150)))
    outcome = blockq("run", "a.jsonl")
    assert [row["text"] for row in outcome.rows] == list(map(str, range(150)))
    assert "waiting for room" in outcome.err


def test_run_says_what_it_waits_for_and_outlasts_a_redis_that_lost_all(start, tmp_path):
    write_rows("a.jsonl", "a", "b")
    with RedisServer(tmp_path / "redis") as server:
        run = start("run", "a.jsonl", "--redis", server.url)
        eventually(lambda: "has no worker and no aggregator" in run.err)
        server.restart()
        start("aggregator", "--redis", server.url)
        start("worker", "--model", "blockq:echo", "--redis", server.url)
        assert [row["text"] for row in json_lines(run.stdout.read())] == ["a", "b"]
        assert run.wait() == 0


def test_reader_that_goes_away_ends_the_run_quietly(start, on_queue, echo_pipeline):
    run = start("run", "-", *on_queue, stdin=subprocess.PIPE)
    run.stdin.write("a few words\n" * 3000)
    run.stdin.close()
    assert json.loads(run.stdout.readline())["text"] == "a few words"
    run.stdout.close()
    assert (run.wait(), run.err) == (141, "")


def test_terminal_gets_a_progress_bar(on_queue, echo_pipeline, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    write_rows("a.jsonl", "a", "b", "c")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "blockq", "run", "a.jsonl", "-o", "out.jsonl", *on_queue]
    screen = b""
    with subprocess.Popen(command, stderr=theirs), open(ours, "rb", 0) as terminal:
        os.close(theirs)
        with suppress(OSError):
            while data := terminal.read(4096):
                screen += data
    assert b"0/3" in screen and b"3 requests, 0 failed" in screen


def test_private_pipeline_answers_with_the_default_model_and_says_so(command):
    question = "What is the capital of France?"
    outcome = command("run", "--chat", "--prompt", question, "--temperature", 0, "--max-tokens", 12)
    assert outcome.status == 0 and "Paris" in outcome.out
    assert "default model, HuggingFaceTB/SmolLM2-135M-Instruct" in outcome.err


def test_half_a_surrogate_pair_costs_only_its_row_in_every_output(blockq, echo_pipeline):
    half = "cut \ud83d"
    places = ({"prompt": half}, {"note": half}, {half: 1}, {"id": half}, {"metadata": [half]})
    write_rows("a.jsonl", *({"prompt": "a"} | place for place in places), "fine")
    for kind in ("jsonl", "csv"):
        outcome = blockq("run", "a.jsonl", "--output-format", kind)
        assert (outcome.status, outcome.out.count("surrogate pair")) == (1, 5)
        assert "6 requests, 5 failed" in outcome.err


def test_columns_of_the_input_and_of_the_result_keep_out_of_each_others_way(blockq, echo_pipeline):
    write_rows("a.jsonl", {"text": "a", "status": "new", "reasoning": "mine", "seed": 1})
    (row,) = blockq("run", "a.jsonl", "--template", "Q {text}").rows
    wanted = {
        "text": "Q a",
        "input_text": "a",
        "input_status": "new",
        "reasoning": "mine",
        "seed": 1,
    }
    assert wanted.items() <= row.items()
    (row,) = blockq("run", "a.jsonl", "--template", "Q {text}", "--column", "reply").rows
    assert {
        "reply": "Q a",
        "text": "a",
        "status": "new",
        "reply_status": "done",
    }.items() <= row.items()
    refused = blockq("run", "a.jsonl", "--template", "Q {text}", "--column", "text")
    assert refused.status == 2 and "has a column of that name" in refused.err


def test_result_stays_for_its_webhook_and_a_failed_row_still_runs_again(blockq, roles, link):
    write_rows("a.jsonl", "a", {"prompt": "b", "logprobs": 1})
    roles.aggregator()
    roles.worker()
    for announced in (2, 3):
        blockq("run", "a.jsonl", "-o", "out.jsonl", "--webhook", "http://127.0.0.1/hook")
        ids = [due.request_id for due in due_webhooks(link, 1)]
        assert len(read_results(link, ids)) == announced
