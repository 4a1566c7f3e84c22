"""Merged cells, cells without a value, and cells far from the table."""

import datetime
import struct
import zipfile
from contextlib import contextmanager

import pytest
import xlsxwriter
import xlwt

from blockq.producer.tables.read import bounds, trial
from blockq.protocol.errors import SetupError
from tests.files import swollen
from tests.files.reading import prompts, read
from tests.files.swollen import column, ods_row, ods_stray


@contextmanager
def new_sheet(folder, *rows):
    with xlsxwriter.Workbook(folder / "a.xlsx") as book:
        sheet = book.add_worksheet("Rows")
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
        yield sheet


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
    rows = [["a", "b"], [kettle, "Fast."], ["", "Loud."], ["lamp", error]]
    swollen.ods(tmp_path / "a.ods", Rows=[ods_row(*row) for row in rows])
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


@pytest.mark.parametrize(("name", "far"), [("a.xlsx", (100_000, 16_383)), ("a.xls", (65_535, 255))])
def test_cell_far_from_the_table_is_named_and_left_out(tmp_path, caplog, name, far):
    write = swollen.xls if name == "a.xls" else swollen.xlsx
    write(tmp_path / name, Rows=column("prompt", "a") | {far: "x", (3, far[1]): " "})
    assert prompts(read(tmp_path, name)) == ["a"]
    assert caplog.text.count("leaving out cell") == 1 and str(far[0] + 1) in caplog.text


def test_ods_sheet_that_is_too_large_is_refused_only_if_it_is_used(tmp_path):
    swollen.ods(
        tmp_path / "a.ods",
        Far=[ods_row("far"), ods_row("a"), *ods_stray("x")],
        Rows=[ods_row("prompt"), ods_row("a"), *ods_stray(" ")],
        Long=[ods_row("long"), ods_row("x" * 10_000, times=200_000)],
    )
    assert prompts(read(tmp_path, "a.ods")) == ["a"]
    with pytest.raises(SetupError, match=r"sheet 'Far' .* reaches as far as AMJ1000003"):
        read(tmp_path, "a.ods", template="{far}")
    with pytest.raises(SetupError, match=r"sheet 'Long' .* repeats long texts"):
        read(tmp_path, "a.ods", template="{long}")


def test_xlsx_sheet_that_is_damaged_is_refused_only_if_it_is_used(tmp_path):
    swollen.xlsx(tmp_path / "b.xlsx", Notes=column("notes"), Rows=column("prompt", "a"))
    with (
        zipfile.ZipFile(tmp_path / "b.xlsx") as old,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, b"<a>" * 200_000 if "sheet1" in name else old.read(name))
    assert prompts(read(tmp_path, "a.xlsx")) == ["a"]
    with pytest.raises(SetupError, match=r"sheet 'Notes' .* nested too deeply"):
        read(tmp_path, "a.xlsx", sheet="Notes")


def test_xlsb_sheet_that_is_too_large_is_refused_only_if_it_is_used(tmp_path):
    def record(kind, content=b""):
        start = [kind] if kind < 128 else [kind & 127 | 128, kind >> 7]
        return bytes([*start, len(content)]) + content

    def text(words):
        return struct.pack("<I", len(words)) + words.encode("utf-16-le")

    def sheet(cells):
        rows = (
            record(0, struct.pack("<I", row) + bytes(13))
            + record(6, struct.pack("<II", at, 0) + text(value))
            for (row, at), value in cells.items()
        )
        return (
            record(129)
            + record(148, bytes(16))
            + record(145)
            + b"".join(rows)
            + record(146)
            + record(130)
        )

    sheets = {"Far": column("far") | {(1_000_000, 50): "x"}, "Rows": column("prompt", "a")}
    listed = (record(156, bytes(8) + text(name) + text(name)) for name in sheets)
    links = (
        f'<Relationship Id="{n}" Type="t/worksheet" Target="worksheets/{n}.bin"/>' for n in sheets
    )
    main = '<Relationship Id="w" Type="t/officeDocument" Target="xl/workbook.bin"/>'
    with zipfile.ZipFile(tmp_path / "a.xlsb", "w") as book:
        book.writestr("_rels/.rels", f"<Relationships>{main}</Relationships>")
        book.writestr("xl/workbook.bin", b"".join(listed) + record(144) + record(132))
        book.writestr(
            "xl/_rels/workbook.bin.rels", f"<Relationships>{''.join(links)}</Relationships>"
        )
        for name, cells in sheets.items():
            book.writestr(f"xl/worksheets/{name}.bin", sheet(cells))
    assert prompts(read(tmp_path, "a.xlsb")) == ["a"]
    with pytest.raises(SetupError, match=r"sheet 'Far' .* limit of 256 MiB"):
        read(tmp_path, "a.xlsb", template="{far}")


