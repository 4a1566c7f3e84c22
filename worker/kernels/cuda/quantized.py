# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton reads the annotations of a kernel as its own types.
"""Products with weights of 4 or 8 bits, in Triton."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from blockq.worker.kernels.cuda.matrix import QuantizedMatrix
from blockq.worker.kernels.reference import FP8_LARGEST

_FP8_LARGEST = tl.constexpr(FP8_LARGEST)
_FEW_ROWS = 64  # past this, arithmetic costs more than widening the matrix once for cuBLAS
_OUTPUTS = 32  # of one program
_INPUTS = 128  # that it takes at a time


@triton.jit
def _round_rows(rows, codes, scales, stride, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    values = tl.load(rows + row * stride + columns, columns < SIZE, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 0), 1e-12) / _FP8_LARGEST
    values = tl.clamp(values / scale, -_FP8_LARGEST, _FP8_LARGEST, tl.PropagateNan.ALL)
    tl.store(codes + row * SIZE + columns, values.to(tl.float8e4nv), columns < SIZE)
    tl.store(scales + row, scale)


def round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in FP8, and a column of their scales."""
    count, size = rows.shape
    codes = rows.new_empty((count, size), dtype=torch.float8_e4m3fn)
    scales = rows.new_empty((count, 1), dtype=torch.float32)
    width = triton.next_power_of_2(size)
    _round_rows[(count,)](
        rows, codes, scales, rows.stride(0),
        SIZE=size, WIDTH=width, num_warps=min(max(width // 1024, 2), 16),
    )  # fmt: skip
    return codes, scales


@triton.jit
def decoded(
    codes, scales, offsets, outputs, start,
    SIZE: tl.constexpr, GROUP: tl.constexpr, NIBBLES: tl.constexpr, FP8: tl.constexpr,
    RUN: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """In float32, for a column of outputs and the inputs from `start`. A run has one scale."""
    if NIBBLES:
        pairs = start // 2 + tl.arange(0, INPUTS // 2)[None, :]
        both = tl.load(codes + outputs * (SIZE // 2) + pairs, pairs < SIZE // 2, 0)
        values = tl.interleave(both & 15, both >> 4).to(tl.float32)
    else:
        inputs = start + tl.arange(0, INPUTS)[None, :]
        given = tl.load(codes + outputs * SIZE + inputs, inputs < SIZE, 0)
        if FP8:  # by way of float16's bits, which GPUs without FP8 have too
            bits = given.to(tl.uint16)
            bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
            values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        else:
            values = given.to(tl.float32)
    firsts = start + tl.arange(0, INPUTS // RUN)[None, :] * RUN
    places = outputs * ((SIZE + GROUP - 1) // GROUP) + firsts // GROUP
    runs = tl.reshape(values, (OUTPUTS, INPUTS // RUN, RUN))
    runs *= tl.load(scales + places, firsts < SIZE, 0.0).to(tl.float32)[:, :, None]
    if not FP8:
        runs += tl.load(offsets + places, firsts < SIZE, 0.0).to(tl.float32)[:, :, None]
    return tl.reshape(runs, (OUTPUTS, INPUTS))


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    codes, scales, offsets, rows, product, count, row_count,
    SIZE: tl.constexpr, GROUP: tl.constexpr, NIBBLES: tl.constexpr, FP8: tl.constexpr,
    RUN: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    outputs = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    kept, row = tl.minimum(outputs, count - 1), tl.arange(0, ROWS)[None, :]
    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for start in range(0, SIZE, INPUTS):
        inputs = start + tl.arange(0, INPUTS)[:, None]
        given = tl.load(rows + row * SIZE + inputs, (row < row_count) & (inputs < SIZE), 0.0)
        weights = decoded(
            codes, scales, offsets, kept, start, SIZE, GROUP, NIBBLES, FP8, RUN, OUTPUTS, INPUTS
        )
        sums = tl.dot(weights.to(given.dtype), given, sums, input_precision="ieee")
    wanted = (row < row_count) & (outputs < count)
    tl.store(product + row * count + outputs, sums.to(product.dtype.element_ty), wanted)


@triton.jit
def _widen(
    codes, scales, offsets, wide, count,
    SIZE: tl.constexpr, GROUP: tl.constexpr, NIBBLES: tl.constexpr, FP8: tl.constexpr,
    RUN: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    outputs = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    kept, start = tl.minimum(outputs, count - 1), tl.program_id(0) * INPUTS
    weights = decoded(
        codes, scales, offsets, kept, start, SIZE, GROUP, NIBBLES, FP8, RUN, OUTPUTS, INPUTS
    )
    inputs = start + tl.arange(0, INPUTS)[None, :]
    wanted = (outputs < count) & (inputs < SIZE)
    tl.store(wide + outputs * SIZE + inputs, weights.to(wide.dtype.element_ty), wanted)


def code_tensors(matrix: QuantizedMatrix) -> tuple[Tensor, Tensor, Tensor]:
    return matrix.codes, matrix.scales, matrix.scales if matrix.offsets is None else matrix.offsets


def code_constants(matrix: QuantizedMatrix, inputs: int) -> dict[str, Any]:
    """For a kernel that widens `inputs` of a row's weights at a time."""
    size, group_size = matrix.inputs, matrix.group_size
    return {
        "SIZE": size,
        "GROUP": group_size,
        "NIBBLES": matrix.codes.shape[1] < size,
        "FP8": matrix.offsets is None,
        "RUN": inputs if group_size >= size else math.gcd(group_size, inputs),
    }


def in_fp8(rows: Tensor, matrix: QuantizedMatrix) -> Tensor:
    """Rounds the rows too, for twice the arithmetic. The matrix has one scale for each output."""
    codes, scales = round_rows(rows)
    weights = matrix.codes.view(codes.dtype).T
    return torch._scaled_mm(codes, weights, scales, matrix.scales.view(1, -1), out_dtype=rows.dtype)


def in_triton(rows: Tensor, matrix: QuantizedMatrix) -> Tensor:
    """`rows` is contiguous, and keeps its precision."""
    given, count, size = code_tensors(matrix), len(matrix.codes), matrix.inputs
    constants = code_constants(matrix, _INPUTS)
    constants |= {"OUTPUTS": _OUTPUTS, "INPUTS": _INPUTS}
    programs = -(-count // _OUTPUTS)
    if len(rows) > _FEW_ROWS:
        wide = rows.new_empty((count, size))
        _widen[-(-size // _INPUTS), programs](*given, wide, count, **constants)
        return linear(rows, wide)
    product = rows.new_empty((len(rows), count))
    constants["ROWS"] = 16 if len(rows) <= 16 else _FEW_ROWS
    _multiply[(programs,)](*given, rows, product, count, len(rows), **constants, num_stages=3)
    return product
