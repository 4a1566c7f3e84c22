"""A column's value, of whatever type and library, as Python's own, as text and as JSON."""

import base64
import datetime
import json
import math
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from blockq.protocol.errors import Code, InvalidRequest

_BYTES = bytes | bytearray | memoryview
_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})


def is_gap(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def json_value(value: Any) -> Any:
    """What stands in JSON for a value of a type that JSON lacks."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)


to_json = msgspec.json.Encoder(enc_hook=json_value, decimal_format="number").encode


def cell_text(value: Any) -> str:
    """Text as it is, nothing for a gap, and anything else as in JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and math.isinf(value):
        return json.dumps(value)
    encoded = to_json(value)
    if encoded.startswith(b'"'):
        return msgspec.json.decode(encoded, type=str)
    return "" if encoded == b"null" else encoded.decode()


def prompt_text(value: Any) -> str:
    """A cell as a model is to read it. Raises InvalidRequest."""
    if not isinstance(value, str | int | float | list | dict):
        value = _readable(value)
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, default=_readable)
    except (TypeError, RecursionError) as error:
        raise InvalidRequest(f"a cell cannot be made text: {error}", Code.MALFORMED) from None


def _readable(value: Any) -> Any:
    value = plain_value(value)
    if isinstance(value, _BYTES):
        try:
            return str(value, "utf-8")
        except UnicodeError:
            message = "a cell holds bytes that are not UTF-8 text; for a picture, use --image"
            raise InvalidRequest(message, Code.MALFORMED) from None
    return value if type(value) in _PLAIN or isinstance(value, list | dict) else json_value(value)


def plain_value(value: Any) -> Any:
    """With Python's own values for those of NumPy, pandas, Polars and Arrow, at any depth."""
    if type(value) in _PLAIN or isinstance(value, type | _BYTES):
        return value
    if isinstance(value, list | tuple):
        return list(map(plain_value, value))
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    library = _library(value)
    if library == "pyarrow" and hasattr(value, "as_py"):
        from blockq.producer.tables.read.arrow_values import python_value

        return python_value(value)
    if isinstance(value, Mapping):
        return {key: plain_value(value[key]) for key in value}
    if library == "numpy" and hasattr(value, "astype"):
        return _of_numpy(value)
    if library in ("pyarrow", "polars", "pandas") and hasattr(value, "__len__"):
        with suppress(AttributeError):  # it is no column
            return plain_values(value)
    return value.tolist() if hasattr(value, "tolist") else value


def plain_values(column: Any) -> list[Any]:
    """Of a Series or an array. Its own `tolist` would make 0.10000000149011612 of 0.1."""
    library = _library(column)
    if library == "pyarrow":
        from blockq.producer.tables.read.arrow_values import python_values

        return python_values(column)
    if library == "polars":
        kind = column.dtype
        return [_of_polars(value, kind) for value in column.to_list()]
    if library == "pandas":
        if hasattr(column.dtype, "pyarrow_dtype"):
            return plain_values(column.array.__arrow_array__())
        column = column.to_numpy() if column.dtype == "category" else column.array
    return list(map(plain_value, column))


def short_float(value: float, bits: int) -> float:
    """The shortest decimal that is the same number in 16 or 32 bits."""
    pack = struct.Struct("e" if bits == 16 else "f").pack
    for digits in range(1, 10):
        with suppress(OverflowError):
            if pack(short := float(f"{value:.{digits}g}")) == pack(value):
                return short
    return value


def _library(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _of_numpy(value: Any) -> Any:
    kind = value.dtype
    if kind.names and value.ndim:
        return list(map(_of_numpy, value))
    if kind.names:
        return {name: plain_value(value[name]) for name in kind.names}
    if kind.kind == "f" and kind.itemsize != 8:
        value = value.astype(str).astype(float)
    elif kind.kind in "mM" and kind.name.endswith("[ns]"):  # which would become whole numbers
        value = value.astype(kind.name.replace("[ns]", "[us]"))
    return plain_value(value.tolist()) if kind.kind == "O" else value.tolist()


def _of_polars(value: Any, kind: Any) -> Any:
    if isinstance(value, float) and str(kind) in ("Float16", "Float32"):
        return short_float(value, int(str(kind)[-2:]))
    if isinstance(value, list) and hasattr(kind, "inner"):
        return [_of_polars(item, kind.inner) for item in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {field.name: _of_polars(value[field.name], field.dtype) for field in kind.fields}
    return plain_value(value)
