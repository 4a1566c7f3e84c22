"""Parquet. Its types are known only after the last row, so the rows wait on disk until then."""

import io
import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from blockq.producer.tables.prompts.rows import Finished
from blockq.producer.tables.read.arrow_reader import open_batches
from blockq.producer.tables.read.inputs import Shard
from blockq.producer.tables.write.arrow_types import ColumnType
from blockq.producer.tables.write.layout import Layout

_GROUP_BYTES = 32 << 20
_TIMES = ("queue_ms", "first_token_ms", "total_ms")  # floats, even if no row has a value


class ParquetWriter:
    """The columns of a Parquet or Arrow input are copied from it, and so keep their exact types."""

    def __init__(self, layout: Layout, parts: Sequence[Shard]) -> None:
        self._layout, self._parts, self._names = layout, parts, layout.header()
        self._input = _common_schema(parts)
        self._copied: dict[str, str] = {}  # for a column of the output, that of the input
        for name in self._input.names if self._input else ():
            if column := name if name in layout.merged else layout.inputs.get(name):
                self._copied[column] = name
        self._types = {name: ColumnType() for name in self._names if name not in self._copied}
        self._types |= {layout.name(name): ColumnType(float) for name in _TIMES if layout.has(name)}
        self._waiting = tempfile.TemporaryFile()  # noqa: SIM115
        self._batches = 0

    def add(self, finished: Finished, model: str) -> bytes:
        rows = [self._layout.typed_values(row, result) for row, result in finished]
        columns = {name: [row.get(name) for row in rows] for name in self._types}
        for name, values in columns.items():
            self._types[name].note(values)
        pickle.dump((len(rows), columns), self._waiting)
        self._batches += 1
        return b""

    def end(self) -> Iterable[bytes]:
        with self._waiting, tempfile.TemporaryFile() as file:
            groups = self._groups()
            first = next(groups)
            with pq.ParquetWriter(file, first.schema) as writer:
                writer.write_table(first)
                for group in groups:
                    writer.write_table(group)
            file.seek(0)
            yield from iter(partial(file.read, 1 << 20), b"")

    def _groups(self) -> Iterator[pa.Table]:
        tables, size = [], 0
        for table in self._tables():
            tables.append(table)
            if (size := size + table.nbytes) >= _GROUP_BYTES:
                yield pa.concat_tables(tables)
                tables, size = [], 0
        if tables:
            yield pa.concat_tables(tables)

    def _tables(self) -> Iterator[pa.Table]:
        self._waiting.seek(0)
        batches, metadata = _conformed(self._parts, self._input), self._metadata()
        read = self._input.empty_table() if self._input and self._copied else None
        for _ in range(self._batches):
            count, values = pickle.load(self._waiting)
            columns = {name: kind.array(values[name]) for name, kind in self._types.items()}
            if read is not None:
                while read.num_rows < count:
                    read = pa.concat_tables([read, next(batches)])
                columns |= {new: read[old].slice(0, count) for new, old in self._copied.items()}
                read = read.slice(count)
            schema = pa.schema([self._field(name, columns[name].type) for name in self._names])
            yield pa.table(columns, schema=schema.with_metadata(metadata))

    def _field(self, name: str, kind: pa.DataType) -> pa.Field:
        """A copied column keeps its own metadata, in which Polars lists the members of an Enum."""
        if self._input and name in self._copied:
            return self._input.field(self._copied[name]).with_name(name)
        return pa.field(name, kind)

    def _metadata(self) -> dict[bytes, bytes]:
        """What pandas and `datasets` have noted of the columns, under the columns' new names."""
        metadata = dict(self._input.metadata or {}) if self._input else {}
        names = {old: new for new, old in self._copied.items() if new != old}
        with suppress(KeyError, TypeError, ValueError):
            notes = json.loads(metadata[b"pandas"])
            for column in notes["columns"]:
                if new := names.get(column["field_name"]):
                    column["name"] = column["field_name"] = new
            index = notes["index_columns"]  # a range fits only the rows of one file
            notes["index_columns"] = [names.get(n, n) if isinstance(n, str) else n for n in index]
            metadata[b"pandas"] = json.dumps(notes).encode()
        with suppress(KeyError, TypeError, ValueError):
            notes = json.loads(metadata[b"huggingface"])
            features = notes["info"]["features"]
            notes["info"]["features"] = {names.get(name, name): features[name] for name in features}
            metadata[b"huggingface"] = json.dumps(notes).encode()
        return metadata


def _common_schema(parts: Sequence[Shard]) -> pa.Schema | None:
    """Of the columns that can be copied. None unless all parts are in Arrow's formats."""
    schemas = []
    for source, _ in parts:
        if source.binary_format in ("parquet", "arrow"):
            with open_batches(source) as (schema, _):
                schemas.append(schema)
        elif not source.is_empty:
            return None
    fields: dict[str, list[pa.Field]] = {}
    for schema in schemas:
        for field in schema:
            fields.setdefault(field.name, []).append(field)
    common = [field for each in fields.values() if (field := _common_field(each)) is not None]
    return pa.schema(common, schemas[0].metadata)


def _common_field(fields: list[pa.Field]) -> pa.Field | None:
    """None unless Parquet has a type that holds every value of these."""
    try:
        each = [pa.schema([field.with_nullable(True)]) for field in fields]
        common = pa.unify_schemas(each, promote_options="permissive")
        pq.write_table(common.empty_table(), io.BytesIO())
    except pa.ArrowException:
        return None
    kind = common.field(0).type
    widened = {field.type for field in fields} - {kind, pa.null()}
    # A float rounds a long integer, and nanoseconds reach only the year 2262.
    lossy = widened & {pa.int64(), pa.uint64()} or (widened and getattr(kind, "unit", "") == "ns")
    return None if lossy else common.field(0)


def _conformed(parts: Sequence[Shard], schema: pa.Schema) -> Iterator[pa.Table]:
    for source in (part.source for part in parts if not part.source.is_empty):
        with open_batches(source) as (own, batches):
            for batch in batches:
                columns = [
                    batch[field.name].cast(field.type, safe=False)
                    if field.name in own.names
                    else pa.nulls(batch.num_rows, field.type)
                    for field in schema
                ]
                yield pa.table(columns, schema=schema)
