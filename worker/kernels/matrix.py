"""A matrix of weights as the C kernels take it. packer.py makes them."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from blockq.worker.kernels import abi
from blockq.worker.kernels.abi import ALIGN, MatrixFormat
from blockq.worker.kernels.cpu import Kernels, check
from blockq.worker.kernels.memory import Slabs, round_up

Piece = tuple[Tensor, ...]  # some rows of a matrix: their weights, then any scales and offsets

_PIECE = 1 << 20  # weights handled at a time, which bounds the memory that packing takes


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def pad(tensor: Tensor, *shape: int, value: float = 0) -> Tensor:
    """With that value at the end of each dimension."""
    widths = [n for have, want in zip(tensor.shape, shape, strict=True) for n in (want - have, 0)]
    return functional.pad(tensor, widths[::-1], value=value) if any(widths) else tensor


def piece_rows(inputs: int) -> int:
    """How many rows of that width to handle at a time."""
    return round_up(_PIECE // inputs + 1, ALIGN)


class PackedMatrix(ABC):
    """It starts empty. Each format of panels.py says how rows are written into it."""

    def __init__(self, kernels: Kernels, slabs: Slabs, shape: tuple[int, int]) -> None:
        self.kernels, self._slabs = kernels, slabs
        self.outputs, self.inputs = shape
        self.padded_outputs = round_up(self.outputs, kernels.panel)
        self.padded_inputs = round_up(self.inputs, ALIGN)
        self.struct = abi.MatrixStruct(outputs=self.outputs, inputs=self.padded_inputs)
        self.tensors: dict[str, Tensor] = {}  # by the field of `struct` that points into each

    @abstractmethod
    def write(self, rows: slice, piece: Piece) -> None:
        """`rows` are whole panels."""

    def keep(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor
        setattr(self.struct, name, tensor.data_ptr())

    def _take(self, name: str, width: int, dtype: torch.dtype) -> None:
        self.keep(name, self._slabs.take(self.padded_outputs * width, dtype).view(-1, width))

    def _put(self, name: str, rows: slice, arranged: Tensor) -> None:
        place = self.tensors[name][rows].view(arranged.shape)
        if arranged.shape[-1] == 2:  # torch would run its innermost loop over these, 5 times slower
            place[..., 0], place[..., 1] = arranged.unbind(-1)
        else:
            place.copy_(arranged)

    def multiply(self, rows: Tensor) -> Tensor:
        """`rows @ weight.T + bias`, in float32."""
        if rows.shape[-1] != self.inputs:
            raise ValueError(f"rows of {rows.shape[-1]} do not fit {self.inputs} inputs")
        rows = rows.float().contiguous()
        out = rows.new_empty(*rows.shape[:-1], self.outputs)
        count = rows.numel() // self.inputs
        self.kernels.run("linear", self.struct, rows.data_ptr(), count, self.inputs, out.data_ptr())
        return out

    def look_up(self, ids: Tensor) -> Tensor:
        """`weight[ids]`, in float32."""
        if self.struct.format == MatrixFormat.INT8 or self.struct.order:
            raise TypeError("a matrix of this format cannot serve as an embedding")
        ids = ids.int().contiguous()
        out = torch.empty(*ids.shape, self.padded_inputs, dtype=torch.float32)
        check(
            self.kernels.library.look_up(self.struct, ids.data_ptr(), ids.numel(), out.data_ptr())
        )
        return out[..., : self.inputs].contiguous()
