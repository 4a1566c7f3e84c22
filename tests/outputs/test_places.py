"""Folders of shards, and outputs behind a URL."""

import json
import os
from pathlib import Path

import fsspec
import polars as pl
import pyarrow.parquet as pq
import pytest

from blockq.producer.job.output.output import Output
from tests.cli.shell import json_lines
from tests.cli.test_resume import write
from tests.cli.test_run import write_rows

SHARDS = ("run", "a.csv", "--shard-rows", 2, "-o")


@pytest.fixture(params=["here", "s3"])
def root(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path)


def store(url):
    found, path = fsspec.core.url_to_fs(url)
    found.invalidate_cache()
    return found, path


def names(url):
    found, path = store(url)
    return sorted(map(os.path.basename, found.ls(path)))


def content(url):
    found, path = store(url)
    return found.cat_file(path)


def put(url, data):
    with fsspec.open(url, "wb") as file:
        file.write(data)


def read_back(blockq, url):
    return [row["text"] for row in blockq("run", url, "--template", "{text}").rows]


def test_shards_are_read_back_and_none_is_left_of_an_earlier_run(blockq, engine, root):
    parts = f"{root}/parts/"
    write(*"abcde")
    assert blockq(*SHARDS, parts).status == 0
    assert names(parts) == ["_SUCCESS", *(f"part-0000{n}.jsonl" for n in range(3))]
    write(*"abc")
    assert blockq(*SHARDS, parts.rstrip("/"), "--output-format", "csv").status == 0
    assert names(parts) == ["_SUCCESS", "part-00000.csv", "part-00001.csv"]
    write(*"ab")
    assert blockq(*SHARDS, parts, "--output-format", "csv").status == 0
    assert (names(parts), len(engine.prompts)) == (["_SUCCESS", "part-00000.csv"], 5)
    assert read_back(blockq, parts) == ["a", "b"]


def test_stopped_run_leaves_no_shard_of_the_run_before_it(blockq, engine, monkeypatch):
    write(*"abcde")
    words, add = (*SHARDS, "parts/"), Output.add
    blockq(*words)

    def stop_after_a_shard(self, finished, model):
        for line in finished:
            add(self, [line], model)
            if line[0].id == "3":
                raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Output, "add", stop_after_a_shard)
        assert blockq(*words, "--template", "{prompt}!").status == 130
    assert names("parts") == ["part-00000.jsonl"]
    assert blockq(*words, "--template", "{prompt}!").status == 0
    assert len(engine.prompts) == 10
    assert read_back(blockq, "parts") == [f"{letter}!" for letter in "abcde"]


@pytest.mark.parametrize(
    ("root", "output", "file"),
    [("s3", "o.csv", "o.csv"), ("here", "p/", "p/part-00000.jsonl")],
    indirect=["root"],
)
def test_what_blockq_has_not_written_is_left_alone(blockq, engine, root, output, file):
    write("a")
    words, file = (*SHARDS, f"{root}/{output}"), f"{root}/{file}"
    for cause in ("not the output of an earlier run", "did not write"):
        put(file, b"mine\n")
        refused = blockq(*words)
        assert (refused.status, content(file)) == (2, b"mine\n") and cause in refused.err
        assert blockq(*words, "--overwrite").status == 0 and b"mine" not in content(file)


def test_overwriting_a_folder_removes_only_shards(blockq, engine):
    write("a")
    put("p/notes.md", b"mine")
    assert "holds other files, such as 'notes.md'" in blockq(*SHARDS, "p").err
    assert not Path(".p.blockq").exists()
    put("p/part-00007-spark.parquet", b"old")
    assert blockq(*SHARDS, "p", "--overwrite").status == 0
    assert names("p") == ["_SUCCESS", "notes.md", "part-00000.jsonl"]
    assert "is the input" in blockq("run", "p", "-o", "p", "--template", "{text}").err


def test_folder_within_the_input_is_not_read(blockq, engine):
    Path("d").mkdir()
    write("a", name="d/a.csv")
    assert [blockq("run", "d", "-o", "d/out.csv.gz/").status for _ in range(2)] == [0, 0]
    assert (names("d/out.csv.gz"), engine.prompts) == (["_SUCCESS", "part-00000.csv.gz"], ["a"])


def test_parquet_shards_have_the_same_types_and_each_the_record(blockq, engine):
    write_rows("a.jsonl", *({"prompt": "a", "x": x} for x in (None, None, 1, 2, 0.5)))
    assert blockq("run", "a.jsonl", "--shard-rows", 2, "-o", "out.parquet/").status == 0
    assert pl.read_parquet("out.parquet")["x"].to_list() == [None, None, 1.0, 2.0, 0.5]
    files = [pq.read_metadata(path) for path in sorted(Path("out.parquet").glob("part-*"))]
    assert [file.num_rows for file in files] == [2, 2, 1]
    assert {json.loads(file.metadata[b"blockq"])["prompt_tokens"] for file in files} == {5}


def test_file_behind_a_url_resumes_and_has_its_record_on_any_machine(
    blockq, command, engine, s3, monkeypatch
):
    for prompts in ("a", "ab"):
        write(*prompts)
        assert blockq("run", "a.csv", "-o", f"{s3}/x/out.jsonl").status == 0
    rows = json_lines(content(f"{s3}/x/out.jsonl").decode())
    assert [row["text"] for row in rows] == engine.prompts == ["a", "b"]
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("elsewhere"))
    assert json.loads(command("about", f"{s3}/x/out.jsonl").out)["input"]["rows"] == 2


def test_url_that_takes_no_output_shows_before_any_work(blockq, engine, s3):
    write("a")
    put(f"{s3}/rows/a.csv", b"prompt\na")
    for source, output, cause in (
        ("a.csv", f"{s3}-absent/out.jsonl", "bucket does not exist"),
        ("a.csv", "nosuch://me:secret@place/out.jsonl", "cannot use nosuch://place/out.jsonl"),
        (f"{s3}/rows/", f"{s3}/rows/out.csv", "would be read as input"),
    ):
        refused = blockq("run", source, "-o", output)
        assert refused.status == 2 and cause in refused.err and "secret" not in refused.err
    assert not engine.prompts
