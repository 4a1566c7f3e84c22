"""What a table is beyond its values, such as its columns' types, so that it comes back as it went.

Tables in Arrow's formats are kept a second time, as Arrow streams. Of pandas' it is enough to know
each column's dtype, and the index.
"""

import io
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from blockq.producer.kept import values
from blockq.producer.kept.content import Content
from blockq.producer.kept.spool import Spool
from blockq.producer.tables.cells import plain_values
from blockq.producer.tables.read.source import Source
from blockq.settings.temporary import naming_full_disk

Form = dict[str, Any]  # `library`, `kind`, and for pandas the rest; empty for a list of dicts

_CHUNK_BYTES, _BATCH_ROWS = 256 << 10, 256


class _Stream(io.RawIOBase):
    """Writes one of a spool's numbered streams."""

    def __init__(self, spool: Spool, number: int) -> None:
        self._spool, self._number = spool, number

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for at in range(0, len(view), _CHUNK_BYTES):
            self._spool.add(values.pack([self._number, bytes(view[at : at + _CHUNK_BYTES])]))
        return len(view)


def keep_files(files: Sequence[Source], rows: int, content: Content) -> None:
    """The first `rows` of an input, if all its files are in Arrow's formats."""
    files = [file for file in files if not file.is_empty]
    if all(file.binary_format in ("parquet", "arrow") for file in files):
        from blockq.producer.tables.read.arrow_reader import open_batches

        for number, file in enumerate(files):
            with open_batches(file) as (schema, batches):
                rows = _write(_Stream(content.spools["arrow"], number), schema, batches, rows)


def keep_frame(table: Any, rows: int, content: Content) -> None:
    """Its first `rows`."""
    form = _form_of(table, rows, _Stream(content.spools["arrow"], 0))
    _Stream(content.spools["form"], 0).write(values.pack(form))


def _form_of(table: Any, rows: int, stream: _Stream) -> Form:
    kinds = (kind for kind in type(table).__mro__ if _library(kind) in _MAKERS)
    if not (kind := next(kinds, None)):
        return {}
    form = {"library": _library(kind), "kind": kind.__name__}
    if form["library"] == "pandas":
        return form | _of_pandas(table.iloc[:rows])
    if form["library"] == "polars":
        frame = table.lazy().head(rows).collect()
        if sys.modules["polars"].Object in frame.dtypes:  # which Arrow cannot hold
            return form
        frame.write_ipc_stream(stream)
    elif form["library"] == "datasets":
        schema = table.features.arrow_schema
        _write(stream, schema, table.with_format("arrow").iter(_BATCH_ROWS), rows)
    else:
        slices = (table.slice(at, _BATCH_ROWS) for at in range(0, rows, _BATCH_ROWS))
        _write(stream, table.schema, slices, rows)
    return form


def arrow_files(content: Content, folder: Path) -> list[str]:
    paths: dict[int, Path] = {}
    with naming_full_disk("a copy of the job"):
        for number, chunk in content.spools["arrow"]:
            with paths.setdefault(number, folder / f"{len(paths)}.arrows").open("ab") as file:
                file.write(chunk)
    return list(map(str, paths.values()))


def restored(content: Content, rows: list[dict[str, Any]]) -> Any:
    """A table of the kind that was kept, or else `rows` themselves, where its library is absent."""

    def stream(series: str) -> bytes:
        return b"".join(chunk for _, chunk in content.spools[series])

    form = values.unpack(packed) if (packed := stream("form")) else {}
    if not (form and find_spec(form["library"])):
        return rows
    return _MAKERS[form["library"]](import_module(form["library"]), form, rows, stream("arrow"))


def _library(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _write(stream: _Stream, schema: Any, batches: Iterable[Any], rows: int) -> int:
    """Returns how many of the `rows` are left."""
    import pyarrow as pa

    with pa.ipc.new_stream(stream, schema) as writer:
        for batch in batches:
            if not rows:
                break
            writer.write(batch := batch.slice(0, rows))
            rows -= len(batch)
    return rows


def _of_pandas(frame: Any) -> Form:
    def axis(index: Any) -> Any:
        if type(index).__name__ == "RangeIndex":
            return {"range": [index.start, index.stop, index.step], "names": list(index.names)}
        levels = (index.get_level_values(at).to_series() for at in range(index.nlevels))
        kept = [[plain_values(level), _dtype(level)] for level in levels]
        return {"levels": kept, "names": list(index.names)}

    dtypes = [_dtype(frame.iloc[:, at]) for at in range(frame.shape[1])]
    return {"index": axis(frame.index), "columns": axis(frame.columns), "dtypes": dtypes}


def _dtype(column: Any) -> Any:
    if column.dtype != "category":
        return str(column.dtype)
    members = column.cat.categories.to_series()
    return [plain_values(members), _dtype(members), bool(column.cat.ordered)]


def _series(pandas: Any, cells: list[Any], dtype: Any) -> Any:
    if isinstance(dtype, list):
        dtype = pandas.CategoricalDtype(_series(pandas, *dtype[:2]), dtype[2])
    for at, cell in enumerate(cells):
        if isinstance(cell, values.Moment):
            moment = pandas.Timestamp(cell.text)
            cells[at] = moment.tz_convert(cell.tzinfo) if cell.tzinfo else moment
        elif isinstance(cell, values.Span):
            cells[at] = pandas.Timedelta(cell.text)
    with suppress(TypeError, ValueError, NotImplementedError):
        return pandas.Series(cells, dtype=dtype)
    return pandas.Series(cells, dtype=object)


def _pandas(pandas: Any, form: Form, rows: list[dict[str, Any]], stream: bytes) -> Any:
    def axis(kept: Any) -> Any:
        if "range" in kept:
            return pandas.RangeIndex(*kept["range"], name=kept["names"][0])
        levels = [_series(pandas, *level) for level in kept["levels"]]
        if levels[1:]:
            return pandas.MultiIndex.from_arrays(levels, names=kept["names"])
        return pandas.Index(levels[0], name=kept["names"][0])

    columns = zip(rows[0], form["dtypes"], strict=True)
    frame = pandas.DataFrame(
        {name: _series(pandas, [row[name] for row in rows], dtype) for name, dtype in columns}
    )
    frame.index, frame.columns = axis(form["index"]), axis(form["columns"])
    return frame


def _polars(polars: Any, form: Form, rows: list[dict[str, Any]], stream: bytes) -> Any:
    if stream:
        frame = polars.read_ipc_stream(io.BytesIO(stream))
    else:
        frame = polars.DataFrame(rows, infer_schema_length=None, strict=False)
    return frame.lazy() if form["kind"] == "LazyFrame" else frame


def _arrow(pa: Any, form: Form, rows: list[dict[str, Any]], stream: bytes) -> Any:
    table = pa.ipc.open_stream(stream).read_all()
    return table.combine_chunks().to_batches()[0] if form["kind"] == "RecordBatch" else table


def _dataset(datasets: Any, form: Form, rows: list[dict[str, Any]], stream: bytes) -> Any:
    return datasets.Dataset(_arrow(import_module("pyarrow"), form, rows, stream))


_MAKERS = {"pandas": _pandas, "polars": _polars, "pyarrow": _arrow, "datasets": _dataset}
