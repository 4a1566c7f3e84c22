"""The types of GGUF tensors, and how each quantized type's blocks give codes, scales and offsets.

A decoder takes bytes as [blocks, bytes of a block]. It moves bits and never widens a code,
where those of the `gguf` package give floats.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from gguf.quants import IQ4_NL
from torch import Tensor

from blockq.worker.kernels.grouped import GroupFormat, Groups

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True, slots=True)
class BlockType:
    layout: GroupFormat
    decode: Callable[[Tensor], Groups]


def _half(two_bytes: Tensor) -> Tensor:
    return two_bytes.contiguous().view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Of each `run` bytes, first the lowest `bits` of every byte, then the next, and so on."""
    runs = data.reshape(len(data), -1, run)
    parts = [runs >> shift for shift in range(0, 8, bits)]
    return torch.stack(parts, 2).flatten(1).bitwise_and_(2**bits - 1)


def _q4_0(blocks: Tensor) -> Groups:
    return Groups(_fields(blocks[:, 2:], 4, 16), _half(blocks[:, :2]))


def _q4_1(blocks: Tensor) -> Groups:
    return Groups(_fields(blocks[:, 4:], 4, 16), _half(blocks[:, :2]), _half(blocks[:, 2:4]))


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def _q5_0(blocks: Tensor) -> Groups:
    return Groups(_five_bits(blocks[:, 2:]), _half(blocks[:, :2]))


def _q5_1(blocks: Tensor) -> Groups:
    return Groups(_five_bits(blocks[:, 4:]), _half(blocks[:, :2]), _half(blocks[:, 2:4]))


def _q8_0(blocks: Tensor) -> Groups:
    return Groups(blocks[:, 2:] ^ 128, _half(blocks[:, :2]))


def _iq4_nl(blocks: Tensor) -> Groups:
    codes = (torch.tensor(IQ4_NL.kvalues) + 128).to(torch.uint8)
    return Groups(codes[_fields(blocks[:, 2:], 4, 16).int()], _half(blocks[:, :2]))


def _q2_k(blocks: Tensor) -> Groups:
    factors, codes, scale, offset = blocks.split_with_sizes([16, 64, 2, 2], 1)
    scales, offsets = _half(scale) * (factors & 15), -_half(offset) * (factors >> 4)
    return Groups(_fields(codes, 2, 32), scales, offsets)


def _q3_k(blocks: Tensor) -> Groups:
    high, low, low_factors, high_factors, scale = blocks.split_with_sizes([32, 64, 8, 4, 2], 1)
    factors = _fields(low_factors, 4, 8) | _fields(high_factors, 2, 4) << 4
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    return Groups(codes, _half(scale) * (factors.float() - 32))


def _six_bit_factors(head: Tensor) -> tuple[Tensor, Tensor]:
    """The eight scales and offsets of a Q4_K or Q5_K block, from its first 16 bytes."""
    scale, offset, first, second, last = head.split_with_sizes([2, 2, 4, 4, 4], 1)
    scales = torch.cat([first & 63, last & 15 | first >> 6 << 4], 1)
    offsets = torch.cat([second & 63, last >> 4 | second >> 6 << 4], 1)
    return _half(scale) * scales, -_half(offset) * offsets


def _q4_k(blocks: Tensor) -> Groups:
    return Groups(_fields(blocks[:, 16:], 4, 32), *_six_bit_factors(blocks[:, :16]))


def _q5_k(blocks: Tensor) -> Groups:
    head, high, low = blocks.split_with_sizes([16, 32, 128], 1)
    return Groups(_fields(low, 4, 32) | _fields(high, 1, 32) << 4, *_six_bit_factors(head))


def _q6_k(blocks: Tensor) -> Groups:
    low, high, factors, scale = blocks.split_with_sizes([128, 64, 16, 2], 1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return Groups(codes, _half(scale) * factors.view(torch.int8))


BLOCK_TYPES = {
    "Q4_0": BlockType(GroupFormat(4, 32, symmetric=True), _q4_0),
    "Q4_1": BlockType(GroupFormat(4, 32, symmetric=False), _q4_1),
    "Q5_0": BlockType(GroupFormat(5, 32, symmetric=True), _q5_0),
    "Q5_1": BlockType(GroupFormat(5, 32, symmetric=False), _q5_1),
    "Q8_0": BlockType(GroupFormat(8, 32, symmetric=True), _q8_0),
    "Q2_K": BlockType(GroupFormat(2, 16, symmetric=False), _q2_k),
    "Q3_K": BlockType(GroupFormat(3, 16, symmetric=True), _q3_k),
    "Q4_K": BlockType(GroupFormat(4, 32, symmetric=False), _q4_k),
    "Q5_K": BlockType(GroupFormat(5, 32, symmetric=False), _q5_k),
    "Q6_K": BlockType(GroupFormat(6, 16, symmetric=True), _q6_k),
    # Q2_K and Q3_K files hold it where a row is no multiple of 256. It takes 8 bits in memory.
    "IQ4_NL": BlockType(GroupFormat(8, 32, symmetric=True), _iq4_nl),
}