@pytest.mark.parametrize("name", ["a.xlsx", "a.xls"])
def test_streamed_sheet_has_the_values_of_a_loaded_one(tmp_path, monkeypatch, name):
    cells = {
        "text": (" a\r\nb _x0041_ ", "General", " a\nb _x0041_ "),
        "whole": (7, "0", 7),
        "part": (0.5, "0%", 0.5),
        "truth": (False, "General", False),
        "day": (45_000, "yyyy-mm-dd", datetime.date(2023, 3, 15)),
        "moment": (45_000.25, "yyyy-mm-dd hh:mm", datetime.datetime(2023, 3, 15, 6)),
        "time": (0.25, "hh:mm", datetime.time(6)),
        "span": (1.25, "[h]:mm:ss", datetime.timedelta(hours=30)),
    }
    book = xlwt.Workbook() if name == "a.xls" else xlsxwriter.Workbook(tmp_path / name)
    sheet = book.add_sheet("Rows") if name == "a.xls" else book.add_worksheet()
    for at, (head, (value, shape, _)) in enumerate(cells.items(), 1):
        sheet.write(1, at, head)
        if name == "a.xls":
            sheet.write(3, at, value, xlwt.easyxf(num_format_str=shape))
        else:
            sheet.write(3, at, value, book.add_format({"num_format": shape}))
    sheet.write(4, 2, 8)
    if name == "a.xls":
        sheet.merge(3, 4, 1, 1)
        book.save(tmp_path / name)
    else:
        sheet.merge_range(3, 1, 4, 1, cells["text"][0])
        book.close()
    for fits in (True, False):
        monkeypatch.setattr(trial, "fits", lambda *_, fits=fits: fits)
        first, second = read(tmp_path, name, template="{text}")
        assert (first.line, first.columns) == (4, {head: each[2] for head, each in cells.items()})
        assert (second.columns["text"], second.columns["whole"]) == (cells["text"][2], 8)


def test_long_text_in_very_many_cells_is_refused_unless_few_rows_are_wanted(tmp_path, monkeypatch):
    monkeypatch.setattr(bounds, "_FREE_BYTES", 1 << 20)
    monkeypatch.setattr(bounds, "_RATIO", 100)
    cells = {(row, 1): "x" * 32_000 for row in range(1, 50)}
    swollen.xlsx(tmp_path / "a.xlsx", Rows=column("prompt", *"a" * 49) | cells)
    with pytest.raises(SetupError, match="expand past the limit of 1 MiB"):
        read(tmp_path, "a.xlsx")
    assert prompts(read(tmp_path, "a.xlsx", limit=2)) == ["a", "a"]


def test_long_text_is_counted_before_a_sheet_is_parsed_and_refuses_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(bounds, "_FREE_BYTES", 1 << 20)
    monkeypatch.setattr(bounds, "_RATIO", 100)
    swollen.xlsx(
        tmp_path / "a.xlsx",
        Long=column("long", *["x" * 32_000] * 40),
        Fits=column("fits", *["&ü" * 16_000] * 30),  # its XML is over the limit, but not its text
    )
    with pytest.raises(SetupError, match=r"sheet 'Long' of .* repeats its values"):
        read(tmp_path, "a.xlsx", template="{long}")
    assert len(read(tmp_path, "a.xlsx", template="{fits}")) == 30


def test_merged_range_as_large_as_the_sheet_makes_no_rows(tmp_path):
    whole = 'table:number-rows-spanned="1000000" table:number-columns-spanned="16000"'
    rows = [ods_row("a", "b"), ods_row("1", (whole, "all")), ods_row("2")]
    swollen.ods(tmp_path / "a.ods", Rows=rows)
    assert prompts(read(tmp_path, "a.ods", template="{a} {b}")) == ["1 all", "2 all"]


def test_sheet_without_a_header_gets_one(tmp_path):
    with new_sheet(tmp_path, [], [None, 1, "a"], [None, 2, "b"]):
        pass
    with pytest.raises(SetupError, match="--header"):
        read(tmp_path, "a.xlsx")
    assert prompts(read(tmp_path, "a.xlsx", header="n,prompt")) == ["a", "b"]
    with pytest.raises(SetupError, match=r"row 2 of .* has 2 cells"):
        read(tmp_path, "a.xlsx", header="prompt")
