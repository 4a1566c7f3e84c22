"""Small files that expand to far more. The tests use them small, and a benchmark at full size."""

import gzip
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter
import xlwt


def xlsx(path, **sheets):
    """Each sheet is a dict of values by their row and column."""
    with xlsxwriter.Workbook(path) as book:
        for name, cells in sheets.items():
            sheet = book.add_worksheet(name)
            for place, value in cells.items():
                sheet.write(*place, value)


def xls(path, **sheets):
    book = xlwt.Workbook()
    for name, cells in sheets.items():
        sheet = book.add_sheet(name)
        for place, value in cells.items():
            sheet.write(*place, value)
    book.save(path)


def ods(path, **sheets):
    """Each sheet is a list of rows, as `ods_row` makes them."""
    tables = [
        f'<table:table table:name="{n}">{"".join(s)}</table:table>' for n, s in sheets.items()
    ]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f"<d>{''.join(tables)}</d>")


def ods_row(*cells, times=1):
    """A cell is a text, or the attributes and the text of one."""

    def cell(content):
        more, text = content if isinstance(content, tuple) else ("", content)
        if not text:
            return f"<table:table-cell {more}/>"
        opening = f'<table:table-cell office:value-type="string" {more}>'
        return f"{opening}<text:p>{text}</text:p></table:table-cell>"

    opening = f'<table:table-row table:number-rows-repeated="{times}">'
    return f"{opening}{''.join(map(cell, cells))}</table:table-row>"


def ods_stray(text):
    """Rows that end in a cell at AMJ1000001, or as far below as there are rows before them."""
    return [
        ods_row("", times=1_000_000),
        ods_row(('table:number-columns-repeated="1023"', ""), text),
    ]


def column(*values):
    return {(row, 0): value for row, value in enumerate(values)}


def beside_prompts(values):
    """A table whose column `more` no request needs."""
    return pa.table({"prompt": [f"row {n % 10}" for n in range(len(values))], "more": values})


def parquet(path, values, **options):
    """Without Arrow's own schema, as other programs write it, so a dictionary is read as text."""
    pq.write_table(beside_prompts(values), path, compression="zstd", store_schema=False, **options)


def arrow(path, values):
    table, options = beside_prompts(values), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(path, table.schema, options=options) as file:
        file.write_table(table)


def one_value(length, rows):
    return pa.DictionaryArray.from_arrays(pa.repeat(0, rows).cast(pa.int32()), ["x" * length])


def list_of_nulls(length, among=1):
    """In the last of so many rows."""
    return pa.ListArray.from_arrays([0] * among + [length], pa.nulls(length))


def gzipped(path, *parts):
    """A part is a text, or a text and how often it comes."""
    with gzip.open(path, "wt", compresslevel=1) as file:
        for text, times in ((part, 1) if isinstance(part, str) else part for part in parts):
            file.writelines(text * min(100_000, times - done) for done in range(0, times, 100_000))
