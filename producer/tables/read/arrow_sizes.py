"""What Parquet and Arrow data expand to: before it is decoded, and before it becomes Python's."""

import re
from collections.abc import Iterator
from struct import Struct
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from blockq.producer.tables.read.bounds import DECODING_BYTES, VALUE_BYTES

BATCH_ROWS = 256
BATCH_BYTES = 16 << 20
_OFFSETS = {
    **dict.fromkeys((pa.string(), pa.binary()), Struct("i")),
    **dict.fromkeys((pa.large_string(), pa.large_binary()), Struct("q")),
}
# A compressed buffer of Arrow is its length when unpacked, and then a frame of LZ4 or zstd.
_FRAMES = (re.compile(rb"\x04\x22\x4d\x18"), re.compile(rb"\x28\xb5\x2f\xfd"))


class GroupSize(NamedTuple):
    """Of a row group of Parquet, in bytes, as far as its metadata and dictionaries tell."""

    rows: int
    saved: int
    least: int  # of all its rows
    likely: int  # the same, if each value is as long as its dictionary's longest
    worst: int  # of decoding one batch, however unevenly the values lie
    widest: str  # the column with the most

    @property
    def batch_rows(self) -> int:
        return max(1, min(BATCH_ROWS, BATCH_BYTES * self.rows // max(self.likely, 1)))


def group_size(file: IO[bytes], metadata: pq.FileMetaData, number: int) -> GroupSize:
    group, schema = metadata.row_group(number), metadata.schema
    saved = least = worst = 0
    likely: dict[str, int] = {}
    for at in range(group.num_columns):
        chunk, column = group.column(at), schema.column(at)
        pages, values = chunk.total_uncompressed_size, chunk.num_values
        in_batch = values if column.max_repetition_level else min(values, BATCH_ROWS)
        shortest, longest = 0, max(column.length, 0)
        # Unless a dictionary says otherwise, each value may be all that the pages hold.
        unknown = "DELTA_BYTE_ARRAY" in chunk.encodings
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            harmless = pages * in_batch <= BATCH_BYTES
            safe_to_look = pages + in_batch * VALUE_BYTES <= DECODING_BYTES // 4
            if not harmless and safe_to_look and (ends := _lengths(file, metadata, number, at)):
                shortest, longest = ends
            else:
                unknown = True
        worst += 2 * pages + in_batch * (VALUE_BYTES + longest + pages * unknown)
        counted = shortest and chunk.is_stats_set and chunk.statistics.has_null_count
        filled = values - chunk.statistics.null_count if counted else 0
        least += VALUE_BYTES * values + shortest * filled
        likely[column.path] = pages + values * (VALUE_BYTES + longest)
        saved += chunk.total_compressed_size
    widest = max(likely, key=likely.__getitem__, default="").removesuffix(".list.element")
    return GroupSize(group.num_rows, saved, least, sum(likely.values()), worst, widest)


def _lengths(
    file: IO[bytes], metadata: pq.FileMetaData, group: int, column: int
) -> tuple[int, int] | None:
    """Of a dictionary's shortest and longest value. The first row comes with all of them."""
    reader = pq.ParquetReader()
    reader.open(
        file, metadata=metadata, read_dictionary=[column], buffer_size=1 << 20, pre_buffer=False
    )
    values = next(reader.iter_batches(1, [group], [column], use_threads=False)).column(0)
    while values.type.num_fields:
        values = values.field(0) if pa.types.is_struct(values.type) else values.values
    if not pa.types.is_dictionary(values.type) or not len(values.dictionary):
        return None
    ends = _compute("min_max", _compute("binary_length", values.dictionary)).as_py()
    return ends["min"], ends["max"]


def unpacked_bytes(content: bytes) -> int:
    """Of the compressed buffers of an Arrow file, or more where data looks like one."""
    starts = (found.start() for frame in _FRAMES for found in frame.finditer(content))
    return sum(int.from_bytes(content[max(at - 8, 0) : at], "little") for at in starts)


def small_batches(batch: pa.RecordBatch, row_bytes: int) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Its parts, with their sizes. Only a single row is larger than BATCH_BYTES."""
    most = row_bytes if len(batch) == 1 else BATCH_BYTES
    size = 0
    for column in batch.columns:
        if (size := size + expanded_bytes(column, most - size)) > most:
            break
    if size <= most or len(batch) == 1:
        yield batch, size
    else:
        yield from small_batches(batch[: len(batch) // 2], row_bytes)
        yield from small_batches(batch[len(batch) // 2 :], row_bytes)


def expanded_bytes(values: pa.Array, most: int) -> int:
    """With each value counted as often as it occurs. It may stop counting above `most`."""
    size = VALUE_BYTES * len(values)
    if size > most or not size:
        return size
    kind, types = values.type, pa.types
    if types.is_primitive(kind) or types.is_null(kind) or types.is_decimal(kind):
        return size
    if isinstance(kind, pa.BaseExtensionType):
        return expanded_bytes(values.storage, most)
    if types.is_dictionary(kind) and _is_text(kind.value_type):
        if len(values.dictionary) <= 100 * len(values):
            return size + _total(_compute("binary_length", values.dictionary).take(values.indices))
    elif code := _OFFSETS.get(kind):
        offsets, ends = values.buffers()[1], (values.offset, values.offset + len(values))
        (start,), (stop,) = (code.unpack_from(offsets, code.size * at) for at in ends)
        return size + max(int(stop - start), 0)
    elif types.is_fixed_size_binary(kind):
        return size + int(kind.byte_width) * len(values)
    elif types.is_string_view(kind) or types.is_binary_view(kind):
        views = memoryview(values.buffers()[1]).cast("B")[16 * values.offset :][: 16 * len(values)]
        return size + sum(views.cast("I")[::4])
    for part, times in _parts(values):
        if (size := size + times * expanded_bytes(part, (most - size) // times)) > most:
            break
    return size


def _parts(values: pa.Array) -> Iterator[tuple[pa.Array, int]]:
    """The arrays that its values are made of, and how often each is used."""
    kind, types = values.type, pa.types
    if types.is_struct(kind):
        yield from ((values.field(at), 1) for at in range(kind.num_fields))
    elif types.is_fixed_size_list(kind):
        yield values.values.slice(values.offset * kind.list_size, len(values) * kind.list_size), 1
    elif isinstance(values, pa.ListArray | pa.LargeListArray):  # a map too
        yield values.values[values.offsets[0].as_py() : values.offsets[-1].as_py()], 1
    elif types.is_dictionary(kind):
        for each in values.indices.drop_null().value_counts().to_pylist():
            yield values.dictionary.slice(each["values"], 1), each["counts"]
    elif types.is_run_end_encoded(kind):
        start, stop = values.offset, values.offset + len(values)
        first = values.find_physical_offset()
        for at in range(first, first + values.find_physical_length()):
            end = min(values.run_ends[at].as_py(), stop)
            yield values.values.slice(at, 1), end - start
            start = end
    elif types.is_union(kind):
        yield from ((pa.repeat(each.value, 1), 1) for each in values if each.is_valid)
    else:  # views of lists, which may overlap
        yield from ((each.values, 1) for each in values if each.is_valid)


def _is_text(kind: pa.DataType) -> bool:
    return kind in _OFFSETS or bool(pa.types.is_fixed_size_binary(kind))


def _total(lengths: pa.Array) -> int:
    return int(_compute("sum", lengths).as_py() or 0)


def _compute(function: str, values: pa.Array) -> Any:
    import pyarrow.compute  # it is slow to load, and most files do not need it

    return pyarrow.compute.call_function(function, [values])
