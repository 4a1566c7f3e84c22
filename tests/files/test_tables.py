"""Parquet, Arrow, workbooks, saved datasets, shards, and rows under a key."""

import datetime
import gzip
import json

import fsspec
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from blockq.protocol.errors import SetupError
from tests.files.reading import prompts, read

TABLE = pa.table({"id": [7, 8], "prompt": ["a", "b"], "max_tokens": [3.0, float("nan")]})


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as stream:
        stream.write(table)


def write_book(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)


def write_sheet(table, path):
    write_book(path, rows=[table.schema.names, [7, "a", 3], [8, "b"]])


@pytest.mark.parametrize(
    "write", [pq.write_table, pa.feather.write_feather, write_stream, write_sheet]
)
def test_binary_format_is_known_by_its_content(tmp_path, write):
    write(TABLE, str(tmp_path / "rows"))
    found = [(row.id, row.request.prompt, row.request.max_tokens) for row in read(tmp_path, "rows")]
    assert found == [("7", "a", 3), ("8", "b", None)]


def test_keys_that_only_other_rows_of_a_struct_have_are_left_out(tmp_path):
    schemas = [{"type": "integer"}, {"enum": ["a"]}]
    pq.write_table(pa.table({"prompt": ["a", "b"], "json_schema": schemas}), tmp_path / "a.parquet")
    assert [row.request.json_schema for row in read(tmp_path, "a.parquet")] == schemas


def test_typed_values_go_into_a_template_and_a_gap_is_an_error_row(tmp_path):
    day = datetime.date(2024, 5, 1)
    far = pa.array([2**62, 0, 0], pa.timestamp("ms"))
    table = pa.table({"day": [day, None, day], "x": [1.5, 1.0, float("nan")], "far": far})
    pq.write_table(table, tmp_path / "a.parquet")
    rows = read(tmp_path, "a.parquet", template="{day} {x}")
    assert prompts(rows) == ["2024-05-01 1.5", "invalid_request", "invalid_request"]
    assert rows[1].place == "row 2"


def test_workbook_as_people_keep_it(tmp_path):
    day = datetime.date(2024, 5, 1)
    rows = [[], [None, "My list"], [], [None, "Text", "Day"], [None, 42, day], [], [None, "007"]]
    write_book(tmp_path / "a.xlsx", Notes=[["Read me"]], Empty=[], Rows=rows)
    first, second = read(tmp_path, "a.xlsx", template="{text} {day}")
    assert prompts([first, second]) == ["42 2024-05-01", "007 "]
    assert (first.columns, second.place) == ({"Text": 42, "Day": day}, "row 7")


def test_workbook_with_two_sheets_of_rows_needs_a_choice(tmp_path):
    write_book(tmp_path / "a.xlsx", May=[["prompt"], ["a"]], June=[["prompt"], [1]])
    with pytest.raises(SetupError, match="'May', 'June'; choose one with --sheet"):
        read(tmp_path, "a.xlsx")
    assert prompts(read(tmp_path, "a.xlsx", sheet="June")) == ["1"]
    with pytest.raises(SetupError, match="no sheet 'July', only 'May', 'June'"):
        read(tmp_path, "a.xlsx", sheet="July")
    with pytest.raises(SetupError, match="needs 'text': row 1 has 'prompt'"):
        read(tmp_path, "a.xlsx", template="{text}")


@pytest.mark.parametrize(
    "write", [pq.write_table, pa.feather.write_feather, write_stream, write_sheet]
)
def test_binary_file_that_is_cut_off_is_refused(tmp_path, write):
    write(TABLE, str(tmp_path / "rows"))
    with pytest.raises(SetupError, match=r"damaged or cut off|cannot be read as a workbook"):
        read(tmp_path, "rows", (tmp_path / "rows").read_bytes()[:-30])


def test_text_under_the_name_of_a_binary_format_is_refused(tmp_path):
    with pytest.raises(SetupError, match="not in the format parquet"):
        read(tmp_path, "a.parquet", "version 1 of a pointer to a large file")
    assert prompts(read(tmp_path, "a.parquet", "prompt\na", input_format="csv")) == ["a"]


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "d").mkdir()
    for name, content in {
        "part-10.jsonl": b'"c"\n{oops',
        "part-2.jsonl.gz": gzip.compress(b'"b"'),
        "part-1.jsonl": '"a"'.encode("utf-16"),
        "part-3.jsonl": b"",
        "README.txt": b"no",
        "_SUCCESS": b"",
        ".hidden.jsonl": b'"no"',
    }.items():
        (tmp_path / "d" / name).write_bytes(content)
    return tmp_path


@pytest.mark.parametrize("name", ["d", "d/part-*", "**/*.jsonl*"])
def test_shards_are_read_in_the_order_of_their_numbers(shards, name):
    rows = read(shards, name)
    assert prompts(rows) == ["a", "b", "c", "malformed"]
    assert (rows[3].id, rows[3].place) == ("4", f"{shards}/d/part-10.jsonl, line 2")


