"""Parquet and Arrow files, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import IO
from weakref import WeakKeyDictionary

import pyarrow as pa
import pyarrow.parquet as pq

from blockq.producer.tables.frames import as_frame
from blockq.producer.tables.read import trial
from blockq.producer.tables.read.arrow_sizes import (
    BATCH_ROWS,
    GroupSize,
    expanded_bytes,
    group_size,
    small_batches,
    unpacked_bytes,
)
from blockq.producer.tables.read.arrow_values import retyped
from blockq.producer.tables.read.bounds import DECODING_BYTES, Expansion, check_width, mebibytes
from blockq.producer.tables.read.records import Needed, Reader, Record
from blockq.producer.tables.read.source import Source
from blockq.protocol.errors import SetupError, shown
from blockq.settings.commands import InputSettings

_RATIO = 10  # of the memory that decoding takes to the bytes that are saved, in real files
_SWOLLEN = 10_000  # of what a row group holds to the bytes that are saved
_SEARCHED_BYTES = 64 << 20

# For each row group, the rows to decode at a time. A file is read several times, and sized once.
_batch_rows: WeakKeyDictionary[Source, list[int]] = WeakKeyDictionary()


def open_reader(source: Source, settings: InputSettings, needed: Needed) -> Reader:
    if settings.header is not None:
        raise SetupError(f"--header is not for {source.name}, whose columns have names")
    return partial(_records, source, settings.limit)


def _records(source: Source, limit: int | None) -> Iterator[Record]:
    with open_batches(source, limit) as (schema, batches):
        names = schema.names
        rows = chain.from_iterable(as_frame(batch).rows(names) for batch in batches)
        for number, values in enumerate(rows, 1):
            yield Record(number, values, typed=True, unit="row")


@contextmanager
def open_batches(
    source: Source, limit: int | None = None
) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """The batches are small. With `limit`, only so many rows are known to be safe to read."""
    with source.seekable() as file:
        try:
            if source.binary_format == "parquet":
                parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                check_width(source.name, parquet.metadata.num_columns)
                schema, batches = parquet.schema_arrow, _of_parquet(source, file, parquet, limit)
            else:
                schema, batches = _of_arrow(source, file, limit)
                check_width(source.name, len(schema))
            for name in schema.names:
                if len(schema.get_all_field_indices(name)) > 1:
                    raise SetupError(f"{source.name}: two columns are named {shown(name)}")
            fields = [field.with_type(retyped(field.type, _without_views)) for field in schema]
            plain = pa.schema(fields, schema.metadata)
            if plain != schema:
                batches = (batch.cast(plain) for batch in batches)
            yield plain, _bounded(source, batches)
        except (pa.ArrowException, OSError) as error:
            raise SetupError(f"{source.name} is damaged or cut off: {error}") from None


def _of_parquet(
    source: Source, file: IO[bytes], parquet: pq.ParquetFile, limit: int | None
) -> Iterator[pa.RecordBatch]:
    if source not in _batch_rows:
        _batch_rows[source] = _plan(source, file, parquet.metadata, limit)
    for group, rows in enumerate(_batch_rows[source]):
        yield from parquet.iter_batches(rows, [group], use_threads=False)


def _plan(
    source: Source, file: IO[bytes], metadata: pq.FileMetaData, limit: int | None
) -> list[int]:
    """Refuses what the metadata shows to be too large, and tries what it leaves in doubt."""
    expansion, left = Expansion(source.name, source.size), limit or metadata.num_rows
    sizes: list[GroupSize] = []
    doubtful: dict[int, int] = {}  # for a row group, the rows of it that are wanted
    while left > 0 and len(sizes) < metadata.num_row_groups:
        size = group_size(file, metadata, len(sizes))
        if left >= size.rows > 0:
            if size.least // size.rows > expansion.row_bytes:
                raise _large_row(source.name, size.widest, expansion)
            expansion.add(size.least)
        if size.worst > DECODING_BYTES:
            doubtful[len(sizes)] = left
        sizes.append(size)
        left -= size.rows
    batch_rows = [size.batch_rows for size in sizes]
    if not doubtful:
        return batch_rows
    most = DECODING_BYTES + _RATIO * max(size.saved for size in sizes)
    fewest = [1 if group in doubtful else rows for group, rows in enumerate(batch_rows)]
    if all(sizes[group].least > _SWOLLEN * sizes[group].saved for group in doubtful):
        batch_rows = fewest  # such a file is most likely refused, which one trial shows
    for attempt in dict.fromkeys((tuple(batch_rows), tuple(fewest))):
        steps = [[group, attempt[group], rows] for group, rows in doubtful.items()]
        if trial.fits(trial.read_parquet, file, most, steps):
            return list(attempt)
    widest = max(sizes, key=lambda size: size.worst).widest
    raise _too_much_at_once(f"column {shown(widest)} of {source.name}", most, "page or row")


def _of_arrow(
    source: Source, file: IO[bytes], limit: int | None
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if source not in _batch_rows:
        start, most = file.read(_SEARCHED_BYTES), DECODING_BYTES + _RATIO * source.size
        small = len(start) < _SEARCHED_BYTES and unpacked_bytes(start) <= DECODING_BYTES
        del start
        if not small and not trial.fits(trial.read_arrow, file, most, limit):
            raise _too_much_at_once(source.name, most, "batch")
        _batch_rows[source] = []  # its batches are as they were saved
    return trial.arrow_batches(file)


def _bounded(source: Source, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    expansion, number = Expansion(source.name, source.size), 0
    for whole in batches:
        for start in range(0, len(whole), BATCH_ROWS):
            for batch, size in small_batches(whole.slice(start, BATCH_ROWS), expansion.row_bytes):
                number += len(batch)
                if size > expansion.row_bytes:
                    widest = max(batch.schema.names, key=lambda n: expanded_bytes(batch[n], size))
                    raise _large_row(f"{source.name}, row {number}", widest, expansion)
                expansion.add(size)
                yield batch


def _large_row(place: str, column: str, expansion: Expansion) -> SetupError:
    return SetupError(
        f"{place}: column {shown(column)} takes a row past the limit of "
        f"{mebibytes(expansion.row_bytes)}, in which each item of a list counts as 16 bytes"
    )


def _too_much_at_once(what: str, most: int, unit: str) -> SetupError:
    return SetupError(
        f"{what} has a {unit} that expands past the limit of {mebibytes(most)} for a file of its "
        "size: save it in smaller ones"
    )


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars saves text as views, which Parquet's writer cannot take within a category."""
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        return pa.dictionary(kind.index_type, pa.string(), kind.ordered)
    return kind
