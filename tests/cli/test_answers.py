"""Status 0 means that the table is right: what is asked by default, and which answers fail."""

import base64
import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from blockq.producer.tables.unusable import judged
from blockq.protocol.request import parse_request
from blockq.protocol.result import Result
from tests.cli.shell import json_lines
from tests.files.counting import Counting
from tests.files.counting import engine as engine
from tests.support.pictures import picture, saved
from tests.support.servers import eventually

ASKED = ("run", "a.jsonl", "--template", "{q}")
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
OBJECT = {"json_schema": {"type": "object"}}
CALLS = {"tools": [{"function": {"name": "f"}}]}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def write(*rows):
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def base_model():
    engine = Counting()
    engine.info = replace(engine.info, chat=False)
    return engine


@pytest.mark.parametrize(("flags", "chats"), [((), True), (("--no-chat",), False)])
def test_template_makes_a_chat_unless_told_not_to(blockq, engine, flags, chats):
    write({"q": "a"})
    assert blockq(*ASKED, *flags).status == 0
    (request,) = engine.requests
    assert (request.open_ended, request.prompt) == (chats, None if chats else "a")


def test_prompt_column_stays_raw_and_a_raw_prompt_has_no_system_message(blockq, engine):
    write({"prompt": "a"})
    assert blockq("run", "a.jsonl").status == 0 and engine.requests[0].prompt == "a"
    assert "needs a chat" in blockq("run", "a.jsonl", "--no-chat", "--system", "Be brief.").err


def test_template_stays_raw_for_a_base_model_even_if_its_worker_comes_later(
    start, on_queue, roles, link
):
    write({"q": "a"}, {"q": "b"})
    run = start(*ASKED, *on_queue)
    roles.aggregator()
    eventually(lambda: link.call("HLEN", link.keys["records"]) == 2)
    roles.worker(engine := base_model())
    assert [row["text"] for row in json_lines(run.communicate()[0])] == ["a", "b"]
    assert sorted(request.prompt for request in engine.requests[-2:]) == ["a", "b"]
    assert not link.call("KEYS", link.keys.out("*"))


@pytest.mark.parametrize(
    ("fields", "answer", "code"),
    [
        (CHAT | OBJECT | {"max_tokens": 2}, {"text": '{"a', "finish_reason": "length"}, "cut_off"),
        (CHAT | OBJECT | {"stop": "}"}, {"text": '{"a": 1'}, "cut_off"),
        (CHAT | OBJECT | {"max_tokens": 2}, {"text": "12", "finish_reason": "length"}, "cut_off"),
        (CHAT | OBJECT | {"max_tokens": 2}, {"text": "{}", "finish_reason": "length"}, None),
        (CHAT | OBJECT | {"stop": "."}, {"text": "{}"}, None),
        (CHAT | {"max_tokens": 2}, {"text": "So it", "finish_reason": "length"}, None),
        (CHAT, {"text": "So it", "finish_reason": "length"}, "cut_off"),  # by the context
        ({"prompt": "a"}, {"text": "So it", "finish_reason": "length"}, None),
        (CHAT, {"text": "\n", "reasoning": "Hm"}, "empty_answer"),
        (CHAT | {"max_tokens": 2}, {"reasoning": "Hm", "finish_reason": "length"}, "empty_answer"),
        ({"prompt": "a"}, {}, "empty_answer"),
        ({"prompt": "a"}, {"text": "\n" * 256, "finish_reason": "length"}, "empty_answer"),
        ({"prompt": "a", "max_tokens": 1}, {"text": " ", "finish_reason": "length"}, None),
        ({"prompt": "a", "max_tokens": 0, "prompt_logprobs": 0}, {}, None),
        (CHAT, {"text": "la la", "finish_reason": "repetition"}, "repetition"),
        (CHAT | CALLS, {"tool_calls": [CALL], "finish_reason": "tool_calls"}, None),
        (
            CHAT | CALLS | {"tool_choice": "required", "max_tokens": 2},
            {"text": '{"na', "finish_reason": "length"},
            "cut_off",
        ),
    ],
)
def test_answer_of_no_use_fails_its_row(fields, answer, code):
    made = Result(id="a", status="done", **{"finish_reason": "stop"} | answer)
    result = judged(parse_request(fields), made)
    assert (result.status, result.error_code) == ("error" if code else "done", code)


def test_one_unusable_variant_fails_its_row():
    good = {"index": 0, "text": "a", "finish_reason": "stop", "completion_tokens": 1}
    made = Result(id="a", status="done", text="a", choices=[good, good | {"index": 1, "text": ""}])
    error = judged(parse_request({"prompt": "a", "n": 2}), made).error
    assert error.startswith("variant 1: ") and "--chat" in error


def test_single_prompt_with_an_unusable_answer_fails(blockq, engine):
    outcome = blockq("run", "--prompt", '{"a": 1}', "--json-schema", "{}", "--max-tokens", 1)
    assert (outcome.status, outcome.out) == (1, "") and "cut_off" in outcome.err


