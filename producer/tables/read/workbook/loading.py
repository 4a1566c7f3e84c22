"""A workbook's sheets. calamine reads every format, but holds a sheet whole, as a grid with a copy
of each cell's text. What would take too much memory so is streamed, or else refused.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from blockq.producer.tables.read import trial
from blockq.producer.tables.read.bounds import DECODING_BYTES, Expansion, mebibytes
from blockq.producer.tables.read.source import Source
from blockq.producer.tables.read.workbook import shared_texts, streamed
from blockq.producer.tables.read.workbook.archive import Archive, TooLarge
from blockq.producer.tables.read.workbook.sheet import Row, Sheet, error_cell
from blockq.producer.tables.read.workbook.survey import OdsSheets, survey_xlsx
from blockq.protocol.errors import SetupError, listed, shown
from blockq.settings.temporary import naming_full_disk

_RATIO = 200  # of a real workbook's memory to its file, at most


def sheets(source: Source, wanted: str | None, all_rows: bool) -> list[Sheet]:
    """The `wanted` one, or all that are visible. `all_rows` is whether every row will be read."""
    most = DECODING_BYTES + _RATIO * source.size
    with source.seekable() as file, explained(source.name):
        if file.read(2) != b"PK":
            found = _of_xls(file, wanted)
        elif "content.xml" in (archive := Archive(file)):
            found = _of_ods(file, archive, wanted, most)
        elif "xl/workbook.bin" in archive:
            found = _of_xlsb(file, wanted, most)
        else:
            found = _of_xlsx(file, archive, wanted, most, source, all_rows)
        if wanted is not None and wanted not in [sheet.name for sheet in found]:
            names = listed([sheet.name for sheet in found])
            raise SetupError(f"{source.name} has no sheet {shown(wanted)}, only {names}")
    return found


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except TooLarge as error:
        raise SetupError(f"{name} {error}") from None
    except Exception as error:  # each library has many errors for a damaged file
        raise SetupError(
            f"{name} cannot be read as a workbook ({error}). If it is a ZIP archive, unpack "
            "it; if it has a password, save it without"
        ) from None


def _of_xlsx(
    file: IO[bytes], archive: Archive, wanted: str | None, most: int, source: Source, all_rows: bool
) -> list[Sheet]:
    expansion = Expansion(source.name, source.size) if all_rows else None
    surveys = survey_xlsx(archive, wanted, most, expansion)
    known = {name: survey.sheet for name, survey in surveys.items()}
    sound = [name for name, sheet in known.items() if not sheet.refusal]
    for part in (shared_texts.PART, "xl/styles.xml"):
        if part in archive:
            archive.open(part).close()  # refuses one that is too large
    for name, survey in surveys.items():
        if survey.only_repeats and len(surveys) > 1:
            survey.sheet.read = partial(streamed.xlsx_rows, source, name)
    if surveys and not sound:
        return list(known.values())
    small = sum(surveys[name].loaded_bytes for name in sound) <= DECODING_BYTES
    if small and trial.fits(trial.load_sheets, file, DECODING_BYTES, sound):
        return _loaded(file, wanted, known)
    for name in sound:
        known[name].read = partial(streamed.xlsx_rows, source, name)
    return list(known.values())


def _of_xls(file: IO[bytes], wanted: str | None) -> list[Sheet]:
    if trial.fits(trial.load_sheets, file, DECODING_BYTES, []):  # opening it loads all sheets
        return _loaded(file, wanted, {})
    file.seek(0)
    return streamed.xls_sheets(file.read(), wanted)


def _of_ods(file: IO[bytes], archive: Archive, wanted: str | None, most: int) -> list[Sheet]:
    found = OdsSheets(archive, most // 2)  # calamine copies its grid once
    with ExitStack() as cleanup:
        if found.cuts:
            with naming_full_disk("a copy of a workbook"):
                file = cleanup.enter_context(tempfile.TemporaryFile())
                archive.copy_ods(file, found.cuts)
                file.flush()
        if not trial.fits(trial.load_sheets, file, most + _size(file), []):
            raise TooLarge(_over(most))
        known = {name: survey.sheet for name, survey in found.surveys.items()}
        return _loaded(file, wanted, known, with_refused=True)


def _of_xlsb(file: IO[bytes], wanted: str | None, most: int) -> list[Sheet]:
    fits = partial(trial.fits, trial.load_sheets, file, most)
    if fits(None):
        return _loaded(file, wanted, {})
    if not fits([]):
        raise TooLarge(_over(most))
    kept, refused = list[str](), {}
    for name in _names(_open(file), wanted):
        if fits([*kept, name]):
            kept.append(name)
        else:
            refused[name] = Sheet(name, refusal=_over(most))
    return _loaded(file, wanted, refused)


def _loaded(
    file: IO[bytes], wanted: str | None, surveyed: dict[str, Sheet], with_refused: bool = False
) -> list[Sheet]:
    book, found = _open(file), []
    if wanted is not None and wanted not in book.sheet_names:
        return list(map(Sheet, book.sheet_names))
    for name in _names(book, wanted):
        found.append(sheet := surveyed.get(name) or Sheet(name))
        if sheet.refusal and not with_refused:
            continue
        try:
            grid = book.get_sheet_by_name(name, load_merged_cells=name not in surveyed)
        except CalamineError as error:
            sheet.refusal = f"cannot be loaded ({error})"
            continue
        sheet.read = partial(_rows, grid)
        if name not in surveyed:
            sheet.merged = grid.merged_cell_ranges
    return found


def _open(file: IO[bytes]) -> CalamineWorkbook:
    file.seek(0)
    return CalamineWorkbook.from_filelike(file)


def _names(book: CalamineWorkbook, wanted: str | None) -> list[str]:
    usual = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    visible = [each.name for each in book.sheets_metadata if (each.typ, each.visible) == usual]
    return visible if wanted is None else [wanted]


def _rows(grid: CalamineSheet) -> Iterator[Row]:
    if not grid.start:
        return
    left = grid.start[1]
    rows: Iterator[list[Any]] = grid.iter_rows(preserve_errors=True)
    for number, row in enumerate(rows):
        if row.count("") == len(row):  # the quick way, for a sheet that is mostly empty
            continue
        cells = {at: cell for at, cell in enumerate(row, left) if cell != ""}
        if CellError in map(type, row):
            errors = ((at, cell) for at, cell in cells.items() if isinstance(cell, CellError))
            yield number, cells | {at: error_cell(cell.value) for at, cell in errors}
        else:
            yield number, cells


def _size(file: IO[bytes]) -> int:
    return file.seek(0, 2)


def _over(most: int) -> str:
    return (
        f"would take more than the limit of {mebibytes(most)} for a file of its size, as for a "
        "cell far from the table or a long text in many cells: save it as xlsx"
    )