def test_folder_of_several_formats_and_a_glob_of_nothing_are_refused(shards):
    (shards / "d/other.csv").write_text("prompt\na")
    with pytest.raises(SetupError, match=r"several formats \(csv, jsonl\)"):
        read(shards, "d")
    with pytest.raises(SetupError, match="no file matches"):
        read(shards, "d/*.parquet")


@pytest.mark.parametrize(
    "name", ["part-4.json", "part-4.txt", "part-4.jsonl.zst", "part-00004", "_temporary/0/4.jsonl"]
)
def test_file_of_a_folder_that_may_hold_rows_is_never_left_out(shards, name):
    (shards / "d" / name).parent.mkdir(parents=True, exist_ok=True)
    (shards / "d" / name).write_text('"d"')
    with pytest.raises(SetupError, match=rf"'{name}'.*as in '.*/d/\*\.jsonl'"):
        read(shards, "d")


def test_folder_may_hold_what_describes_its_rows_and_links_to_more(shards):
    for name in ("LICENSE", "README.md", "dataset_info.json", "cat.png", "part-1.jsonl.sha256"):
        (shards / "d" / name).write_text("{}")
    (shards / "more").mkdir()
    (shards / "more/1.jsonl").write_text('"d"')
    (shards / "more/back").symlink_to(shards / "d")
    (shards / "d/then").symlink_to(shards / "more")
    assert prompts(read(shards, "d")) == ["a", "b", "c", "malformed", "d"]


def test_glob_leaves_out_nothing_that_it_matches(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, text in {"_a.csv": "a", "b.csv": "b", "sub/c.csv": "c"}.items():
        (tmp_path / name).write_text(f"prompt\n{text}")
    assert prompts(read(tmp_path, "*")) == prompts(read(tmp_path, "**")) == ["a", "b", "c"]
    (tmp_path / "gone.csv").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match=r"gone\.csv"):
        read(tmp_path, "*.csv")


def test_columns_in_the_names_of_folders_are_read(tmp_path):
    table = pa.table({"text": ["a", "b"], "lang": ["en us", "de"]})
    pq.write_to_dataset(table, tmp_path / "d", partition_cols=["lang"])
    assert prompts(read(tmp_path, "d", template="{lang}: {text}")) == ["de: b", "en us: a"]


@pytest.mark.parametrize(("name", "wanted"), [("1.csv", "a"), ("*.csv", "ab"), ("", "ab")])
def test_url_is_read_through_fsspec(name, wanted):
    fsspec.filesystem("memory").pipe({"/rows/1.csv": b"prompt\na", "/rows/2.csv": b"prompt\nb"})
    assert prompts(read(None, f"memory://rows/{name}")) == list(wanted)


def test_url_that_cannot_be_read_is_shown_without_its_secrets():
    with pytest.raises(SetupError, match=r"cannot read memory://gone/a\.csv") as error:
        read(None, "memory://me:secret@gone/a.csv?key=secret")
    assert "secret" not in str(error.value)


ROWS = [{"input": "a", "tags": [{"input": "no"}]}, {"input": "b"}]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "content",
    [
        {"examples": ROWS},
        {"name": "x", "words": ["y"], "authors": [{"name": "z"}], "examples": ROWS, "version": 1},
        {"data": {"count": 2, "items": ROWS}},
        {"inputs": ["a", "b"]},
    ],
)
def test_rows_may_sit_under_a_key(tmp_path, content, indent):
    rows = read(tmp_path, "a.json", json.dumps(content, indent=indent), template="{input}")
    assert prompts(rows) == ["a", "b"]


def test_object_that_is_a_row_itself_stays_one(tmp_path):
    row = json.dumps({"input": "x", "examples": ROWS})
    assert prompts(read(tmp_path, "a.json", row, template="{input}")) == ["x"]
    assert len(read(tmp_path, "a.json", template="{input}", rows_key="examples")) == 2


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ({"train": ROWS, "test": ROWS}, {}, "under 'train', 'test'; choose with --rows-key"),
        ({"train": ROWS}, {"rows_key": "dev"}, "no rows under 'dev', only under 'train'"),
        ({"input": {"0": "a", "1": "b"}}, {}, "saved by columns"),
        ({"question": "a", "choices": ["b", "c"]}, {}, "it has 'question', 'choices'"),
    ],
)
def test_object_whose_rows_are_in_doubt_is_refused(tmp_path, content, settings, message):
    with pytest.raises(SetupError, match=message):
        read(tmp_path, "a.json", json.dumps(content), template="{input}", **settings)


def test_comma_may_follow_the_last_key_of_an_object(tmp_path):
    content = '{"rows": [{"prompt": "a,}",}, {"prompt": "b"},],\n}'
    assert prompts(read(tmp_path, "a.json", content)) == ["a,}", "b"]


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_empty_file_that_a_failed_export_left_holds_no_rows(tmp_path, name):
    with pytest.raises(SetupError, match="holds no rows"):
        read(tmp_path, name, b"")