@pytest.mark.parametrize("form", ["jsonl", "csv", "xlsx", "parquet"])
@pytest.mark.parametrize("column", [None, "reply"])
def test_failed_row_fails_in_the_next_runs_template_too(blockq, engine, form, column):
    write({"q": "{}", "note": ""}, {"q": '{"a": 1}', "note": ""})
    flags = ("--json-schema", "{}", "--max-tokens", 1, *(("--column", column) if column else ()))
    assert blockq(*ASKED, *flags, "-o", f"out.{form}").status == 1
    second = blockq("run", f"out.{form}", "--template", f"{{q}} {{{column or 'text'}}}")
    assert [row["text"] for row in second.rows] == ["{} {}", None]
    partial = f"{column}_partial_text" if column else "partial_text"
    assert second.rows[1][partial] == '{"a":'
    # Its own empty cells are still empty text, so the row can be tried again from this file.
    assert blockq("run", f"out.{form}", "--template", "{q}{note}").status == 0


def test_failed_row_of_a_saved_frame_fails_in_the_next_template(blockq, client, engine):
    rows = pd.DataFrame({"q": ["{}", '{"a": 1}']})
    out = client.table(rows, "{q}", json_schema={}, max_tokens=1)
    assert out.iloc[1][["answer_error_code", "answer_partial_text"]].tolist() == [
        "cut_off",
        '{"a":',
    ]
    out.to_csv("out.csv", index=False)
    second = blockq("run", "out.csv", "--template", "{q} {answer}")
    assert [row["text"] for row in second.rows] == ["{} {}", None]


def test_thoughts_reach_a_table_that_did_not_ask_for_them(blockq, engine):
    finish = engine._finish

    def thinking(echo):
        event = finish(echo)
        event.choices[0]["reasoning"] = "Hm"
        return event

    engine._finish = thinking
    write({"q": "a"})
    assert blockq(*ASKED, "-o", "out.csv").status == blockq(*ASKED, "-o", "out.parquet").status == 0
    with open("out.csv", encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["reasoning"] == "Hm"
    assert pq.read_table("out.parquet")["reasoning"].to_pylist() == ["Hm"]


def test_ids_and_other_values_come_back_as_they_were(blockq, engine):
    rows = [{"id": given, "q": "a", "metadata": [1]} for given in (7, "7", 2.5, " x", None, 2**70)]
    write(*rows)
    assert [{name: row[name] for name in rows[0]} for row in blockq(*ASKED).rows] == rows


def test_float32_cell_goes_into_a_prompt_as_it_was_written(blockq, client, engine):
    table = pa.table({"x": pa.array([0.1], pa.float32())})
    pq.write_table(table, "a.parquet")
    assert blockq("run", "a.parquet", "--template", "{x}").rows[0]["text"] == "0.1"
    assert client.table(table, "{x}")["answer"].to_pylist() == ["0.1"]
    assert client.table(table.to_pandas(), "{x}")["answer"].tolist() == ["0.1"]


def test_recorded_answer_is_left_out_unless_it_is_to_be_continued(blockq, engine):
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because"}]
    write({"messages": turns}, {"messages": turns, "continue_final_message": True})
    assert blockq("run", "a.jsonl").rows[0]["text"] == "Why?"
    assert sorted(len(request.messages) for request in engine.requests) == [1, 2]


def test_model_of_the_command_wins_over_a_batch_files(blockq, command, engine):
    write({"custom_id": "a", "url": "/v1/chat/completions", "body": CHAT | {"model": "gpt-4o"}})
    assert blockq("run", "a.jsonl").rows[0]["error"]["code"] == "model_not_found"
    for run in (blockq, command):
        (row,) = run("run", "a.jsonl", "--model", "blockq:echo").rows
        assert row["response"]["body"]["model"] == "blockq:echo"


def test_flag_that_the_running_workers_would_ignore_is_refused(blockq):
    outcome = blockq("run", "--prompt", "a", "--lora", "sql=folder")
    assert outcome.status == 2 and "give them --lora" in outcome.err


def test_output_that_is_named_like_a_folder_is_refused(blockq):
    write({"q": "a"})
    assert "no folder" in blockq(*ASKED, "-o", "a/parts/").err and not Path("a").exists()


def test_image_column_may_hold_paths_bytes_images_or_what_datasets_store(blockq, client, engine):
    content = saved(image := picture(1))
    Path("a.png").write_bytes(content)
    stored = {"bytes": content, "path": "gone.png"}
    cells = ["a.png", Path("a.png"), content, image, stored, {"bytes": None, "path": "a.png"}]
    out = client.table([{"photo": cell} for cell in cells], "What is it?", image="{photo}")
    assert [row.get("answer_error") for row in out] == [None] * len(cells)
    pq.write_table(pa.table({"photo": [stored], "q": ["Why?"]}), "a.parquet")
    assert blockq("run", "a.parquet", "--image", "{photo}", "--template", "{q}").status == 0
    urls = [request.messages[0]["content"][0]["image_url"]["url"] for request in engine.requests]
    sent = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
    assert [each.tobytes() for each in sent] == [image.tobytes()] * (len(cells) + 1)
