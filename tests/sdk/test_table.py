import asyncio

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest

from blockq import AsyncClient, InvalidRequest
from blockq.protocol.errors import SetupError
from tests.files.counting import engine as engine
from tests.files.reading import prompts, read
from tests.support.servers import eventually

ROWS = [
    {"text": "a b c", "doc": {"tags": ["x"]}, "max_tokens": 2},
    {"text": None, "doc": {"tags": ["y"]}, "max_tokens": None},
    {"text": "d", "doc": {"tags": ["z"]}, "max_tokens": None},
]
# How to make each kind, and how to get its rows back.
KINDS = {
    "dicts": (list, list),
    "pandas": (pd.DataFrame, lambda frame: pa.Table.from_pandas(frame).to_pylist()),
    "polars": (pl.DataFrame, pl.DataFrame.to_dicts),
    "lazy polars": (pl.LazyFrame, lambda frame: frame.collect().to_dicts()),
    "arrow": (pa.Table.from_pylist, pa.Table.to_pylist),
    "arrow batch": (pa.RecordBatch.from_pylist, pa.RecordBatch.to_pylist),
    "datasets": (datasets.Dataset.from_list, datasets.Dataset.to_list),
}


class Verdict(pydantic.BaseModel):
    stars: int
    text: str
    tags: list[str]


@pytest.mark.parametrize("kind", KINDS)
def test_table_comes_back_as_the_same_kind_with_its_answers(client, echo_pipeline, kind):
    make, rows_of = KINDS[kind]
    table = make(ROWS)
    out = client.table(
        table, template="{doc.tags[0]} {text}", column="reply", fields=["max_tokens"]
    )
    assert type(out) is type(table) and rows_of(table) == ROWS
    rows = rows_of(out)
    assert [row.pop("reply") for row in rows] == ["x a", None, "z d"]
    assert [bool(row.pop("reply_error")) for row in rows] == [False, True, False]
    assert rows == ROWS
    assert rows_of(client.table(table, "{text}", limit=1)) == [ROWS[0] | {"answer": "a b c"}]
    assert rows_of(client.table(table, "{text}", limit=0)) == []


@pytest.mark.parametrize("kind", ["dicts", "pandas", "polars", "arrow", "datasets"])
def test_fields_of_a_pydantic_class_become_typed_columns(client, engine, caplog, kind):
    make, rows_of = KINDS[kind]
    table = make(
        [{"text": '{"stars":4,"text":"ok","tags":["a"]}'}, {"text": '{"stars": 1, "text": 2'}]
    )
    out = client.table(table, "{text}", json_schema=Verdict, spread=True, max_tokens=2)
    found = [(row["stars"], row["answer_text"], row["tags"]) for row in rows_of(out)]
    assert found == [(4, "ok", ["a"]), (None, None, None)] and type(found[0][0]) is int
    assert "the JSON is incomplete" in caplog.text


def test_data_frame_keeps_its_index_its_types_and_any_objects(client, echo_pipeline):
    columns = {
        "turns": [np.array(["a", "b"]), np.array(["c"])],
        "kind": pd.Categorical(["x", "y"]),
        "seed": pd.array([1, None], "Int64"),
        0: [lambda: 0, object()],
    }
    frame = pd.DataFrame(columns, index=[5, 5])
    out = client.table(frame, "{turns[0]} {kind}", details=True, temperature=np.float32(0.5))
    pd.testing.assert_frame_equal(out.iloc[:, :4], frame)
    assert (list(out["answer"]), list(out["answer_completion_tokens"])) == (["a x", "c y"], [2, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": "note"}, r"fields=\['note'\]: there is no such field"),
        ({"image": b"PNG"}, "image= must be a template"),
        ({"column": "text"}, "has a column 'text'"),
        ({"data": "labels", "max_token": 3}, "did you mean 'max_tokens'"),
        ({"template": "{body}"}, "needs 'body': it has 'text', 'labels', 'note'"),
        ({"data": ["labels"], "spread": True}, "needs a JSON schema"),
    ],
)
def test_mistake_is_refused_before_any_work(client, options, message):
    rows = [{"text": "a", "labels": ["no"], "note": 1}]
    with pytest.raises(InvalidRequest, match=message):
        client.table(rows, **{"template": "{text}"} | options)


@pytest.mark.parametrize("kind", ["pandas", "polars", "lazy polars", "arrow", "arrow batch"])
def test_map_refuses_a_table(client, redis_url, kind):
    for each in (client, AsyncClient(redis_url)):
        with pytest.raises(TypeError, match="call table"):
            each.map(KINDS[kind][0](ROWS))


def test_resume_file_spares_the_rows_that_are_done(client, engine, tmp_path):
    for limit, answers in ((2, ["a", "b c"]), (9, ["a", "b c d"])):
        out = client.table(["a", "b c d"], max_tokens=limit, resume=tmp_path / "kept")
        assert [row["answer"] for row in out] == answers
    assert sorted(engine.prompts) == ["a", "b c d", "b c d"]


def test_cancelled_async_table_takes_its_requests_back(redis_url, queue, engine, link):
    async def main():
        async with AsyncClient(redis_url, queue) as client:
            assert await client.table([{"x": "a"}], "{x}!") == [{"x": "a", "answer": "a!"}]
            engine.holding = True
            task = asyncio.create_task(client.table(["slow"]))
            await asyncio.to_thread(eventually, lambda: engine.held)
            task.cancel()
            await asyncio.to_thread(eventually, lambda: not link.call("HLEN", link.keys["records"]))

    asyncio.run(main())
    engine.holding = False


def test_saved_dataset_is_read_without_its_caches(tmp_path):
    rows = datasets.Dataset.from_dict({"prompt": list("abc")})
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(
        tmp_path / "d", num_shards={"train": 2, "test": 1}
    )
    datasets.load_from_disk(tmp_path / "d/train").map(lambda row: {"prompt": "cached"})
    assert prompts(read(tmp_path, "d/train")) == ["a", "b", "c"]
    with pytest.raises(SetupError, match="has the splits 'train', 'test'; give one"):
        read(tmp_path, "d")
