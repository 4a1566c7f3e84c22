"""A weight matrix that is already quantized, as GGUF, AWQ and GPTQ files hold them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

BITS = (2, 3, 4, 5, 6, 8)


@dataclass(frozen=True, slots=True)
class GroupFormat:
    """Each `group_size` neighbouring inputs of an output share a scale and an offset."""

    bits: int
    group_size: int  # 16, a multiple of 32, or the whole row
    symmetric: bool  # then every offset is -scale * 2**(bits - 1), and none is stored


@dataclass(frozen=True, slots=True)
class Groups:
    """Some rows of such a matrix. A weight is `code * scale + offset`."""

    codes: Tensor  # uint8, [rows, inputs], each below 2**bits
    scales: Tensor  # floats, [rows, groups]; the last group of a row may be short
    offsets: Tensor | None = None  # likewise, unless the matrix is symmetric

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(own for own in (self.codes, self.scales, self.offsets) if own is not None)


@dataclass(frozen=True, slots=True, eq=False)
class GroupedWeight:
    """`read(start, end)` decodes those rows, so that the matrix is never held twice.

    With an `order`, column i of the codes belongs to input `order[i]`.
    """

    shape: tuple[int, int]  # outputs, inputs
    layout: GroupFormat
    read: Callable[[int, int], Groups]
    order: Tensor | None = None

    def __post_init__(self) -> None:
        bits, size = self.layout.bits, self.layout.group_size
        if bits not in BITS:
            raise ValueError(f"weights of {bits} bits are not supported")
        if size < 1 or (size != 16 and size % 32 and size < self.shape[1]):
            raise ValueError(f"groups of {size} weights are not supported")

    def __len__(self) -> int:
        return self.shape[0]

    def read_as(self, layout: GroupFormat, start: int, end: int) -> Groups:
        """The same weights in a layout that is at least as fine as their own."""
        groups, own = self.read(start, min(end, len(self))), self.layout
        if layout == own:
            return groups
        index = torch.arange(0, self.shape[1], layout.group_size) // own.group_size
        scales, middle = groups.scales.float()[:, index], 2 ** (layout.bits - 1)
        shift = middle - 2 ** (own.bits - 1)  # so that the middle code stays the middle one
        if groups.offsets is not None:
            return Groups(groups.codes + shift, scales, groups.offsets[:, index] - scales * shift)
        return Groups(groups.codes + shift, scales, None if layout.symmetric else scales * -middle)

    def floats(self, start: int = 0, end: int | None = None) -> Tensor:
        """Those rows in float32, with the inputs in their own order."""
        groups = self.read(start, len(self) if end is None else min(end, len(self)))
        inputs, size = self.shape[1], min(self.layout.group_size, self.shape[1])
        rows = torch.zeros(len(groups.codes), groups.scales.shape[1], size)
        flat = rows.flatten(1)[:, :inputs].copy_(groups.codes)
        if groups.offsets is None:
            rows.sub_(2 ** (self.layout.bits - 1)).mul_(groups.scales.float()[..., None])
        else:
            rows.mul_(groups.scales.float()[..., None]).add_(groups.offsets.float()[..., None])
        return flat if self.order is None else flat[:, self.order.argsort()]


Weight = Tensor | GroupedWeight


def same_format(first: Weight, second: Weight) -> bool:
    """Whether they fit into one matrix without either growing."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    return first.layout == second.layout and same_order(first.order, second.order)


def common_layout(weights: Sequence[GroupedWeight]) -> GroupFormat | None:
    """One that holds all these weights exactly. None if their inputs are in different orders."""
    if not all(same_order(weights[0].order, other.order) for other in weights[1:]):
        return None
    layouts, inputs = [weight.layout for weight in weights], weights[0].shape[1]
    bits = max(own.bits for own in layouts)
    size = math.gcd(*(own.group_size for own in layouts if own.group_size < inputs))
    symmetric = all(own.symmetric for own in layouts)
    return GroupFormat(bits, size or layouts[0].group_size, symmetric)


def same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)
