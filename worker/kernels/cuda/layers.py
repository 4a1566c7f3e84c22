# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton reads the annotations of a kernel as its own types.
"""The steps of a layer between its matrix products, each fused into one Triton kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockq.worker.kernels.reference import FP8_LARGEST

_FP8_LARGEST = tl.constexpr(FP8_LARGEST)
_GATE_COLUMNS = 1024
_COPY_COLUMNS = 1024


@triton.jit
def _add_norm(
    residual, change, weight, bias, output, epsilon,
    ADD: tl.constexpr, BIAS: tl.constexpr, CENTERED: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, WIDTH)
    within = columns < SIZE
    places = tl.program_id(0).to(tl.int64) * SIZE + columns
    row = tl.load(residual + places, within, 0.0)
    if ADD:
        added = tl.load(change + places, within, 0.0).to(tl.float32)
        row = (row.to(tl.float32) + added).to(row.dtype)
        tl.store(residual + places, row, within)
    wide = row.to(tl.float32)
    if CENTERED:
        wide = tl.where(within, wide - tl.sum(wide, 0) / SIZE, 0.0)
    wide *= tl.rsqrt(tl.sum(wide * wide, 0) / SIZE + epsilon)
    wide *= tl.load(weight + columns, within, 0.0).to(tl.float32)
    if BIAS:
        wide += tl.load(bias + columns, within, 0.0).to(tl.float32)
    tl.store(output + places, wide.to(row.dtype), within)


def add_norm(
    residual: Tensor,
    change: Tensor | None,
    weight: Tensor,
    epsilon: float,
    bias: Tensor | None = None,
    *,
    centered: bool = False,
) -> Tensor:
    """Adds `change` to `residual` in place, and returns the norm of the sum."""
    output = torch.empty_like(residual)
    tokens, size = residual.shape
    width = triton.next_power_of_2(size)
    _add_norm[(tokens,)](
        residual, residual if change is None else change,
        weight, weight if bias is None else bias, output, epsilon,
        ADD=change is not None, BIAS=bias is not None, CENTERED=centered,
        SIZE=size, WIDTH=width, num_warps=8 if width > 2048 else 4,
    )  # fmt: skip
    return output


@triton.jit
def _gate(
    gate_up, output,
    GELU: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    within = columns < SIZE
    source = gate_up + token * (2 * SIZE) + columns
    gate = tl.load(source, within, 0.0).to(tl.float32)
    up = tl.load(source + SIZE, within, 0.0).to(tl.float32)
    if LIMIT > 0:
        gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT) + 1.0
    # GELU's tanh approximation is a sigmoid too.
    slope = 1.5957691216057308 * (1 + 0.044715 * gate * gate) if GELU else SLOPE
    result = gate * tl.sigmoid(slope * gate) * up
    tl.store(output + token * SIZE + columns, result.to(output.dtype.element_ty), within)


def gate(gate_up: Tensor, kind: str, slope: float = 0.0, limit: float = 0.0) -> Tensor:
    """Each row holds the gate, then the values that it gates. The rest is an `Activation`."""
    tokens, size = gate_up.shape[0], gate_up.shape[1] // 2
    output = gate_up.new_empty((tokens, size))
    _gate[tokens, -(-size // _GATE_COLUMNS)](
        gate_up, output, GELU=kind == "gelu_tanh", SLOPE=float(slope or 1), LIMIT=float(limit),
        SIZE=size, WIDTH=_GATE_COLUMNS,
    )  # fmt: skip
    return output


@triton.jit
def _keep(places, values, wanted):
    """Stores K or V, in the type that the pages have."""
    if places.dtype.element_ty == tl.float8e4nv:
        values = tl.clamp(values, -_FP8_LARGEST, _FP8_LARGEST, tl.PropagateNan.ALL)
    tl.store(places, values.to(places.dtype.element_ty), wanted)


@triton.jit
def _keep_both(keys, values, places, key, value, wanted):
    """NaN moves from the value to the key, where it reaches only those who see this token."""
    key, value = key.to(tl.float32), value.to(tl.float32)
    finite = tl.abs(value) < float("inf")
    _keep(keys + places, tl.where(finite, key, value - value), wanted)
    _keep(values + places, tl.where(finite, value, 0.0), wanted)


@triton.jit
def _write(
    key, value, keys, values, slots, key_token, key_head, value_token, value_head,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + token).to(tl.int64)
    columns = tl.arange(0, WIDTH)
    wanted = columns < tl.where(slot >= 0, SIZE, 0)
    places = (slot * KV_HEADS + head) * SIZE + columns
    k = tl.load(key + token * key_token + head * key_head + columns, wanted)
    v = tl.load(value + token * value_token + head * value_head + columns, wanted)
    _keep_both(keys, values, places, k, v, wanted)


def write(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """Puts each token's [KV heads, head size] into its slot. A negative slot is padding."""
    tokens, kv_heads, size = key.shape
    _write[tokens, kv_heads](
        key, value, keys, values, slots, *key.stride()[:2], *value.stride()[:2],
        KV_HEADS=kv_heads, SIZE=size, WIDTH=triton.next_power_of_2(size), num_warps=1,
    )  # fmt: skip


