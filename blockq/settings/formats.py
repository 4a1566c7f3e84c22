"""The formats of input files. A new one is an entry here, and a reader."""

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
