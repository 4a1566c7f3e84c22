"""The formats that are written as a whole."""

import datetime
import gzip
import json
import re
import zipfile
from decimal import Decimal
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from python_calamine import CalamineWorkbook

from tests.cli.shell import json_lines
from tests.cli.test_resume import write
from tests.cli.test_run import write_rows
from tests.files.counting import engine as engine
from tests.support.servers import eventually

DAY = datetime.date(2024, 5, 1)
TYPED = pa.table(
    {
        "id": pa.array([1, 2, 3], pa.int16()),
        "text": pa.array(["a", None, "c"], pa.large_string()),
        "when": pa.array([1, 2, None], pa.timestamp("ns", "UTC")),
        "day": [DAY] * 3,
        "price": [Decimal("1.10"), None, Decimal("2.00")],
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "blob": [b"\xff", b"", None],
        "nested": [{"a": [1.5]}, None, {"a": []}],
        "pairs": pa.array([[(1, "a")], [], None], pa.map_(pa.int8(), pa.string())),
    }
)


def sheet(name):
    sheet = CalamineWorkbook.from_path(name).get_sheet_by_index(0, load_merged_cells=False)
    header, *rows = sheet.to_python()
    return [dict(zip(header, row, strict=True)) for row in rows]


READERS = {
    "out.parquet": lambda name: pq.read_table(name).to_pylist(),
    "out.xlsx": sheet,
    "out.json": lambda name: json.loads(Path(name).read_text()),
    "out.jsonl.gz": lambda name: json_lines(gzip.decompress(Path(name).read_bytes()).decode()),
}


def test_columns_of_parquet_keep_their_exact_types(blockq, echo_pipeline):
    pq.write_table(TYPED, "a.parquet", row_group_size=2)
    words = ("run", "a.parquet", "--template", "{text}", "--column", "answer")
    assert blockq(*words, "-o", "out.parquet").status == 1
    out = pq.read_table("out.parquet")
    assert out.select(TYPED.schema.names).equals(pq.read_table("a.parquet"))
    assert out["answer"].to_pylist() == ["a", None, "c"]
    assert out["error_code"].to_pylist() == [None, "invalid_request", None]
    first = blockq(*words).rows[0]
    assert [first[name] for name in ("day", "price", "blob", "nested", "pairs")] == [
        *("2024-05-01", 1.1, "/w==", {"a": [1.5]}, {"1": "a"})
    ]


def test_arrow_file_of_polars_keeps_its_categories_and_short_floats(blockq, echo_pipeline):
    kind = pl.Enum(["y", "x"])
    columns = {
        "kind": pl.Series(["x", "y"], dtype=kind),
        "tag": pl.Series(["p", None], dtype=pl.Categorical),
        "kinds": pl.Series([["x"], []], dtype=pl.List(kind)),
        "pair": pl.Series([["x", "y"], ["y", "y"]], dtype=pl.Array(kind, 2)),
        "doc": pl.Series([{"k": "x", "t": "a"}, None], dtype=pl.Struct({"k": kind, "t": str})),
        "share": pl.Series([0.1, float("inf")], dtype=pl.Float32),
    }
    frame = pl.DataFrame(columns)
    frame.write_ipc("a.arrow")
    assert blockq("run", "a.arrow", "--template", "{kind} {share}", "-o", "o.parquet").status == 0
    out = pl.read_parquet("o.parquet")
    assert out.select(frame.columns).schema == frame.schema
    assert out.select(frame.columns).equals(frame)
    assert out["text"].to_list() == ["x 0.1", "y Infinity"]


def test_shards_whose_columns_differ_make_one_table_that_is_not_read_back(blockq, echo_pipeline):
    Path("d").mkdir()
    pq.write_table(pa.table({"prompt": ["a"], "x": pa.array([1], pa.int8())}), "d/1.parquet")
    pq.write_table(pa.table({"y": [True], "prompt": ["b"], "x": [300]}), "d/2.parquet")
    for _ in range(2):
        assert blockq("run", "d", "-o", "d/out.parquet").status == 0
        found = pq.read_table("d/out.parquet", columns=["text", "x", "y"]).to_pydict()
        assert found == {"text": ["a", "b"], "x": [1, 300], "y": [None, True]}
    assert len(blockq("run", "d/2.parquet", "d/1.parquet").rows) == 2
    assert "is the input" in blockq("run", "d", "-o", "d/2.parquet", "--overwrite").err