@triton.jit
def _turned(
    heads, columns, wanted, turns, norm, epsilon,
    NORM: tl.constexpr, PAIRS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Some heads, one in each row, after their norm and RoPE."""
    own, scale = tl.load(heads + columns, wanted, 0.0).to(tl.float32), 1.0
    if NORM:
        scale = tl.rsqrt(tl.sum(own * own, 1) / SIZE + epsilon)[:, None]
        own *= scale * tl.load(norm + columns, columns < SIZE, 0.0).to(tl.float32)
    if PAIRS > 0:
        low, turned = columns < PAIRS, columns < 2 * PAIRS
        partners = tl.where(low, columns + PAIRS, columns - PAIRS)
        partner = tl.load(heads + partners, wanted & turned, 0.0).to(tl.float32)
        if NORM:
            partner *= scale * tl.load(norm + partners, turned, 0.0).to(tl.float32)
        pair = tl.minimum(columns, partners)
        cos, sin = tl.load(turns + pair, turned, 1.0), tl.load(turns + PAIRS + pair, turned, 0.0)
        own = own * cos + tl.where(low, -partner, partner) * sin
    return own.to(heads.dtype.element_ty)


@triton.jit
def _rotate_write(
    qkv, turns, query_norm, key_norm, value_norm, keys, values, slots, stride, epsilon,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    QUERY_NORM: tl.constexpr, KEY_NORM: tl.constexpr, VALUE_NORM: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, WRITES: tl.constexpr, TO_VALUES: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    own, angles = qkv + token * stride, turns + token * (2 * PAIRS)

    at, wanted = own + (kv_head * GROUP + rows) * QUERY_STRIDE, (rows < GROUP) & (columns < SIZE)
    query = _turned(at, columns, wanted, angles, query_norm, epsilon, QUERY_NORM, PAIRS, SIZE)
    tl.debug_barrier()  # the query changes in place, and several threads may read one value
    tl.store(at + columns, query, wanted)

    if WRITES:
        slot = tl.load(slots + token).to(tl.int64)
        kept = columns < tl.where(slot >= 0, SIZE, 0)
        places = (slot * KV_HEADS + kv_head) * SIZE + columns
        head = own + KV_HEADS * GROUP * QUERY_STRIDE + kv_head * SIZE
        key = _turned(head, columns, kept, angles, key_norm, epsilon, KEY_NORM, PAIRS, SIZE)
        head += TO_VALUES
        value = _turned(head, columns, kept, angles, value_norm, epsilon, VALUE_NORM, 0, SIZE)
        _keep_both(keys, values, places, key, value, kept)


class HeadNorms(NamedTuple):
    epsilon: float = 0.0
    query: Tensor | None = None
    key: Tensor | None = None
    value: Tensor | None = None


def rotate_write(
    qkv: Tensor,
    heads: int,
    turns: Tensor | None,
    norms: HeadNorms,
    kv: list[Tensor],
    slots: Tensor,
    *,
    gated: bool = False,
    writes: bool = True,
    values_are_keys: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Applies the heads' norms and RoPE, and does as `write`. The flags are an `Attention`'s.

    A row of `turns` holds a token's cosines, then its sines. The queries and their gates are
    returned as views of `qkv`.
    """
    kv_heads, size = kv[0].shape[2:]
    group, stride = heads // kv_heads, size * (1 + gated)
    optional = (qkv if own is None else own for own in (turns, norms.query, norms.key, norms.value))
    _rotate_write[len(qkv), kv_heads](
        qkv, *optional, *kv, slots, qkv.stride(0), float(norms.epsilon),
        KV_HEADS=kv_heads, GROUP=group, SIZE=size, PAIRS=0 if turns is None else len(turns.T) // 2,
        QUERY_NORM=norms.query is not None, KEY_NORM=norms.key is not None,
        VALUE_NORM=norms.value is not None, QUERY_STRIDE=stride, WRITES=writes,
        TO_VALUES=0 if values_are_keys else kv_heads * size,
        ROWS=triton.next_power_of_2(group), WIDTH=triton.next_power_of_2(size),
        num_warps=1 if group * size <= 1024 else 4,
    )  # fmt: skip
    queries = qkv[:, : heads * stride].unflatten(1, (heads, stride))
    return queries[..., :size], queries[..., size:] if gated else None


@triton.jit(do_not_specialize=["count"])
def _copy_pages(memory, pairs, count, layer_stride, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    # A thread makes all copies of its own columns, so they happen in order.
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    own = memory + tl.program_id(0).to(tl.int64) * layer_stride + columns
    for index in range(count):
        source = tl.load(pairs + 2 * index).to(tl.int64)
        target = tl.load(pairs + 2 * index + 1).to(tl.int64)
        tl.store(own + target * SIZE, tl.load(own + source * SIZE, columns < SIZE), columns < SIZE)


def copy_pages(memory: Tensor, pairs: Tensor) -> None:
    """`memory` is [K and V of each layer, pages, ...]. `pairs` are flat sources and targets."""
    words = memory.flatten(2).view(torch.int32)
    layers, _, size = words.shape
    _copy_pages[layers, -(-size // _COPY_COLUMNS)](
        words, pairs, len(pairs) // 2, words.stride(0), SIZE=size, WIDTH=_COPY_COLUMNS, num_stages=1
    )
