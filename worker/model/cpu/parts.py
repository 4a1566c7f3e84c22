"""Packs the parts that decoders and encoders share, and keeps what the C structures point into."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from blockq.worker.kernels import abi
from blockq.worker.kernels.cpu import Kernels
from blockq.worker.kernels.grouped import GroupedWeight, Weight
from blockq.worker.kernels.matrix import PackedMatrix, pad
from blockq.worker.kernels.memory import round_up
from blockq.worker.kernels.packer import Packer, Quantize
from blockq.worker.model.describe.parts import Linear
from blockq.worker.model.source.checkpoint import release
from blockq.worker.model.stock.stand_in import stored_weight

_FEW_PARAMETERS = 5 * 10**8  # one thread copies these in about a second


class PackedParts:
    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.packer = Packer(kernels, dtype, release)
        self._kept: list[Tensor | PackedMatrix] = []

    def matrix(
        self, linears: Sequence[Linear], quantize: Quantize, *, gated: bool = False
    ) -> abi.MatrixStruct:
        """With the outputs of all. If `gated`, the first half of those is the gate."""
        weights, bias = [stored_weight(own.weight) for own in linears], bias_of(*linears)
        if gated:
            gate, up = weights if len(weights) == 2 else _halves(weights[0])
            biases = () if bias is None else bias.chunk(2)
            matrix = self.packer.pack_gated(gate, up, biases, quantize=quantize)
        else:
            matrix = self.packer.pack(weights, bias, quantize=quantize)
        self._kept.append(matrix)
        return matrix.struct

    def vector(self, values: Tensor | None) -> int | None:
        """The address of a flat copy in float32."""
        if values is None:
            return None
        flat = values.float().flatten()
        self._kept.append(padded := pad(flat, round_up(len(flat), abi.ALIGN)).clone())
        return padded.data_ptr()


@contextmanager
def packing_threads(parameters: int, rounds: bool) -> Iterator[None]:
    """One thread for a small model: where a core is busy, a team waits for it after each copy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if rounds or parameters > _FEW_PARAMETERS else 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def bias_of(*linears: Linear) -> Tensor | None:
    if getattr(linears[0], "bias", None) is None:
        return None
    return torch.cat([own.bias for own in linears])


def _halves(weight: Weight) -> Sequence[Weight]:
    if isinstance(weight, Tensor):
        return weight.chunk(2)
    half, read = len(weight) // 2, weight.read
    shape, layout, order = (half, weight.shape[1]), weight.layout, weight.order
    second = GroupedWeight(shape, layout, lambda start, end: read(half + start, half + end), order)
    return GroupedWeight(shape, layout, read, order), second
