"""Sheets too large for calamine, through slower libraries that keep a shared text only once.

Their values are made the same as calamine's.
"""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime, time
from functools import lru_cache, partial
from itertools import compress
from typing import Any

from blockq.producer.tables.read.source import Source
from blockq.producer.tables.read.workbook.sheet import Cells, Row, Sheet, error_cell
from blockq.settings.extras import require_extra

_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f])_")  # of a control character, such as a CR
_PURPOSE = "reading a large workbook"


def xlsx_rows(source: Source, name: str) -> Iterator[Row]:
    require_extra("tables", _PURPOSE, "openpyxl")
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # of what it would lose in saving
    unescaped = lru_cache(8)(partial(_ESCAPE.sub, lambda found: chr(int(found[1], 16))))
    options = {"read_only": True, "data_only": True, "keep_links": False}
    with source.seekable() as file, closing(openpyxl.load_workbook(file, **options)) as book:
        if (sheet := book[name]) not in book.worksheets:  # it is a chart
            return
        sheet.reset_dimensions()  # or else each row is as wide as the widest
        for number, row in enumerate(sheet.iter_rows()):
            if not row:
                continue
            cells: Cells = {}
            for at, cell in enumerate(row):
                if (value := cell.value) is None or value == "":
                    continue
                if cell.data_type == "e":
                    cells[at] = error_cell(value)
                else:
                    cells[at] = unescaped(value) if isinstance(value, str) else _plain(value)
            yield number, cells


def xls_sheets(content: bytes, wanted: str | None) -> list[Sheet]:
    require_extra("tables", _PURPOSE, "xlrd", "openpyxl")
    import xlrd

    book = xlrd.open_workbook(
        file_contents=content,
        logfile=io.StringIO(),  # or else its remarks go to standard output
        formatting_info=True,  # for the merged cells
        ragged_rows=True,
    )
    found = []
    for each in book.sheets():
        if wanted not in (None, *book.sheet_names()):
            found.append(Sheet(each.name))
        elif not each.visibility if wanted is None else each.name == wanted:
            areas = [((top, a), (below - 1, z - 1)) for top, below, a, z in each.merged_cells]
            found.append(Sheet(each.name, partial(_xls_rows, book, each), areas))
    return found


def _xls_rows(book: Any, sheet: Any) -> Iterator[Row]:
    import xlrd
    from openpyxl.styles.numbers import is_timedelta_format
    from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

    epoch = MAC_EPOCH if book.datemode else WINDOWS_EPOCH
    for number in range(sheet.nrows):
        cells, kinds = {}, sheet.row_types(number)
        for at in compress(range(len(kinds)), kinds):
            kind, value = kinds[at], sheet.cell_value(number, at)
            if kind == xlrd.XL_CELL_DATE:
                key = book.xf_list[sheet.cell_xf_index(number, at)].format_key
                lasts = key == 46 or is_timedelta_format(book.format_map[key].format_str)
                with suppress(OverflowError, ValueError):
                    value = _plain(from_excel(value, epoch, timedelta=lasts))
            elif kind == xlrd.XL_CELL_BOOLEAN:
                value = bool(value)
            elif kind == xlrd.XL_CELL_ERROR:
                value = error_cell(xlrd.error_text_from_code.get(value, ""))
            if value != "":
                cells[at] = value
        yield number, cells


def _plain(value: Any) -> Any:
    if isinstance(value, datetime) and value.time() == time():
        return value.date()
    return float(value) if type(value) is int else value
