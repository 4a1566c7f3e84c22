"""What comes back is what `run` and `table` would have given."""

import asyncio
import csv
import datetime
import json
from decimal import Decimal
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from blockq import AsyncClient
from blockq.producer.tables.write.layout import TIMES
from tests.kept.staff import prompts
from tests.support.servers import eventually

pytestmark = pytest.mark.usefixtures("engine", "runner")

TYPED = pa.table(
    {
        "text": ["one", "bad two", None, "four"],
        "small": pa.array([1, None, 3, 4], pa.int8()),
        "kind": pa.array(["a", "b", "a", "b"]).dictionary_encode(),
        "price": [Decimal("1.10"), None, Decimal("3.00"), Decimal("0.01")],
        "at": pa.array([1, 2, None, 4], pa.timestamp("ns", "Europe/Paris")),
        "day": [datetime.date(2020, 1, day) for day in range(1, 5)],
        "nested": [{"k": [0.5]}, None, {"k": []}, {"k": None}],
    }
)


def read(path):
    """Without the times, which differ from run to run."""
    if path.endswith(".npy"):
        return Path(path).read_bytes()
    if path.endswith(".parquet"):
        table = pq.read_table(path).drop_columns(TIMES)
        return table.schema.remove_metadata(), repr(table.to_pylist())
    lines = Path(path).read_text().splitlines()
    rows = csv.DictReader(lines) if path.endswith(".csv") else map(json.loads, lines)
    return [[each for each in row.items() if each[0] not in TIMES] for row in rows]


def compare(blockq, engine, source, flags, suffixes):
    for suffix in suffixes:
        status = blockq("run", source, *flags, "-o", f"run{suffix}").status
    assert blockq("run", source, *flags, "--detach", "--name", "kept").status == 0
    assert blockq("job", "wait", "kept").status == status
    Path(source).unlink()
    asked = len(engine.requests)
    for suffix in (*suffixes, suffixes[0]):
        assert blockq("job", "get", "kept", "-o", f"got{suffix}").status == 0
        assert read(f"got{suffix}") == read(f"run{suffix}")
    assert len(engine.requests) == asked


def test_every_format_is_as_run_writes_it(blockq, engine):
    pq.write_table(TYPED, "in.parquet")
    flags = ["--template", "{text} at {at}", "--column", "said"]
    compare(blockq, engine, "in.parquet", flags, [".parquet", ".jsonl", ".csv"])
    about = json.loads(pq.read_schema("got.parquet").metadata[b"blockq"])
    assert about == blockq("job", "show", "kept", "--json").rows[0]["provenance"]
    assert about["input"]["sha256"] and about["models"] and about["finished_at"]


def test_unfit_lines_come_back_as_run_gives_them(blockq, engine):
    deep = "[" * 900 + "]" * 900
    lines = [
        '{"prompt": "a", "id": 7}',
        "{",
        '{"prompt": "\\ud800"}',
        '{"prompt": "a", "big": 1e999}',
    ]
    lines += [f'{{"prompt": "b", "deep": {deep}}}', f'{{"prompt": "c", "big": {2**80}}}']
    Path("in.jsonl").write_text("\n".join(lines))
    compare(blockq, engine, "in.jsonl", [], [".jsonl"])


def test_blank_line_keeps_its_place_among_vectors(blockq, engine):
    Path("in.txt").write_text("one\n\nthree\n")
    compare(blockq, engine, "in.txt", ["--embed", "{text}"], [".npy", ".jsonl"])


def test_partial_has_the_finished_rows_at_any_moment(blockq, client, engine):
    pq.write_table(
        pa.table({"prompt": ["one", "two", "bad three"], "n8": TYPED["small"][:3]}), "in"
    )
    client.start(prompts(1), name="first").wait(60)
    engine.allowed = 0
    blockq("run", "in", "--detach", "--name", "kept")
    eventually(lambda: client.job("kept").status().failed)
    refused = blockq("job", "get", "kept", "-o", "out.parquet")
    assert refused.status == 2
    assert "--partial" in refused.err
    assert blockq("job", "get", "kept", "-o", "out.parquet", "--partial").status == 0
    some = pq.read_table("out.parquet", columns=["prompt", "n8", "status"]).to_pylist()
    assert some == [{"prompt": "bad three", "n8": 3, "status": "error"}]
    engine.allowed = 100
    blockq("job", "wait", "kept")
    assert blockq("job", "get", "kept", "-o", "out.parquet").status == 0
    assert pq.read_table("out.parquet")["text"].to_pylist() == ["one", "two", None]


def test_frame_comes_back_in_another_client_with_its_kind_and_types(client):
    frame = TYPED.to_pandas().astype({"small": "Int8"}).set_axis(pd.Index([*"wxyz"], name="key"))
    tables = {"pandas": frame, "polars": pl.from_arrow(TYPED), "arrow": TYPED}
    tables["dicts"] = [{"text": "one", "pair": [1, 2], "day": datetime.date(2020, 1, 1)}]
    for name, table in tables.items():
        client.start(table, "Say {text}", name=name, limit=2)
    kept = {name: client.job(name).table() for name in tables}
    attached = {name: client.table(table, "Say {text}", limit=2) for name, table in tables.items()}
    pd.testing.assert_frame_equal(kept["pandas"], attached["pandas"])
    assert kept["polars"].schema == attached["polars"].schema
    assert kept["polars"].equals(attached["polars"])
    assert (kept["arrow"], kept["dicts"]) == (attached["arrow"], attached["dicts"])


def test_path_gives_a_list_of_dicts_also_in_asyncio(redis_url, queue):
    async def ask():
        async with AsyncClient(redis_url, queue) as client:
            return await (await client.start(Path("in.csv"), "Say {text}")).table()

    Path("in.csv").write_text("text,stars\none,5\n")
    assert asyncio.run(ask()) == [{"text": "one", "stars": "5", "answer": "Say one"}]


def test_exploded_rows_come_back_as_run_gives_them(blockq, engine):
    pq.write_table(pa.table({"prompt": ['["a", "b"]', "[]"], "n8": TYPED["small"][:2]}), "in")
    compare(blockq, engine, "in", ["--explode"], [".parquet", ".jsonl"])


def test_job_with_no_finished_row_gives_an_empty_table(blockq, client, engine):
    engine.allowed = 0
    job = client.start(pd.DataFrame({"prompt": ["one"]}), name="kept")
    assert job.table(partial=True).shape == (0, 2)
    for name in ("out.json", "out.csv", "out.parquet"):
        assert blockq("job", "get", "kept", "-o", name, "--partial").status == 0
    assert json.loads(Path("out.json").read_text()) == []
    assert len(pd.read_csv("out.csv")) == pq.read_table("out.parquet").num_rows == 0
