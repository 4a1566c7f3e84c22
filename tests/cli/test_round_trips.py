"""What a run writes, the next one reads as it was."""

import csv
import math
from array import array
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from tests.cli.test_outputs import sheet
from tests.cli.test_run import write_rows
from tests.files.reading import read

HARMLESS = ["+44 20 7946 0000", "+1 (202) 555-0100", "-5", "-5 kg (net)", "+3%", "@me hi!", "'tis"]
RUNNABLE = ["=1+1", " \t=A1", "+cmd|' /C calc'!A0", "@SUM(A1)", "-2+3", "-1*MAX (2)", "+'a'!B1"]
AWKWARD = ["- item", "'=1", "''-x", "'-5", "'", "a\r\nb\rc\n", "\rx", ' "a", b ', "_x000D_", "\t"]


def test_only_cells_that_could_run_and_the_models_text_are_guarded(blockq, echo_pipeline):
    write_rows("a.jsonl", *({"prompt": "- item", "cell": cell} for cell in HARMLESS + RUNNABLE))
    assert blockq("run", "a.jsonl", "-o", "out.csv").status == 0
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["cell"] for row in rows] == HARMLESS + [f"'{cell}" for cell in RUNNABLE]
    assert (rows[0]["prompt"], rows[0]["text"]) == ("- item", "'- item")


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.xlsx"])
def test_every_cell_is_restored(blockq, echo_pipeline, name):
    cells = [*HARMLESS, *RUNNABLE, *AWKWARD, "é" + "😀" * 40_000, "1" * 32_768]
    write_rows("a.jsonl", *({"prompt": "- item", "=cell": cell} for cell in cells))
    assert blockq("run", "a.jsonl", "-o", name).status == 0
    rows = read(None, name, template="{text}")
    assert [row.columns["=cell"] for row in rows] == cells
    assert {row.request.prompt for row in rows} == {"- item"}


def test_apostrophes_of_another_programs_file_stay():
    (row,) = read(Path(), "a.csv", "prompt\n'=1+1")
    assert row.request.prompt == "'=1+1"


def test_long_text_goes_on_in_the_next_columns_of_a_workbook(blockq, echo_pipeline):
    write_rows("a.jsonl", {"prompt": "a", "doc": "x" * 70_000, "share": 0.1 + 0.2})
    assert blockq("run", "a.jsonl", "-o", "out.xlsx").status == 0
    (row,) = sheet("out.xlsx")
    assert list(row)[2:6] == ["doc", "doc (continued 2)", "doc (continued 3)", "share"]
    assert (len(row["doc"]), row["share"]) == (32_767, 0.1 + 0.2)


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.xlsx"])
def test_blank_row_keeps_its_place_among_vectors(blockq, echo_pipeline, name):
    Path("a.csv").write_text('text\nfirst\n""\nthird\n\nfifth\n\n')
    Path("a.txt").write_text("first\n \nthird\n\nfifth\n\n")
    with xlsxwriter.Workbook("a.xlsx") as book:
        book.add_worksheet().write_column("A1", ["text", "first", None, "third", None, "fifth"])
    outcome = blockq("run", name, "--embed", "{text}", "-o", "v.npy")
    assert (outcome.status, "the row is blank" in outcome.err) == (1, True)
    numbers = array("f", Path("v.npy").read_bytes()[128:])
    firsts = numbers[:: len(numbers) // 5]
    assert list(map(math.isnan, firsts)) == [False, True, False, True, False]


def test_shards_whose_types_differ_lose_no_value(blockq, echo_pipeline):
    small = pa.array([1], pa.int8())
    pq.write_table(pa.table({"prompt": ["a"], "x": [2**60 + 1], "y": [1], "z": small}), "1.parquet")
    pq.write_table(pa.table({"prompt": ["b"], "x": [0.5], "y": ["n/a"], "z": small}), "2.parquet")
    assert blockq("run", "1.parquet", "2.parquet", "-o", "out.parquet").status == 0
    out = pq.read_table("out.parquet")
    assert out.select(["x", "y"]).to_pydict() == {"x": [str(2**60 + 1), "0.5"], "y": ["1", "n/a"]}
    assert out["z"].type == pa.int8()
