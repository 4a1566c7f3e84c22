"""A matrix of 4 or 8 bits on a GPU. It needs no Triton, so that it works where that is missing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from blockq.worker.kernels.grouped import GroupedWeight
from blockq.worker.kernels.matrix import piece_rows
from blockq.worker.kernels.reference import FP8_LARGEST

FP8 = torch.float8_e4m3fn


@dataclass(eq=False, slots=True)
class QuantizedMatrix:
    """A weight is `code * scale + offset`. It multiplies in plain torch until it is given a way."""

    inputs: int
    group_size: int
    codes: Tensor  # uint8, [outputs, inputs]; or half as wide, with the even input in the low bits
    scales: Tensor  # [outputs, groups]
    offsets: Tensor | None = None  # without these, the codes are the bits of FP8
    order: Tensor | None = None  # column i of the codes belongs to input `order[i]`
    way: Callable[[Tensor, "QuantizedMatrix"], Tensor] | None = None

    @classmethod
    def of_groups(cls, weight: GroupedWeight, device: torch.device) -> Self:
        (outputs, inputs), layout, pieces = weight.shape, weight.layout, []
        for start in range(0, outputs, step := piece_rows(inputs)):
            groups = weight.read(start, min(start + step, outputs))
            codes, scales, offsets = groups.codes.to(device), groups.scales.float(), groups.offsets
            if layout.bits <= 4 and inputs % 2 == 0:
                codes = codes[:, ::2] | codes[:, 1::2] << 4
            offsets = scales * -(2 ** (layout.bits - 1)) if offsets is None else offsets.float()
            pieces.append((codes, scales.to(device), offsets.to(device)))
        codes, scales, offsets = (
            torch.cat(part).contiguous() for part in zip(*pieces, strict=True)
        )
        order = None if weight.order is None else weight.order.to(device)
        return cls(inputs, layout.group_size, codes, scales, offsets, order)

    @classmethod
    def rounded_to_fp8(cls, weight: Tensor) -> Self:
        wide = weight.to(torch.float32, copy=True)
        scales = wide.abs().amax(1, keepdim=True).clamp_(min=1e-12) / FP8_LARGEST
        codes = wide.div_(scales).clamp_(-FP8_LARGEST, FP8_LARGEST).to(FP8).view(torch.uint8)
        return cls(weight.shape[1], weight.shape[1], codes, scales)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Matrices of one kind take the same kernel."""
        return self.inputs, self.group_size, self.codes.shape[1], self.offsets is None

    def multiply(self, rows: Tensor) -> Tensor:
        flat = rows.reshape(-1, self.inputs)
        flat = flat.contiguous() if self.order is None else flat.index_select(1, self.order)
        product = (self.way or in_torch)(flat, self) if len(flat) else flat
        return product.view(*rows.shape[:-1], len(self.codes))


def in_torch(rows: Tensor, matrix: QuantizedMatrix) -> Tensor:
    """The definition, which widens the whole matrix each time."""
    codes = matrix.codes if matrix.offsets is not None else matrix.codes.view(FP8)
    if codes.shape[1] < matrix.inputs:
        codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
    group = torch.arange(matrix.inputs, device=rows.device) // matrix.group_size
    weights = codes.float().mul_(matrix.scales[:, group])
    if matrix.offsets is not None:
        weights += matrix.offsets[:, group]
    return linear(rows, weights.to(rows.dtype))
