# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton reads the annotations of a kernel as its own types.
"""Attention within packed texts, in Triton. A program takes some queries of one text and head."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockq.worker.kernels.cuda.tiles import padded, tile_sides

_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is not NaN


@triton.jit
def _attend_text(
    query, keys, values, output, bounds, relative,
    query_stride, key_stride, value_stride, relative_stride, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, CAUSAL: tl.constexpr,
    REACH: tl.constexpr, RELATIVE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    text, head, first = tl.program_id(0), tl.program_id(1), tl.program_id(2) * ROWS
    start = tl.load(bounds + text)
    count = tl.load(bounds + text + 1) - start
    if first < count:
        places, columns = first + tl.arange(0, ROWS), tl.arange(0, WIDTH)
        tokens, within = (start + places).to(tl.int64)[:, None], columns[None, :] < SIZE
        used = (places < count)[:, None] & within
        q = tl.load(query + tokens * query_stride + head * SIZE + columns[None, :], used, 0.0)
        begin, end = first * 0, count
        if REACH > 0:
            begin, end = tl.maximum(first - REACH, 0), tl.minimum(first + ROWS + REACH, count)
        if CAUSAL:
            end = tl.minimum(first + ROWS, count)

        # A running softmax, in base 2.
        peak = tl.full([ROWS], _NO_SCORE, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        weighted = tl.zeros([ROWS, WIDTH], tl.float32)
        own = head // GROUP * SIZE + columns[None, :]
        for block in range(begin, end, KEYS):
            seen = block + tl.arange(0, KEYS)
            rows, wanted = (start + seen).to(tl.int64)[:, None], (seen < end)[:, None] & within
            k = tl.load(keys + rows * key_stride + own, wanted, 0.0)
            v = tl.load(values + rows * value_stride + own, wanted, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            ahead = seen[None, :] - places[:, None]
            visible = (seen < end)[None, :] & (places < count)[:, None]
            if CAUSAL:
                visible &= ahead <= 0
            if REACH > 0:
                visible &= tl.abs(ahead) <= REACH
            if RELATIVE:
                middle = relative + head * relative_stride + relative_stride // 2
                scores += tl.load(middle + ahead, visible, 0.0)
            scores = tl.where(visible, scores * _LOG2_E, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * fade + tl.sum(weights, 1)
            weighted *= fade[:, None]
            weighted = tl.dot(weights.to(v.dtype), v, weighted, input_precision="ieee")
            peak = new_peak

        result = weighted / tl.where(total == 0.0, 1.0, total)[:, None]
        target = output + (tokens * HEADS + head) * SIZE + columns[None, :]
        tl.store(target, result.to(output.dtype.element_ty), used)


def attend_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    causal: bool,
    reach: int,
    relative: Tensor | None,
) -> Tensor:
    """As `Attend` of model/cuda/encoder.py. A token's heads must lie side by side."""
    _, heads, size = query.shape
    output = torch.empty(query.shape, dtype=query.dtype, device=query.device)
    block, _ = tile_sides(size, query.dtype, query.device)
    _attend_text[len(bounds) - 1, heads, -(-longest // block)](
        *(query, key, value, output, bounds, query if relative is None else relative),
        *(query.stride(0), key.stride(0), value.stride(0)),
        0 if relative is None else relative.stride(0),
        size**-0.5,
        HEADS=heads,
        GROUP=heads // key.shape[1],
        SIZE=size,
        CAUSAL=causal,
        REACH=reach,
        RELATIVE=relative is not None,
        ROWS=block,
        KEYS=block,
        WIDTH=padded(size),
        num_stages=2,
    )
    return output
