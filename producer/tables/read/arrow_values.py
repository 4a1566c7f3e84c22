"""Arrow's values as Python's own. A float32 becomes 0.1, and not 0.10000000149011612."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyarrow as pa

from blockq.producer.tables.cells import cell_text, short_float

_NARROW = (pa.float16(), pa.float32())


def python_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """A column at once where Arrow can do that, and else value by value."""
    with suppress(ValueError, OverflowError, TypeError, pa.ArrowException):
        wide = column
        if _has_narrow(column.type):
            for step in (pa.string(), pa.float64()):
                wide = wide.cast(retyped(column.type, _float32_as(step)))
        if not _has_narrow(wide.type):
            values: list[Any] = wide.to_pylist(maps_as_pydicts="lossy")
            return values
    return list(map(python_value, column))


def python_value(scalar: pa.Scalar) -> Any:
    """Python has no nanoseconds and no year 10000, so those become text."""
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.StructScalar):
        return {name: python_value(item) for name, item in scalar.items()}
    if isinstance(scalar, pa.MapScalar):
        keys, items = map(python_values, scalar.values.flatten())
        nested = pa.types.is_nested(scalar.type.key_type)
        return dict(zip(map(cell_text, keys) if nested else keys, items, strict=True))
    if isinstance(scalar, pa.ListScalar):
        return python_values(scalar.values)
    if scalar.type in _NARROW:
        return short_float(float(scalar.as_py()), scalar.type.bit_width)
    if isinstance(scalar, pa.DictionaryScalar | pa.UnionScalar) or _has_narrow(scalar.type):
        return python_value(scalar.value)
    try:
        return scalar.as_py()
    except UnicodeError:  # it makes an error row, as in a text file
        return scalar.as_buffer().to_pybytes().decode(errors="surrogateescape")
    except (ValueError, OverflowError):
        return scalar.cast(pa.string()).as_py()


def retyped(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """With `change` applied to the types within its lists, structs and maps."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(retyped(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct(map(inner, kind))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(inner(kind.value_field), getattr(kind, "list_size", -1))
    return change(kind)


def _float32_as(other: pa.DataType) -> Callable[[pa.DataType], pa.DataType]:
    return lambda kind: other if kind == pa.float32() else kind


def _has_narrow(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _has_narrow(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _has_narrow(kind.value_type)
    return kind in _NARROW or any(_has_narrow(kind.field(n).type) for n in range(kind.num_fields))
