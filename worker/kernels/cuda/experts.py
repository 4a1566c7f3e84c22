# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton reads the annotations of a kernel as its own types.
"""The products of all of a layer's experts in one launch, in Triton.

A choice is a token with one of its experts. The choices are sorted by expert on the device, and a
program finds its own tile of them there. So the host never learns what was chosen.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockq.worker.kernels.cuda.matrix import QuantizedMatrix
from blockq.worker.kernels.cuda.quantized import code_constants, code_tensors, decoded

_OUTPUTS, _INPUTS = 64, 64  # of a tile


@triton.jit
def _multiply_experts(
    weights, scales, offsets, order, bias, rows, product, choices, bounds,
    expert_stride, output_stride, input_stride, product_stride,
    EXPERTS: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, SHARERS: tl.constexpr,
    CODED: tl.constexpr, ORDERED: tl.constexpr, BIAS: tl.constexpr,
    GROUP: tl.constexpr, NIBBLES: tl.constexpr, FP8: tl.constexpr, RUN: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    tile, each = tl.program_id(1), tl.arange(0, WIDTH)
    begins = tl.load(bounds + each, each < EXPERTS, 0)
    tiles = (tl.load(bounds + each + 1, each < EXPERTS, 0) - begins + ROWS - 1) // ROWS
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int64), 0)
    if expert < EXPERTS:
        first = tl.load(bounds + expert) + (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS
        places = first + tl.arange(0, ROWS)[None, :]
        real = places < tl.load(bounds + expert + 1)
        choice = tl.load(choices + places, real, 0)
        outputs = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        kept = tl.minimum(outputs, COUNT - 1)
        sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
        for start in range(0, SIZE, INPUTS):
            inputs = start + tl.arange(0, INPUTS)
            within = inputs < SIZE
            if CODED:
                own = decoded(
                    weights, scales, offsets, expert * COUNT + kept, start,
                    SIZE, GROUP, NIBBLES, FP8, RUN, OUTPUTS, INPUTS,
                )  # fmt: skip
            else:
                at = expert * expert_stride + kept * output_stride + inputs[None, :] * input_stride
                own = tl.load(weights + at, within[None, :], 0.0)
            if ORDERED:
                inputs = tl.load(order + expert * SIZE + inputs, within, 0)
            at = choice // SHARERS * SIZE + inputs[:, None]
            given = tl.load(rows + at, real & within[:, None], 0.0)
            sums = tl.dot(own.to(given.dtype), given, sums, input_precision="ieee")
        if BIAS:
            sums += tl.load(bias + expert * COUNT + kept).to(tl.float32)
        result = sums.to(product.dtype.element_ty)
        tl.store(product + choice * product_stride + outputs, result, real & (outputs < COUNT))


class Sorted(NamedTuple):
    choices: Tensor  # their numbers, by expert
    bounds: Tensor  # where each expert's begin, and where the last one's end


def sort_choices(experts: Tensor, count: int) -> Sorted:
    """A choice of the expert `count` is left out."""
    ranked, choices = experts.flatten().int().sort()
    each = torch.arange(count + 1, dtype=torch.int32, device=experts.device)
    return Sorted(choices, torch.searchsorted(ranked, each, out_int32=True))


class Matrices(NamedTuple):
    """One for each expert."""

    weights: Tensor | QuantizedMatrix  # [experts, outputs, inputs]; or all, end to end
    bias: Tensor | None = None  # [experts, outputs]
    order: Tensor | None = None  # [experts, inputs]: the input of each column of the codes


def multiply(rows: Tensor, matrices: Matrices, by_expert: Sorted, product: Tensor) -> None:
    """`product` has a row for each choice. `rows` has one too, or one for each token."""
    weights, bias, order = matrices
    experts, (choices, count), size = len(by_expert.bounds) - 1, product.shape, rows.shape[1]
    if isinstance(weights, QuantizedMatrix):
        given, strides = code_tensors(weights), (0, 0, 0)
        constants = code_constants(weights, _INPUTS)
    else:
        given, strides = (weights,) * 3, weights.stride()  # type: ignore[assignment]
        constants = {"SIZE": size, "GROUP": 1, "NIBBLES": False, "FP8": False, "RUN": 1}
    height = 16 if choices <= 16 * experts else 64
    _multiply_experts[-(-count // _OUTPUTS), choices // height + min(experts, choices)](
        *given, rows if order is None else order, rows if bias is None else bias,
        rows, product, *by_expert, *strides, product.stride(0),
        EXPERTS=experts, COUNT=count, SHARERS=choices // len(rows),
        CODED=not isinstance(weights, Tensor), ORDERED=order is not None, BIAS=bias is not None,
        OUTPUTS=_OUTPUTS, INPUTS=_INPUTS, ROWS=height, WIDTH=triton.next_power_of_2(experts),
        **constants, num_stages=3,
    )  # fmt: skip
