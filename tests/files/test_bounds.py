"""Parquet, Arrow and text files that expand to far more than their size."""

import json

import pyarrow as pa
import pytest

from blockq.producer.tables.read import arrow_reader, bounds, trial
from blockq.producer.tables.read.arrow_sizes import BATCH_BYTES, expanded_bytes
from blockq.producer.tables.read.source import Source
from blockq.protocol.errors import SetupError
from tests.files import swollen
from tests.files.reading import prompts, read

TEXT = "x" * 1000
TEXTS = pa.array([TEXT] * 4)


@pytest.mark.parametrize(
    ("values", "texts", "items"),
    [
        (TEXTS, 2, 2),
        (TEXTS.cast(pa.string_view()), 2, 2),
        (pa.array([TEXT.encode()] * 4, pa.binary(1000)), 2, 2),
        (TEXTS.dictionary_encode(), 2, 2),
        (pa.DictionaryArray.from_arrays([0] * 4, pa.array([[TEXT, TEXT]])), 4, 8),
        (pa.RunEndEncodedArray.from_arrays([3, 4], [TEXT, "y"]), 2, 4),
        (pa.array([[TEXT] * n for n in range(4)]), 3, 5),
        (pa.array([[TEXT, None]] * 4, pa.list_(pa.string(), 2)), 2, 6),
        (pa.ListViewArray.from_arrays([0] * 4, [4] * 4, TEXTS), 8, 10),
        (pa.array([{"a": [TEXT]}] * 4), 2, 6),
        (pa.array([{"": TEXT}] * 4, pa.map_(pa.string(), pa.string())), 2, 8),
        (
            pa.UnionArray.from_dense(
                pa.array([0] * 4, "int8"), pa.array([0] * 4, "int32"), [TEXTS]
            ),
            2,
            4,
        ),
        (TEXTS.cast(pa.json_()), 2, 2),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_value_counts_as_often_as_a_slice_uses_it(values, texts, items):
    assert expanded_bytes(values[1:3], 10**9) == 1000 * texts + bounds.VALUE_BYTES * items


def test_long_value_of_a_dictionary_is_decoded_a_few_rows_at_a_time(tmp_path, monkeypatch):
    swollen.parquet(path := tmp_path / "a.parquet", swollen.one_value(2_000_000, 40))
    monkeypatch.setattr(trial, "fits", None)  # its dictionary leaves no doubt
    before, rows = pa.total_allocated_bytes(), 0
    with Source(str(path)) as source, arrow_reader.open_batches(source) as (_, batches):
        for batch in batches:
            rows += len(batch)
            assert pa.total_allocated_bytes() - before < 4 * BATCH_BYTES
    assert rows == 40


def test_value_that_expands_to_gigabytes_is_refused_unless_few_rows_are_wanted(tmp_path):
    swollen.parquet(tmp_path / "a", swollen.one_value(10_000_000, 300))
    with pytest.raises(SetupError, match="expand past the limit of 1,024 MiB"):
        read(tmp_path, "a")
    assert [len(row.columns["more"]) for row in read(tmp_path, "a", limit=1)] == [10_000_000]


def test_rows_are_counted_as_they_are_read_where_no_metadata_tells(tmp_path, monkeypatch):
    monkeypatch.setattr(bounds, "_FREE_BYTES", 1 << 20)
    swollen.arrow(tmp_path / "a", swollen.one_value(100_000, 300))
    with pytest.raises(SetupError, match="repeats its values so often"):
        read(tmp_path, "a")


@pytest.mark.parametrize("among", [1, 100])
@pytest.mark.parametrize("write", [swollen.parquet, swollen.arrow])
def test_row_with_a_huge_list_is_refused_by_its_column(tmp_path, write, among):
    write(tmp_path / "a", swollen.list_of_nulls(5_000_000, among))
    with pytest.raises(SetupError, match="column 'more' takes a row past the limit of 64 MiB"):
        read(tmp_path, "a")


def test_what_the_metadata_cannot_show_is_tried_within_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_reader, "DECODING_BYTES", 32 << 20)
    long = pa.repeat("x" * 1_000_000, 50)
    delta = {"use_dictionary": False, "column_encoding": {"more": "DELTA_BYTE_ARRAY"}}
    swollen.parquet(tmp_path / "delta", long, **delta)
    swollen.parquet(tmp_path / "uneven", swollen.list_of_nulls(20_000_000, among=100_000))
    swollen.arrow(tmp_path / "batch", long)
    with arrow_reader.open_batches(Source(str(tmp_path / "delta"))) as (_, batches):
        assert [len(batch) for batch in batches] == [1] * 50
    with pytest.raises(SetupError, match=r"column 'more' of .* has a page or row that expands"):
        read(tmp_path, "uneven")
    with pytest.raises(SetupError, match="has a batch that expands past the limit of 32 MiB"):
        read(tmp_path, "batch")


def test_wide_table_is_read_whole_up_to_the_limit(tmp_path, monkeypatch):
    names = [f"a_long_name_of_a_column_{number}" for number in range(4000)] + ["prompt"]
    (row,) = read(tmp_path, "a.csv", "\n".join([",".join(names)] * 2))
    assert (row.request.prompt, len(row.columns)) == ("prompt", 4001)
    monkeypatch.setattr(bounds, "COLUMNS", 1)
    swollen.parquet(tmp_path / "a.parquet", TEXTS)
    swollen.arrow(tmp_path / "a.arrow", TEXTS)
    for name in ("a.csv", "a.parquet", "a.arrow"):
        with pytest.raises(SetupError, match="columns, over the limit of 1"):
            read(tmp_path, name)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("a.jsonl.gz", ['{"prompt": "a", "more": [', ("[],", 600_000), '0]}\n{"prompt": "b"}']),
        ("a.csv.gz", ["prompt,more\na", (",", 5_000_000), "\nb,"]),
    ],
)
def test_row_of_too_many_values_fails_alone(tmp_path, name, parts):
    swollen.gzipped(tmp_path / name, *parts)
    assert prompts(read(tmp_path, name)) == ["too_large", "b"]


def test_row_of_a_json_array_is_bounded_too(tmp_path, monkeypatch):
    monkeypatch.setattr("blockq.protocol.limits.VALUES", 100)
    rows = [{"prompt": "a", "more": [[]] * 200}, {"prompt": "b", "more": [[]] * 90}]
    assert prompts(read(tmp_path, "a.json", json.dumps(rows))) == ["too_large", "b"]
