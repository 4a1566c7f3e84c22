# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton reads the annotations of a kernel as its own types.
"""Attention over pages, in Triton.

The work comes as lists of tiles. A tile is some tokens that attend to one stretch of the same
pages. A program takes a tile and a KV head, with all the query heads of those tokens as the rows
of one matrix, so that it reads K and V once for them. A list starts with its own length, so the
same launch serves every step, as a graph needs.

A tile of a prefill covers the whole context of its tokens. A decode's context may be cut into
several tiles, and other decodes may share some of those. Each gives a part, and the parts are
merged.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockq.worker.kernels.cuda.tiles import SMALLEST_DOT, padded, tile_sides
from blockq.worker.kernels.reference import AttentionOptions

LARGEST_HEAD = 512
# Of a tile: its first token (or first decode), how many it has, where its pages start in the page
# table, the first and the end position of its stretch, and which part of its decodes it gives.
TILE_FIELDS = 6
DECODE_FIELDS = 3  # its token, its first part, and how many parts it has (none in padding)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is not NaN
_PROGRAMS_EACH = 8  # that keep a multiprocessor busy


@triton.jit
def _attend(
    query, keys, values, output, totals, tiles, decodes, positions, table, sinks,
    token_stride, head_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, SINKS: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0)
    rows, columns = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    head, within = kv_head * GROUP + rows % GROUP, columns < SIZE
    for index in range(tl.program_id(1), tl.load(tiles), tl.num_programs(1)):
        tile = tiles + 1 + 6 * index
        token, real = tl.load(tile) + rows // GROUP, rows // GROUP < tl.load(tile + 1)
        pages, begin, end = table + tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)
        part, target = tl.load(tile + 5), token
        if PARTS:
            target = tl.load(decodes + 3 * token + 1, real, 0) + part
            token = tl.load(decodes + 3 * token, real, 0)
        position = tl.load(positions + token, real, 1 << 30)
        starts = token.to(tl.int64) * token_stride + head * head_stride
        used = real[:, None] & within[None, :]
        q = tl.load(query + starts[:, None] + columns[None, :], used, 0.0)
        if WINDOW > 0:
            begin = tl.maximum(tl.min(position, 0) + 1 - WINDOW, begin)

        # A running softmax, in base 2.
        peak = tl.full([ROWS], _NO_SCORE, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        weighted = tl.zeros([ROWS, WIDTH], tl.float32)
        if SINKS:
            peak = tl.where(part == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, peak)
            total = tl.where(part == 0, total + 1.0, total)
        for start in range(begin, end, KEYS):
            seen = start + tl.arange(0, KEYS)
            present = seen < end  # what lies beyond was never written, and may be NaN
            slot = tl.load(pages + seen // PAGE, present, 0).to(tl.int64) * PAGE + seen % PAGE
            places = ((slot * KV_HEADS + kv_head) * SIZE)[:, None] + columns[None, :]
            wanted = present[:, None] & within[None, :]
            k = tl.load(keys + places, wanted, 0.0).to(q.dtype)
            v = tl.load(values + places, wanted, 0.0).to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if SOFTCAP > 0:
                grown = tl.exp(
                    tl.minimum(scores * (2.0 * scale / SOFTCAP), 80.0, tl.PropagateNan.ALL)
                )
                scores = (1.0 - 2.0 / (grown + 1.0)) * (SOFTCAP * _LOG2_E)  # by tanh
            else:
                scores *= scale * _LOG2_E
            visible = present[None, :] & (seen[None, :] <= position[:, None])
            if WINDOW > 0:
                visible &= seen[None, :] > position[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * fade + tl.sum(weights, 1)
            weighted *= fade[:, None]
            weighted = tl.dot(weights.to(v.dtype), v, weighted, input_precision="ieee")
            peak = new_peak

        total = tl.where(total == 0.0, 1.0, total)
        row = target.to(tl.int64) * (KV_HEADS * GROUP) + head
        if PARTS:
            tl.store(totals + row, peak + tl.log2(total), real)
        result = (weighted / total[:, None]).to(output.dtype.element_ty)
        tl.store(output + (row * SIZE)[:, None] + columns[None, :], result, used)


@triton.jit
def _merge(
    parts, totals, output, decodes,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TOGETHER: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    decode, head = decodes + 3 * tl.program_id(0), tl.program_id(1)
    token, first, count = tl.load(decode), tl.load(decode + 1), tl.load(decode + 2)
    columns = tl.arange(0, WIDTH)
    peak = tl.full([TOGETHER], _NO_SCORE, tl.float32)
    total = tl.zeros([TOGETHER], tl.float32)
    weighted = tl.zeros([TOGETHER, WIDTH], tl.float32)
    for start in range(0, count, TOGETHER):
        part = start + tl.arange(0, TOGETHER)
        rows, present = (first + part).to(tl.int64) * HEADS + head, part < count
        logs = tl.load(totals + rows, present, float("-inf"))
        wanted = present[:, None] & (columns < SIZE)[None, :]
        own = tl.load(parts + (rows * SIZE)[:, None] + columns[None, :], wanted, 0.0)
        new_peak = tl.maximum(peak, logs)
        share, fade = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        total = total * fade + share
        weighted = weighted * fade[:, None] + own * share[:, None]
        peak = new_peak
    if count > 0:
        scales = tl.exp2(peak - tl.max(peak, 0))
        result = tl.sum(weighted * scales[:, None], 0) / tl.sum(total * scales, 0)
        target = output + (token.to(tl.int64) * HEADS + head) * SIZE + columns
        tl.store(target, result.to(output.dtype.element_ty), columns < SIZE)


class AttentionTiling(NamedTuple):
    """What whoever makes the tiles has to know."""

    prefill_tokens: int  # in a tile at most
    sharers: int  # decodes in a tile at most
    enough: int  # tiles that fill the GPU


class AttentionWork(NamedTuple):
    """Flat int32 tensors. A list of tiles that has room for none is empty."""

    positions: Tensor  # of each token
    prefills: Tensor  # tiles
    shared: Tensor  # tiles of several decodes
    own: Tensor  # tiles of one decode
    decodes: Tensor
    table: Tensor


class PagedAttention:
    """The launches for one shape of layer. K and V are [pages, page size, KV heads, head size]."""

    def __init__(
        self, heads: int, kv_heads: int, size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._heads, self._kv_heads, self._size = heads, kv_heads, size
        group = self._group = heads // kv_heads
        self._keys, rows = tile_sides(size, dtype, device)
        self._prefill_rows = max(rows, padded(group))
        self._shared_rows = max(self._keys, padded(group))
        processors = 1  # under the interpreter
        if device.type == "cuda":
            processors = torch.cuda.get_device_properties(device).multi_processor_count
        self.tiling = AttentionTiling(
            self._prefill_rows // group,
            self._shared_rows // group,
            -(-_PROGRAMS_EACH * processors // kv_heads),
        )

    def prefill(
        self,
        query: Tensor,
        kv: list[Tensor],
        work: AttentionWork,
        options: AttentionOptions,
        output: Tensor,
    ) -> None:
        self._launch(query, kv, work, options, work.prefills, self._prefill_rows, output, None)

    def decode(
        self,
        query: Tensor,
        kv: list[Tensor],
        work: AttentionWork,
        options: AttentionOptions,
        output: Tensor,
    ) -> None:
        count, (_, sharers, enough) = len(work.decodes) // DECODE_FIELDS, self.tiling
        # Cutting adds at most `enough` tiles to each of the two lists.
        most = 2 * count + enough * (1 + min(sharers, count))
        parts = query.new_empty((most, self._heads, self._size), dtype=torch.float32)
        totals = parts.new_empty((most, self._heads))
        self._launch(query, kv, work, options, work.shared, self._shared_rows, parts, totals)
        self._launch(query, kv, work, options, work.own, padded(self._group), parts, totals)
        few = count < enough // 4  # then each has many parts
        _merge[count, self._heads](
            parts, totals, output, work.decodes,
            HEADS=self._heads, SIZE=self._size, TOGETHER=16 if few else 2,
            WIDTH=padded(self._size), num_warps=4 if few else 1,
        )  # fmt: skip

    def _launch(
        self,
        query: Tensor,
        kv: list[Tensor],
        work: AttentionWork,
        options: AttentionOptions,
        tiles: Tensor,
        rows: int,
        output: Tensor,
        totals: Tensor | None,
    ) -> None:
        if not len(tiles):
            return
        width = padded(self._size)
        _attend[self._kv_heads, min(len(tiles) // TILE_FIELDS, 2 * self.tiling.enough)](
            query, *kv, output, output if totals is None else totals,
            tiles, work.decodes, work.positions, work.table,
            query if options.sinks is None else options.sinks,
            query.stride(0), query.stride(1), float(options.scale),
            KV_HEADS=self._kv_heads, GROUP=self._group, SIZE=self._size, PAGE=kv[0].shape[1],
            WINDOW=options.window or 0, SOFTCAP=float(options.softcap or 0),
            SINKS=options.sinks is not None, PARTS=totals is not None,
            ROWS=rows, KEYS=self._keys, WIDTH=width,
            num_warps=8 if rows * width >= 128 * 128 else 4,
            num_stages=1 if width > 256 else 3 if rows == SMALLEST_DOT else 2,
        )  # fmt: skip


def agree_on_tiling(attentions: list[PagedAttention]) -> AttentionTiling:
    """A step is laid out once, so its tiles must suit the layers of every shape."""
    tokens, sharers, enough = zip(*(own.tiling for own in attentions), strict=True)
    for own in attentions:
        own.tiling = AttentionTiling(min(tokens), min(sharers), max(enough))
    return attentions[0].tiling
