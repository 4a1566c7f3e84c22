"""Parquet, whose types are known only after the last row."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from blockq.producer.job.provenance import PARQUET_KEY
from blockq.producer.tables.prompts.rows import Finished
from blockq.producer.tables.read.arrow_reader import open_batches
from blockq.producer.tables.read.source import Source
from blockq.producer.tables.write.arrow_types import ColumnType
from blockq.producer.tables.write.layout import TIMES
from blockq.producer.tables.write.writers import Export, SpooledWriter

_GROUP_BYTES = 32 << 20


class ParquetWriter(SpooledWriter):
    """The columns of a Parquet or Arrow input are copied from it, and so keep their exact types."""

    def __init__(self, export: Export) -> None:
        self._layout = layout = export.layout
        self._names, self._provenance = layout.header(), export.provenance
        self._in_place, self._count = True, 0  # whether each line is the input's of that number
        self._files = [file for file in export.source.files if not file.is_empty]
        self._input = _common_schema(self._files)
        self._copied: dict[str, str] = {}  # for a column of the output, that of the input
        for name in self._input.names if self._input else ():
            if column := name if name in layout.merged else layout.inputs.get(name):
                self._copied[column] = name
        self._types = {name: ColumnType() for name in self._names if name not in self._copied}
        # Floats, even if no row has a value.
        self._types |= {layout.name(name): ColumnType(float) for name in TIMES if layout.has(name)}
        super().__init__()

    def take(self, finished: Finished) -> tuple[list[int], dict[str, list[Any]]]:
        rows = list(map(self._layout.typed_values, finished))
        columns = {name: [row.get(name) for row in rows] for name in self._types}
        for name, values in columns.items():
            self._types[name].note(values)
        numbers = [line.row.number for line in finished]
        self._in_place &= numbers == list(range(self._count, self._count + len(numbers)))
        self._count += len(numbers)
        return numbers, columns

    def save(self, batches: Iterator[Any], file: IO[bytes]) -> None:
        groups = _groups(self._tables(batches if self._count else iter([self.take([])])))
        first = next(groups)
        with pq.ParquetWriter(file, first.schema) as writer:
            writer.write_table(first)
            for group in groups:
                writer.write_table(group)

    def _tables(self, batches: Iterator[Any]) -> Iterator[pa.Table]:
        unread, metadata = _conformed(self._files, self._input), self._metadata()
        read = self._input.empty_table() if self._input and self._copied else None
        first = 0  # the number of the first row in `read`
        for numbers, values in batches:
            columns = {name: kind.array(values[name]) for name, kind in self._types.items()}
            if read is not None:
                parts = [read.slice(0, 0)]
                for start, count in _runs(numbers):
                    while first + read.num_rows < start + count:
                        read = pa.concat_tables([read, next(unread)])
                        passed = min(start - first, read.num_rows)
                        read, first = read.slice(passed), first + passed
                    read, first = read.slice(start - first), start
                    parts.append(read.slice(0, count))
                copied = pa.concat_tables(parts)
                columns |= {new: copied[old] for new, old in self._copied.items()}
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
        metadata.pop(PARQUET_KEY, None)
        if self._provenance:
            metadata[PARQUET_KEY] = self._provenance.to_json()
        names = {old: new for new, old in self._copied.items() if new != old}
        with suppress(KeyError, TypeError, ValueError):
            notes = json.loads(metadata[b"pandas"])
            for column in notes["columns"]:
                if new := names.get(column["field_name"]):
                    column["name"] = column["field_name"] = new
            index = notes["index_columns"]  # a range fits only the rows of one file
            index = [each for each in index if self._in_place or isinstance(each, str)]
            notes["index_columns"] = [names.get(n, n) if isinstance(n, str) else n for n in index]
            metadata[b"pandas"] = json.dumps(notes).encode()
        with suppress(KeyError, TypeError, ValueError):
            notes = json.loads(metadata[b"huggingface"])
            features = notes["info"]["features"]
            notes["info"]["features"] = {names.get(name, name): features[name] for name in features}
            metadata[b"huggingface"] = json.dumps(notes).encode()
        return metadata


def _runs(numbers: Sequence[int]) -> list[list[int]]:
    """The start and the length of each stretch that counts up by one."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and sum(runs[-1]) == number:
            runs[-1][1] += 1
        else:
            runs.append([number, 1])
    return runs


def _groups(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    group, size = [], 0
    for table in tables:
        group.append(table)
        if (size := size + table.nbytes) >= _GROUP_BYTES:
            yield pa.concat_tables(group)
            group, size = [], 0
    if group:
        yield pa.concat_tables(group)


def _common_schema(files: Sequence[Source]) -> pa.Schema | None:
    """Of the columns that can be copied. None unless all files are in Arrow's formats."""
    if any(file.binary_format not in ("parquet", "arrow") for file in files):
        return None
    schemas = []
    fields: dict[str, list[pa.Field]] = {}
    for file in files:
        with open_batches(file) as (schema, _):
            schemas.append(schema)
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


def _conformed(files: Sequence[Source], schema: pa.Schema) -> Iterator[pa.Table]:
    for file in files:
        with open_batches(file) as (own, batches):
            for batch in batches:
                columns = [
                    batch[field.name].cast(field.type, safe=False)
                    if field.name in own.names
                    else pa.nulls(batch.num_rows, field.type)
                    for field in schema
                ]
                yield pa.table(columns, schema=schema)
