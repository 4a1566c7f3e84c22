"""Packs what LoRA adapters add to a matrix, for c/low_rank.h.

A packed matrix may consist of several layers, such as queries, keys and values. Their `down`s are
stacked, so that a row is reduced once for all. An output then needs only its own layer's span of
the reduced values, and `up` holds no more than that.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from blockq.worker.kernels import abi
from blockq.worker.kernels.cpu import Kernels
from blockq.worker.kernels.matrix import pad
from blockq.worker.kernels.memory import round_up
from blockq.worker.kernels.packer import in_turns


class LowRank(NamedTuple):
    """Adds `x @ down.T @ up.T` to a linear layer's result."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


class PackedLowRanks:
    """For a matrix of layers that have `sizes` outputs. An adapter has a part or None for each."""

    def __init__(
        self,
        kernels: Kernels,
        adapters: Sequence[Sequence[LowRank | None]],
        sizes: Sequence[int],
        *,
        gated: bool,
    ) -> None:
        self._kernels = kernels
        self._kept: list[Tensor] = []
        self._structs = (abi.LowRankStruct * (1 + len(adapters)))()
        for number, parts in enumerate(adapters, 1):
            if any(parts):
                down = torch.cat([part.down for part in parts if part])
                blocks = [
                    part.up if part else torch.zeros(size, 0)
                    for part, size in zip(parts, sizes, strict=True)
                ]
                up = torch.block_diag(*blocks)
                up = in_turns(kernels.lanes, *up.chunk(2)) if gated else up
                self._structs[number] = self._pack(down, up)
        self.address = ctypes.addressof(self._structs)
        self.largest_rank: int = max(own.rank for own in self._structs)

    def _pack(self, down: Tensor, up: Tensor) -> abi.LowRankStruct:
        lanes, pair, panel = self._kernels.lanes, self._kernels.pair, self._kernels.panel
        rank, inputs = round_up(len(down), abi.RANK_ALIGN), round_up(down.shape[1], abi.ALIGN)
        # [tile, vector of inputs, output, input]
        down = pad(down, rank, inputs).reshape(
            -1, abi.RANK_ALIGN, inputs // lanes // pair, lanes * pair
        )
        vectors = pad(up, round_up(len(up), panel), rank).reshape(-1, lanes, rank)
        firsts, span = _spans(vectors.any(1), pair)
        own = vectors.take_along_dim((firsts[:, None] + torch.arange(span))[:, None], 2)
        # [panel, step, output, the step's values]
        up = own.reshape(-1, panel, span // pair, pair)
        tensors = [
            each.transpose(1, 2).to(self._kernels.operand).contiguous() for each in (down, up)
        ]
        tensors.append(firsts.int())
        self._kept += tensors
        return abi.LowRankStruct(*(each.data_ptr() for each in tensors), rank, span)


def _spans(used: Tensor, multiple: int) -> tuple[Tensor, int]:
    """Where each row's span starts, and one length that covers the used columns of any row."""
    width = used.shape[1]
    firsts = torch.where(used, torch.arange(width), width).amin(1)
    ends = torch.where(used, torch.arange(width) + 1, 0).amax(1)
    span = round_up(max(int((ends - firsts).max()), 1), multiple)
    return firsts.clamp(max=width - span), span
