"""`explode` and `vote`, and the columns of each kind of output."""

import csv
import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from python_calamine import CalamineWorkbook

from blockq.cli.rows import read_rows
from blockq.producer.tables.prompts.rows import Answer, Line
from blockq.producer.tables.read.inputs import Input
from blockq.producer.tables.write.writers import open_writer
from blockq.protocol.result import Result
from blockq.settings.commands import InputSettings, OutputSettings
from tests.cli.shell import json_lines
from tests.files.reading import arguments
from tests.sdk.test_table import KINDS
from tests.steps.test_checks import in_turn
from tests.steps.test_steps import columns, step, texts

RECIPE = """
[[step]]
column = "item"
template = "{text}"
explode = true

[[step]]
column = "status"
template = "={item}"
check = '[ab]'
tries = 1
"""


@pytest.mark.parametrize("kind", KINDS)
def test_each_item_of_an_array_is_a_row_and_an_empty_one_loses_none(client, engine, kind):
    make, rows_of = KINDS[kind]
    out = client.table(make(texts('["a", {"k": 1.0}]', "[]", "[2]")), "{text}", explode=True)
    assert columns(rows_of(out), "text", "answer") == [
        ('["a", {"k": 1.0}]', "a"),
        ('["a", {"k": 1.0}]', '{"k": 1.0}'),
        ("[]", None),
        ("[2]", "2"),
    ]


def test_later_steps_run_for_each_item_and_the_others_once(client, engine, tmp_path):
    item = {"$ref": "#/$defs/q"}
    schema = {"type": "array", "items": item, "$defs": {"q": {"properties": {"q": {}}}}}
    steps = [
        step("pair", "{text}", json_schema=schema, explode=True, spread=True),
        step("once", "once {name}"),
        step("twice", "{q} {once}", n=2, explode=True),
        step("judge", "judge {twice}", when={"q": "b"}),
    ]

    def run(*questions):
        rows = [{"name": "n", "text": json.dumps([{"q": each} for each in questions])}]
        out = client.table(rows, steps=steps, resume=tmp_path / "kept", details=True)
        assert sum(row["once_prompt_tokens"] for row in out) == 2
        return columns(out, "q", "twice", "judge"), engine.asked()[1:]

    a, b = ("a", "a once n", None), ("b", "b once n", "judge b once n")
    assert run("a", "b") == ([a, a, b, b], [a[1], b[1], b[2], b[2], "once n"])
    assert run("b", "a", "a") == ([b, b, a, a, a, a], [a[1]])


def test_two_exploded_steps_give_every_pair(client, engine):
    steps = [step("a", "{x}", explode=True), step("b", "{y}", explode=True), step("c", "{a}{b}")]
    out = client.table([{"x": "[1, 2]", "y": "[3, 4]"}], steps=steps)
    assert [row["c"] for row in out] == ["13", "14", "23", "24"]


def test_answer_that_is_no_array_is_asked_again(client, engine):
    in_turn(engine, "a, b", '["a"]')
    assert client.table(texts("x"), "{text}", explode=True, tries=2)[0]["answer"] == "a"


def test_variants_that_pass_are_kept_from_try_to_try_and_run_to_run(client, engine, tmp_path):
    def run():
        options = {"n": 3, "explode": True, "check": r"\d", "tries": 2, "resume": tmp_path / "kept"}
        return columns(
            client.table(texts("x"), "{text}", **options), "answer", "answer_partial_text"
        )

    in_turn(engine, ["1", "a", "b"], ["c", "2", "d"], ["3", "4", "e"])
    assert run() == [("1", None), ("2", None), (None, "c")]
    assert run() == run() == [("1", None), ("2", None), ("3", None)]


def test_commonest_variant_wins_and_goes_into_the_next_step(client, engine):
    in_turn(engine, ["b", "a", "", " a\n", ""], "next")
    steps = [step("pick", "{text}", n=5, vote=True), step("then", "so {pick}")]
    (row,) = client.table(texts("x"), steps=steps)
    assert (row["pick"], row["pick_votes"], engine.asked()) == ("a", 2, ["so a", "x"])


def test_flags_vote_and_check(blockq, engine):
    in_turn(engine, ['{"a":1,"b":2}', "{}", '{"b": 2, "a": 1}'], ["no", "7", "no"])
    (row,) = blockq("run", "--prompt", "x", "--n", 3, "--vote", "--column", "v").rows
    assert (row["v"], row["v_votes"]) == ('{"a":1,"b":2}', 2)
    (row,) = blockq("run", "--prompt", "x", "--n=3", "--vote", r"--check=\d", "--tries=1").rows
    assert (row["text"], row["text_votes"]) == ("7", 1)


def read_back(name):
    if name.endswith("parquet"):
        return pq.read_table(name).to_pylist()
    if name.endswith("xlsx"):
        sheet = CalamineWorkbook.from_path(name).get_sheet_by_index(0, load_merged_cells=False)
        header, *rows = sheet.to_python()
        return [dict(zip(header, row, strict=True)) for row in rows]
    text = Path(name).read_text("utf-8-sig")
    if name.endswith("csv"):
        return list(csv.DictReader(text.splitlines()))
    return json_lines(text) if name.endswith("jsonl") else json.loads(text)


@pytest.mark.parametrize("name", ["o.jsonl", "o.json", "o.csv", "o.parquet", "o.xlsx"])
def test_every_format_has_each_steps_columns(blockq, engine, name):
    Path("r.toml").write_text(RECIPE)
    frame = pd.DataFrame({"text": ['["a", "c"]', '["b"]'], "size": pd.array([1, 2], "int8")})
    frame.to_parquet("in.parquet")
    assert blockq("run", "in.parquet", "--steps", "r.toml", "-o", name).status == 1
    rows = [{k: v or None for k, v in row.items()} for row in read_back(name)]
    mark = "'" * name.endswith("csv")
    assert columns(rows, "id", "item", "status", "status_partial_text", "row_status") == [
        ("1", "a", f"{mark}=a", None, "done"),
        ("1", "c", None, f"{mark}=c", "error"),
        ("2", "b", f"{mark}=b", None, "done"),
    ]
    assert [int(row["size"]) for row in rows] == [1, 1, 2]
    assert rows[1]["error"].startswith("row 1: step 'status': the answer does not match")
    if name.endswith("parquet"):
        assert pd.read_parquet(name)["size"].dtype == "int8"


@pytest.mark.parametrize("numbers", [[], [1, 400, 400, 401]])
@pytest.mark.parametrize("name", ["o.json", "o.csv", "o.parquet", "o.xlsx"])
def test_output_with_rows_left_out_is_whole(name, numbers):
    table = pa.table({"prompt": ["a"] * 402, "k": pa.array(range(402), pa.int16())})
    pq.write_table(table, "in.parquet", row_group_size=50)
    with Input("in.parquet", InputSettings()) as source:
        rows = read_rows(source, arguments(limit=max(numbers, default=0) + 1), {}, None)
        writer = open_writer(OutputSettings(output=name), rows, source)
        by_number, answer = list(rows), Answer(Result(id="", status="done"))
        parts = [writer.add([Line(by_number[number], [answer])], "") for number in numbers]
        Path(name).write_bytes(b"".join([*parts, *writer.end()]))
    assert [int(row["k"]) for row in read_back(name)] == numbers and Path(name).stat().st_size
