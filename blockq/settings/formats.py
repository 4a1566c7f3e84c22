"""The formats of files. A new one is an entry here, and a reader or a writer."""

from collections.abc import Mapping
from typing import NamedTuple


class InputFormat(NamedTuple):
    reader: str  # a module of blockq.producer.tables.read that has an `open_reader`
    suffixes: tuple[str, ...]
    # The first bytes of a binary format's files, and what to call a file that starts so.
    signatures: Mapping[bytes, str] = {}
    library: str = ""  # that the reader imports from the `tables` extra


# The names are the choices of --input-format. Text formats are told apart by their content too.
INPUT_FORMATS = {
    "jsonl": InputFormat("text_reader", (".jsonl", ".ndjson")),
    "json": InputFormat("text_reader", (".json",)),
    "csv": InputFormat("text_reader", (".csv",)),
    "tsv": InputFormat("text_reader", (".tsv", ".tab")),
    "text": InputFormat("text_reader", (".txt",)),
    "parquet": InputFormat(
        "arrow_reader", (".parquet", ".pq"), {b"PAR1\x15": "a Parquet file"}, "pyarrow"
    ),
    "arrow": InputFormat(
        "arrow_reader",
        (".arrow", ".arrows", ".feather", ".ipc"),
        {b"ARROW1\0": "an Arrow file", b"\xff\xff\xff\xff": "an Arrow stream"},
        "pyarrow",
    ),
    "xlsx": InputFormat(
        "sheet_reader",
        (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
        {
            b"PK\x03\x04": "a spreadsheet or a ZIP archive",
            b"\xd0\xcf\x11\xe0": "an Office document",
        },
        "python_calamine",
    ),
}


class OutputFormat(NamedTuple):
    writer: str  # `module:Class` in blockq.producer.tables.write; see `TableWriter`
    whole: bool = True  # whether a file is of use only once it is complete
    binary: bool = False
    library: str = ""  # that the writer imports from the `tables` extra
    numbers_only: bool = False  # then prompts are embedded, and only its place identifies a row


# The names are the choices of --output-format, and the suffixes of the files.
OUTPUT_FORMATS = {
    "jsonl": OutputFormat("writers:JsonlWriter", whole=False),
    "json": OutputFormat("writers:ArrayWriter"),
    "csv": OutputFormat("writers:CsvWriter", whole=False),
    "tsv": OutputFormat("writers:TsvWriter", whole=False),
    "parquet": OutputFormat("parquet_writer:ParquetWriter", binary=True, library="pyarrow"),
    "xlsx": OutputFormat("sheet_writer:SheetWriter", binary=True, library="xlsxwriter"),
    "npy": OutputFormat("npy_writer:NpyWriter", binary=True, numbers_only=True),
}
