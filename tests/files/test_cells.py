"""Values of any library, as they go into a prompt."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from blockq.producer.tables.cells import plain_values, prompt_text
from blockq.protocol.errors import InvalidRequest

NESTED = {"a": [0.1, None], "b": 0.3}


def arrow_struct(kind):
    return pa.struct({"a": pa.list_(kind), "b": kind})


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.float32(0.1), "0.1"),
        (np.float16(0.1), "0.1"),
        (np.float64(0.10000000149011612), "0.10000000149011612"),
        (
            {"a": np.array([[0.1]], "f4"), "b": (np.int8(1), pd.NA)},
            '{"a": [[0.1]], "b": [1, null]}',
        ),
        (np.datetime64("2024-05-01T10:00", "ns"), "2024-05-01T10:00:00"),
        (pd.Timestamp("2024-05-01"), "2024-05-01T00:00:00"),
        (pa.scalar(0.1, pa.float32()), "0.1"),
        (pa.scalar(NESTED, arrow_struct(pa.float32())), '{"a": [0.1, null], "b": 0.3}'),
        (pl.Series([0.1], dtype=pl.Float32), "[0.1]"),
        ("Très".encode(), "Très"),
        ([b"a", datetime.date(2024, 5, 1), True], '["a", "2024-05-01", true]'),
    ],
)
def test_cell_goes_into_a_prompt_as_its_owner_sees_it(value, text):
    assert prompt_text(value) == text


@pytest.mark.parametrize("value", [b"\xff", {"a": [b"\xff"]}, pa.scalar(b"\xff")])
def test_bytes_that_are_no_text_are_refused(value):
    with pytest.raises(InvalidRequest, match="not UTF-8"):
        prompt_text(value)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        *((pd.Series([0.1], dtype=k), 0.1) for k in ("f2", "f4", "Float32", "float32[pyarrow]")),
        (pd.Series([0.1], dtype="f4").astype("category"), 0.1),
        (pd.Series([np.array([0.1], "f4")]), [0.1]),
        (
            pl.Series([NESTED], dtype=pl.Struct({"a": pl.List(pl.Float32), "b": pl.Float32})),
            NESTED,
        ),
        (pa.array([NESTED], arrow_struct(pa.float32())), NESTED),
        (pa.array([NESTED]).cast(arrow_struct(pa.float16())), NESTED),
        (pa.array([[("k", 0.1)]], pa.map_(pa.string(), pa.float32())), {"k": 0.1}),
        (pa.array([0.1], pa.float32()).dictionary_encode(), 0.1),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[0.1]], "f4")), [0.1]),
    ],
)
def test_narrow_floats_of_a_column_stay_short(column, value):
    assert plain_values(column) == [value]


def test_date_that_python_lacks_becomes_text_at_any_depth():
    far, text = 400_000_000_000_000, "14645-06-30 15:06:40.000"
    when = pa.timestamp("ms")
    kind = pa.struct({"a": pa.list_(when), "b": pa.map_(pa.string(), when), "c": pa.float32()})
    column = pa.array([{"a": [0, far], "b": [("k", far)], "c": 0.1}], kind)
    assert plain_values(column) == [
        {"a": [datetime.datetime(1970, 1, 1), text], "b": {"k": text}, "c": 0.1}
    ]