def test_types_of_json_columns_come_from_all_their_rows(blockq, echo_pipeline):
    write_rows(
        "a.jsonl",
        {"id": 1, "prompt": "a", "x": 1, "mixed": 1, "deep": {"a": []}, "long": 2**60, "none": {}},
        {"id": 2, "prompt": "b", "x": 0.5, "mixed": "n/a", "deep": {"a": [1], "b": "c"}, "long": 1},
    )
    assert blockq("run", "a.jsonl", "-o", "out.parquet").status == 0
    assert pq.read_table(
        "out.parquet", columns=["id", "x", "mixed", "deep", "long", "none"]
    ).to_pydict() == {
        "id": [1, 2],
        "x": [1.0, 0.5],
        "mixed": ["1", "n/a"],
        "deep": [{"a": [], "b": None}, {"a": [1], "b": "c"}],
        "long": [2**60, 1],
        "none": ["{}", None],
    }


def test_text_stays_text_in_a_workbook_and_the_rest_keeps_its_type(blockq, echo_pipeline):
    texts = [
        "=1+1",
        "007",
        "http://a.example",
        "{=A1}",
        "<r>a & <b></r>",
        "a\x01b",
        "_x0041_",
        " é😀\n",
    ]
    columns = {
        "prompt": texts,
        "day": DAY,
        "count": 5,
        "flag": True,
        "long": 2**60,
        "big": "é" * 40_000,
    }
    table = pa.table({n: v if n == "prompt" else [v] * len(texts) for n, v in columns.items()})
    pq.write_table(table, "a.parquet")
    assert blockq("run", "a.parquet", "-o", "out.xlsx").status == 0
    rows = sheet("out.xlsx")
    assert [row["prompt"] for row in rows] == texts
    assert [rows[0][name] for name in ("day", "count", "flag", "long")] == [
        DAY,
        5,
        True,
        str(2**60),
    ]
    with zipfile.ZipFile("out.xlsx") as book:
        markup = book.read("xl/worksheets/sheet1.xml")
    assert not re.search(rb"<f\b|<hyperlink", markup)


@pytest.mark.parametrize("name", READERS)
def test_whole_file_resumes_and_is_never_replaced_once_edited(blockq, engine, name):
    write("a", "b")
    assert blockq("run", "a.csv", "-o", name).status == 0
    write("a", "new", "b")
    assert blockq("run", "a.csv", "-o", name).status == 0
    assert [row["text"] for row in READERS[name](name)] == ["a", "new", "b"]
    assert len(engine.prompts) == 3
    Path(name).write_bytes(edited := Path(name).read_bytes() + b" ")
    assert (blockq("run", "a.csv", "-o", name).status, Path(name).read_bytes()) == (2, edited)
    Path(name).unlink()
    blockq("run", "a.csv", "-o", name)
    assert len(engine.prompts) == 6


def test_killed_run_leaves_no_broken_file_and_goes_on(blockq, start, on_queue, engine, link):
    write("first", "slow", "last")
    words, engine.holding = ("run", "a.csv", "-o", "out.parquet"), True
    run = start(*words, *on_queue)
    eventually(lambda: link.call("HLEN", link.keys["records"]) == 1 and len(engine.prompts) == 3)
    eventually(lambda: not link.call("KEYS", link.keys.out("*")))
    run.kill()
    run.wait()
    assert not Path("out.parquet").exists()
    engine.holding = False
    assert "2 kept from an earlier run" in blockq(*words).err
    assert pq.read_table("out.parquet")["text"].to_pylist() == ["first", "slow", "last"]
    assert [path.name for path in Path().glob(".out*")] == [".out.parquet.blockq"]


def test_json_file_that_was_begun_as_lines_becomes_an_array(blockq, engine):
    write("a", "b")
    blockq("run", "a.csv", "-o", "out.json", "--output-format", "jsonl")
    assert blockq("run", "a.csv", "-o", "out.json").status == 0
    assert [row["text"] for row in json.loads(Path("out.json").read_text())] == ["a", "b"]
    assert len(engine.prompts) == 2
