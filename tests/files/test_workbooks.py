"""Merged cells, cells without a value, and cells far from the table."""

import zipfile
from contextlib import contextmanager

import pytest
import xlsxwriter

from blockq.protocol.errors import SetupError
from tests.files.reading import prompts, read


@contextmanager
def new_sheet(folder, *rows):
    with xlsxwriter.Workbook(folder / "a.xlsx") as book:
        sheet = book.add_worksheet("Rows")
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
        yield sheet


def write_ods(folder, *rows):
    """A row is a list of cells, each a text or the attributes and the text of one."""

    def cell(content):
        more, text = content if isinstance(content, tuple) else ("", content)
        if not text:
            return f"<table:table-cell {more}/>"
        opening = f'<table:table-cell office:value-type="string" {more}>'
        return f"{opening}<text:p>{text}</text:p></table:table-cell>"

    body = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    with zipfile.ZipFile(folder / "a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f'<d><table:table table:name="a">{body}</table:table></d>')


def test_merged_cell_has_its_value_in_every_row_and_column_that_it_covers(tmp_path):
    with new_sheet(tmp_path) as sheet:
        sheet.merge_range("B1:C1", "Reviews of May")
        sheet.merge_range("B2:B3", "product")
        sheet.merge_range("C2:C3", "review")
        sheet.merge_range("B4:B5", "kettle")
        sheet.write_column("C4", ["Fast.", "Loud.", "Of nothing."])
        sheet.merge_range("B7:C8", "gone")
        sheet.merge_range("E2:E9", "")
    assert prompts(read(tmp_path, "a.xlsx", template="{product}: {review}")) == [
        *("kettle: Fast.", "kettle: Loud.", ": Of nothing.", "gone: gone")
    ]


def test_ods_has_merged_cells_and_errors_too(tmp_path):
    kettle, error = ('table:number-rows-spanned="2"', "kettle"), ('calcext:value-type="error"', "#")
    write_ods(tmp_path, ["a", "b"], [kettle, "Fast."], ["", "Loud."], ["lamp", error])
    found = prompts(read(tmp_path, "a.ods", template="{a}: {b}"))
    assert found == ["kettle: Fast.", "kettle: Loud.", "malformed"]


def test_cell_without_a_value_fails_the_rows_that_need_it(tmp_path):
    with new_sheet(tmp_path, ["first", "name"], *[["Red"]] * 4) as sheet:
        for row, value in enumerate(["Kite", "", 0, "#DIV/0!", ""], 1):
            sheet.write_formula(row, 1, "=A2", None, value)
    good, *failed = read(tmp_path, "a.xlsx", template="{first} {name}")
    assert good.request.prompt == "Red Kite"
    assert [row.result.error.partition(";")[0] for row in failed] == [
        "cell B3 holds a formula that was saved without its value",
        "cell B4 holds a formula that was saved without its value",
        "cell B5 holds #DIV/0!",
        "cell B6 holds a formula that was saved without its value",
    ]
    rows = read(tmp_path, "a.xlsx", template="{first}", limit=4)
    assert prompts(rows) == ["Red"] * 4
    assert [row.columns["name"] for row in rows] == ["Kite", "=A2", "=A2", "#DIV/0!"]


def test_cell_far_from_the_table_is_named_before_the_sheet_is_loaded(tmp_path):
    with new_sheet(tmp_path, ["prompt"], ["a"]) as sheet:
        sheet.write("XFD20000", " ")
    with pytest.raises(SetupError, match="reaches as far as XFD20000"):
        read(tmp_path, "a.xlsx")


def test_sheet_without_a_header_gets_one(tmp_path):
    with new_sheet(tmp_path, [], [None, 1, "a"], [None, 2, "b"]):
        pass
    with pytest.raises(SetupError, match="--header"):
        read(tmp_path, "a.xlsx")
    assert prompts(read(tmp_path, "a.xlsx", header="n,prompt")) == ["a", "b"]
    with pytest.raises(SetupError, match=r"row 2 of .* has 2 cells"):
        read(tmp_path, "a.xlsx", header="prompt")
