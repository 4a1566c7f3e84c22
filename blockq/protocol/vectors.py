"""An embedding: 32-bit floats in memory, and their little-endian bytes everywhere else."""

import base64
import math
import sys
from array import array
from typing import TYPE_CHECKING, Literal

import msgspec

if TYPE_CHECKING:
    Vector = array[float]
else:
    Vector = array

Encoding = Literal["bytes", "base64", "float"]


def to_bytes(vector: Vector) -> bytes:
    if sys.byteorder == "big":
        (vector := vector[:]).byteswap()
    return vector.tobytes()


def from_bytes(content: bytes) -> Vector:
    vector = array("f", content)
    if sys.byteorder == "big":
        vector.byteswap()
    return vector


def encode(vector: Vector, encoding: Encoding) -> bytes:
    if encoding == "float":
        return msgspec.json.encode(vector.tolist())
    return base64.b64encode(to_bytes(vector)) if encoding == "base64" else to_bytes(vector)


def decode(content: bytes, encoding: str) -> Vector:
    if encoding == "float":
        return array("f", msgspec.json.decode(content, type=list[float]))
    return from_bytes(base64.b64decode(content) if encoding == "base64" else content)


def unit(vector: Vector) -> Vector:
    """Scaled to length 1, unless it is all zeros."""
    length = math.hypot(*vector) or 1
    return array("f", [value / length for value in vector])


def shortened(vector: Vector, dimensions: int) -> Vector:
    """Its first numbers, scaled to length 1 again if that was its length."""
    start = vector[:dimensions]
    was_unit = abs(math.hypot(*vector) - 1) < 0.01
    return unit(start) if was_unit and len(start) < len(vector) else start
