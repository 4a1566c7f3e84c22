"""`blockq run` and `Client.table` with rows that embed or rerank."""

import csv
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli.shell import json_lines
from tests.http.services import GatedEngine, jsonl

TEXTS = ["one", "two words", "one", "three more words"]


@pytest.fixture
def engine(roles):
    roles.aggregator()
    roles.worker(engine := GatedEngine())
    return engine


@pytest.fixture
def expected(engine, client):
    vectors = np.array(client.embed(TEXTS))
    engine.seen.clear()
    Path("docs.csv").write_text("text,temperature\n" + "".join(f"{t},37\n" for t in TEXTS))
    return vectors


def test_each_output_holds_the_vectors_and_equal_rows_run_once(blockq, engine, expected):
    for name in ("a.jsonl", "a.parquet", "a.npy", "a.csv"):
        assert blockq("run", "docs.csv", "--embed", "{text}", "-o", name).status == 0
    assert len(engine.seen) == 3  # the later formats take the vectors of the first
    rows = json_lines(Path("a.jsonl").read_text())
    assert [(row["text"], row["temperature"]) for row in rows] == [(t, "37") for t in TEXTS]
    assert np.array_equal([row["embedding"] for row in rows], expected)
    table = pq.read_table("a.parquet")
    assert table["embedding"].type.value_type == pa.float32()
    assert np.array_equal(table["embedding"].to_pylist(), expected)
    assert "finish_reason" not in table.column_names
    assert np.load("a.npy").dtype == np.float32
    assert np.array_equal(np.load("a.npy"), expected)
    with open("a.csv", encoding="utf-8-sig") as file:
        assert np.array_equal([json.loads(r["embedding"]) for r in csv.DictReader(file)], expected)


def test_npy_embeds_prompts_and_keeps_the_place_of_a_failed_row(blockq, expected):
    Path("lines.txt").write_text("\n".join(TEXTS))
    assert blockq("run", "lines.txt", "-o", "a.npy").status == 0
    assert blockq("run", "docs.csv", "--template", "{text}", "-o", "b.npy").status == 0
    assert np.array_equal(np.load("a.npy"), expected) and np.array_equal(np.load("b.npy"), expected)
    Path("gaps.jsonl").write_bytes(jsonl([{"embed": ""}, {"embed": "one"}, {"other": 1}]))
    for name in ("c.npy", "c.parquet"):
        assert blockq("run", "gaps.jsonl", "-o", name).status == 1
    found = np.load("c.npy")
    assert np.isnan(found[[0, 2]]).all() and np.array_equal(found[1], expected[0])
    assert pq.read_table("c.parquet")["embedding"].to_pylist() == [None, list(expected[0]), None]


def test_run_resumes_from_vectors_kept_as_bytes(blockq, engine, expected):
    command = "run", "docs.csv", "--embed", "{text}", "-o", "a.npy"
    blockq(*command, "--limit", 2)
    with closing(sqlite3.connect(".a.npy.blockq")) as journal:
        kept = [row for (row,) in journal.execute("SELECT result FROM results")]
    assert {row.partition(b"\n")[2] for row in kept} == {row.tobytes() for row in expected[:2]}
    engine.seen.clear()
    assert "2 kept from an earlier run" in blockq(*command).err
    assert "two words" not in [request.embed for request in engine.seen]
    assert np.array_equal(np.load("a.npy"), expected)


def test_stored_resume_file_with_vectors_opens(blockq, engine, expected):
    sample = Path(__file__).parents[1] / "samples" / "run-2-vectors"
    with closing(sqlite3.connect(".a.npy.blockq")) as journal:
        journal.executescript((sample / "resume.sql").read_text())
    assert (
        blockq("run", "docs.csv", "--embed", "{text}", "--dimensions", 4, "-o", "a.npy").status == 0
    )
    assert not engine.seen
    assert np.load("a.npy")[[0, 2]].tolist() == [[0, 1, 0, 0]] * 2


def test_pairs_come_from_columns_or_from_templates(blockq, engine):
    Path("pairs.csv").write_text("query,document\na b,a\na b,a b\n")
    for flags, scores in [
        ((), [0.5, 1]),
        (("--query", "b"), [0, 1]),
        (("--query", "{document}", "--document", "{query}"), [1, 1]),
    ]:
        assert [
            row["score"] for row in json_lines(blockq("run", "pairs.csv", *flags).out)
        ] == scores
    blockq("run", "pairs.csv", "-o", "scores.npy")
    assert np.load("scores.npy").tolist() == [0.5, 1]


def test_beside_a_prompt_such_columns_stay_data(blockq, engine):
    data = {"query": "q", "document": "d", "dimensions": "3 x 4", "score": 5, "embedding": [1]}
    Path("a.jsonl").write_bytes(jsonl([{"prompt": "hello", **data}] * 3))
    done = blockq("run", "a.jsonl")
    assert json_lines(done.out)[0].items() >= {"text": "hello", **data}.items()
    assert "did you mean" not in done.err
    assert "fits no row" in blockq("run", "a.jsonl", "--dimensions", 3).err


def test_one_text_and_a_batch_file(blockq, expected):
    assert json.loads(blockq("run", "--embed", "one").out)["embedding"] == list(expected[0])
    rows = [
        {"custom_id": str(at), "url": "/v1/embeddings", "body": {"input": given}}
        for at, given in enumerate([TEXTS[:3], TEXTS[3]])
    ]
    Path("batch.jsonl").write_bytes(jsonl(rows))
    bodies = [line["response"]["body"] for line in json_lines(blockq("run", "batch.jsonl").out)]
    assert [len(body["data"]) for body in bodies] == [3, 1]
    assert np.array_equal([item["embedding"] for b in bodies for item in b["data"]], expected)
    blockq("run", "batch.jsonl", "-o", "a.npy")
    assert np.array_equal(np.load("a.npy"), expected)


def test_dry_run_counts_equal_texts_once(blockq, expected):
    report = json.loads(blockq("run", "docs.csv", "--embed", "a {text}", "--dry-run").out)
    assert (report["rows"], report["copies"], report["failing_rows"]) == (4, 1, 0)
    assert report["distinct_tokens"] / report["prompt_tokens"] == pytest.approx(9 / 11)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_table_gets_a_column_of_vectors_or_of_scores(client, expected, make):
    table = client.table(make({"text": TEXTS}), embed="{text}", column="vector")
    table = pa.table(client.table(table, "{text}", query="one", column="score"))
    assert table.column_names == ["text", "vector", "score"]
    assert np.array_equal(table["vector"].to_pylist(), expected)
    assert table["score"].to_pylist() == [1, 0, 1, 0]
