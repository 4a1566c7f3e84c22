"""Parquet and Arrow files, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from blockq.producer.tables.frames import as_frame
from blockq.producer.tables.read.arrow_values import retyped
from blockq.producer.tables.read.records import Needed, Reader, Record
from blockq.producer.tables.read.source import Source
from blockq.protocol.errors import SetupError, shown
from blockq.settings.commands import InputSettings

_BATCH_ROWS = 256  # a row may hold a picture


def open_reader(source: Source, settings: InputSettings, needed: Needed) -> Reader:
    if settings.header is not None:
        raise SetupError(f"--header is not for {source.name}, whose columns have names")
    return partial(_records, source)


def _records(source: Source) -> Iterator[Record]:
    with open_batches(source) as (schema, batches):
        rows = (row for batch in batches for row in as_frame(batch).rows(schema.names))
        for number, values in enumerate(rows, 1):
            yield Record(number, values, typed=True, unit="row")


@contextmanager
def open_batches(source: Source) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    with source.binary() as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        try:
            if source.binary_format == "parquet":
                parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                schema = parquet.schema_arrow
                batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
            elif is_stream:
                stream = pa.ipc.open_stream(file)
                schema, batches = stream.schema, iter(stream)
            else:
                whole = pa.ipc.open_file(file)
                schema, batches = (
                    whole.schema,
                    map(whole.get_batch, range(whole.num_record_batches)),
                )
            for name in schema.names:
                if len(schema.get_all_field_indices(name)) > 1:
                    raise SetupError(f"{source.name}: two columns are named {shown(name)}")
            fields = [field.with_type(retyped(field.type, _without_views)) for field in schema]
            plain = pa.schema(fields, schema.metadata)
            yield plain, batches if plain == schema else (batch.cast(plain) for batch in batches)
        except (pa.ArrowException, OSError) as error:
            raise SetupError(f"{source.name} is damaged or cut off: {error}") from None


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars saves text as views, which Parquet's writer cannot take within a category."""
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        return pa.dictionary(kind.index_type, pa.string(), kind.ordered)
    return kind
