"""How each format of weights lies in its panels: the order in which the C kernels read them."""

import torch
from torch import Tensor

from blockq.worker.kernels import abi
from blockq.worker.kernels.abi import MatrixFormat
from blockq.worker.kernels.cpu import Kernels
from blockq.worker.kernels.grouped import GroupFormat
from blockq.worker.kernels.matrix import PackedMatrix, Piece, pad
from blockq.worker.kernels.memory import Slabs

FLOAT_FORMATS = {
    torch.float32: MatrixFormat.F32,
    torch.bfloat16: MatrixFormat.BF16,
    torch.float16: MatrixFormat.F16,
}
_UNIT_STEPS = 8  # of four inputs each
_HALF_EXPONENT = 14  # an output's largest factor is brought near 2**14, high in a half's range


class FloatMatrix(PackedMatrix):
    """For `load_weights` of c/tile.h."""

    def __init__(
        self, kernels: Kernels, slabs: Slabs, shape: tuple[int, int], dtype: torch.dtype
    ) -> None:
        super().__init__(kernels, slabs, shape)
        self._take("data", self.padded_inputs, dtype)
        self.struct.format = FLOAT_FORMATS[dtype]

    def write(self, rows: slice, piece: Piece) -> None:
        kernels = self.kernels
        weights = pad(piece[0], len(piece[0]), self.padded_inputs).to(self.tensors["data"].dtype)
        panels = torch.unflatten(weights, 0, (-1, kernels.panel))
        if weights.dtype == torch.bfloat16 and kernels.pair == 1:
            # The halves of a lane belong to two vectors: a shift and a mask widen both.
            arranged = torch.unflatten(panels, 1, (-1, 2, kernels.lanes)).permute(0, 4, 1, 3, 2)
        else:
            arranged = torch.unflatten(panels, 2, (-1, kernels.pair)).transpose(1, 2)
        self._put("data", rows, arranged)


class Int8Matrix(PackedMatrix):
    """Signed bytes, four inputs to a lane, with a scale for each output."""

    def __init__(
        self, kernels: Kernels, slabs: Slabs, shape: tuple[int, int], balance: Tensor
    ) -> None:
        super().__init__(kernels, slabs, shape)
        self._take("data", self.padded_inputs // 4, torch.int32)
        self._take("scale", 1, torch.float32)
        self._take("offset", 1, torch.int32)
        self.keep("balance", balance)
        self.struct.format = MatrixFormat.INT8

    def write(self, rows: slice, piece: Piece) -> None:
        weights, scale = piece
        self._put("data", rows, _by_input(weights.view(torch.int32), self.kernels.panel))
        self._put("scale", rows, scale)
        self._put("offset", rows, weights.sum(1, dtype=torch.int32) * abi.ZERO_QUANTUM)


class GroupedMatrix(PackedMatrix):
    """For c/grouped.h, whose panels are cut into strips of two vectors."""

    def __init__(
        self,
        kernels: Kernels,
        slabs: Slabs,
        shape: tuple[int, int],
        layout: GroupFormat,
        *,
        balance: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        super().__init__(kernels, slabs, shape)
        bits, symmetric = layout.bits, layout.symmetric
        whole_row = layout.group_size >= shape[1] and balance is None
        group = self.padded_inputs if whole_row else layout.group_size
        self._groups = -(-self.padded_inputs // group)
        self._take("data", self.padded_inputs * bits // 32, torch.int32)
        self._take("factors", self._groups * (1 if symmetric else 2), torch.float16)
        self._take("scale", 1, torch.float32)
        if balance is not None:
            self.keep("balance", balance)
        if order is not None:
            self.keep("order", torch.cat([order, torch.arange(shape[1], self.padded_inputs)]).int())
        self.struct.format, self.struct.bits = MatrixFormat.GROUPED, bits
        self.struct.group, self.struct.symmetric = group, symmetric

    def write(self, rows: slice, piece: Piece) -> None:
        codes, *others = piece[0], *(own.float() for own in piece[1:])
        if len(others) == 2:  # the middle code's value is smaller than the offset, so rounds better
            others[1] = others[1] + others[0] * 2 ** (self.struct.bits - 1)
        strip = 2 * self.kernels.lanes
        lanes = pad(codes, len(codes), self.padded_inputs).contiguous().view(torch.int32)
        steps = torch.unflatten(_by_input(lanes, strip).contiguous(), 1, (-1, _UNIT_STEPS))
        self._put("data", rows, _planes(steps, self.struct.bits))
        factors = torch.stack([pad(own, len(own), self._groups) for own in others], 2)
        factors = factors.flatten(1)
        exponent = torch.frexp(factors.abs().amax(1).clamp(min=1e-30)).exponent
        scale = torch.exp2(exponent.float() - _HALF_EXPONENT)
        self._put("factors", rows, _by_input(factors / scale[:, None], strip))
        self._put("scale", rows, scale)


def _by_input(rows: Tensor, outputs: int) -> Tensor:
    """[panel or strip of that many outputs, column, output]"""
    return torch.unflatten(rows, 0, (-1, outputs)).transpose(1, 2)


def _planes(steps: Tensor, bits: int) -> Tensor:
    """Packs [strip, unit, step, output], in which an element is four codes, for `load_codes`."""
    if bits == 8:
        return steps
    planes = steps.new_zeros(*steps.shape[:2], bits, steps.shape[3])
    below = 0
    for width in (width for width in (4, 2, 1) if bits & width):
        parts = steps if width == bits else steps >> below & 0x01010101 * (2**width - 1)
        for index in range(each := 8 // width):
            planes[:, :, below : below + width] |= parts[:, :, index::each] << index * width
        below += width
    return planes
