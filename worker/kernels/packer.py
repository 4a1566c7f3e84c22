"""Packs weights for the C kernels.

A matrix is cut into panels of `kernels.panel` outputs. A panel holds, for one input after
another, the weights of all its outputs, so a product reads it once from start to end.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from blockq.worker.kernels import rounding
from blockq.worker.kernels.abi import ALIGN
from blockq.worker.kernels.cpu import Kernels
from blockq.worker.kernels.grouped import GroupedWeight, GroupFormat, Weight, common_layout
from blockq.worker.kernels.matrix import PackedMatrix, Piece, pad, piece_rows
from blockq.worker.kernels.memory import Slabs, round_up
from blockq.worker.kernels.panels import FloatMatrix, GroupedMatrix, Int8Matrix

# `grouped8` is slower than `int8` and more precise, and its rows can be looked up.
Quantize = Literal["none", "int8", "int4", "grouped8"]

_GROUPED_BITS = {"int4": 4, "grouped8": 8}


def vocabulary_format(quantize: Quantize) -> Quantize:
    """For the embedding and the output layer, whose errors reach the logits undiminished."""
    return "none" if quantize == "none" else "grouped8"


def in_turns(lanes: int, *pair: Tensor) -> Tensor:
    """The rows of a gate and of its partner, a vector of each at a time."""
    padded = (_pad_rows(part, round_up(len(part), ALIGN)) for part in pair)
    return torch.stack([part.unflatten(0, (-1, lanes)) for part in padded], 1).flatten(0, 2)


class Packer:
    """Packs a model's matrices. `release` is told of each piece of a source once it was read.

    `quantize` applies to weights that are floats. Those that are quantized stay as they are.
    """

    def __init__(
        self,
        kernels: Kernels,
        dtype: torch.dtype,
        release: Callable[[Tensor], None] = lambda _: None,
    ) -> None:
        self.kernels = kernels
        self._dtype = dtype
        self._release = release
        self._slabs = Slabs()

    def pack(
        self, weights: Sequence[Weight], bias: Tensor | None = None, *, quantize: Quantize = "none"
    ) -> PackedMatrix:
        """One matrix with the outputs of all `weights` in turn."""
        matrix, sources = self._prepare(weights, sum(map(len, weights)), quantize)
        return self._fill(matrix, (piece for source in sources for piece in source), bias)

    def pack_gated(
        self,
        gate: Weight,
        up: Weight,
        biases: Sequence[Tensor] = (),
        *,
        quantize: Quantize = "none",
    ) -> PackedMatrix:
        """One matrix in which a vector of `gate`'s outputs and one of `up`'s take turns."""
        interleave = partial(in_turns, self.kernels.lanes)
        matrix, sources = self._prepare([gate, up], 2 * round_up(len(gate), ALIGN), quantize)
        pieces = (tuple(map(interleave, *pair)) for pair in zip(*sources, strict=True))
        return self._fill(matrix, pieces, interleave(*biases) if biases else None)

    def _prepare(
        self, weights: Sequence[Weight], outputs: int, quantize: Quantize
    ) -> tuple[PackedMatrix, list[Iterator[Piece]]]:
        """An empty matrix, and each weight in the pieces that it takes."""
        frame = (self.kernels, self._slabs, (outputs, weights[0].shape[1]))
        grouped = [own for own in weights if isinstance(own, GroupedWeight)]
        if len(grouped) == len(weights) and (layout := _packable(grouped)):
            matrix = GroupedMatrix(*frame, layout, order=grouped[0].order)
            return matrix, [_read_groups(own, layout) for own in grouped]
        floats = [own if isinstance(own, Tensor) else own.floats() for own in weights]
        if quantize == "none":
            sources = [((rows,) for rows in self._read(own)) for own in floats]
            return FloatMatrix(*frame, self._storage(floats)), list(sources)
        inputs = round_up(floats[0].shape[1], ALIGN)
        balance = pad(rounding.balance_of(floats), inputs, value=1)

        def rounded(weight: Tensor) -> Iterator[Piece]:
            for piece in self._read(weight):
                rows = rounding.spread(pad(piece, len(piece), inputs), balance)
                if quantize == "int8":
                    yield rounding.round_rows(rows, self.kernels.pairs_saturate)
                else:
                    yield rounding.round_groups(rows, _GROUPED_BITS[quantize]).tensors()

        if quantize == "int8":
            return Int8Matrix(*frame, balance), list(map(rounded, floats))
        layout = GroupFormat(_GROUPED_BITS[quantize], rounding.GROUP_SIZE, symmetric=True)
        return GroupedMatrix(*frame, layout, balance=balance), list(map(rounded, floats))

    def _read(self, weight: Tensor) -> Iterator[Tensor]:
        for piece in weight.split(piece_rows(weight.shape[1])):
            yield piece
            self._release(piece)

    def _storage(self, weights: Sequence[Tensor]) -> torch.dtype:
        """16 bits wherever that loses nothing, or no more than the model's dtype does."""
        if self.kernels.operand == torch.bfloat16:
            return torch.bfloat16
        for dtype in (weights[0].dtype, torch.bfloat16, torch.float16):
            if dtype.itemsize == 2 and all(
                weight.dtype == dtype
                or all(
                    torch.equal(piece.to(dtype).to(piece), piece) for piece in self._read(weight)
                )
                for weight in weights
            ):
                return dtype
        return self._dtype

    def _fill(
        self, matrix: PackedMatrix, pieces: Iterable[Piece], bias: Tensor | None
    ) -> PackedMatrix:
        start = 0
        for piece in _whole_panels(pieces, self.kernels.panel):
            matrix.write(slice(start, start := start + len(piece[0])), piece)
        if bias is not None:
            matrix.keep("bias", pad(bias.float(), matrix.padded_outputs).clone())
        return matrix


def _packable(weights: Sequence[GroupedWeight]) -> GroupFormat | None:
    """The kernels take groups of 16 with codes of 2, 3 and 6 bits, as GGUF has them."""
    layout = common_layout(weights)
    if layout is None or layout.bits < 4 or layout.group_size != 16 or weights[0].shape[1] <= 16:
        return layout
    return replace(layout, bits=6) if layout.bits <= 6 else None


def _read_groups(weight: GroupedWeight, layout: GroupFormat) -> Iterator[Piece]:
    step = piece_rows(weight.shape[1])
    for start in range(0, len(weight), step):
        yield weight.read_as(layout, start, start + step).tensors()


def _pad_rows(tensor: Tensor, rows: int) -> Tensor:
    return pad(tensor, rows, *tensor.shape[1:])


def _whole_panels(pieces: Iterable[Piece], panel: int) -> Iterator[Piece]:
    rest: Piece = ()
    for piece in pieces:
        joined = tuple(map(torch.cat, zip(rest, piece, strict=True))) if rest else piece
        whole = len(joined[0]) // panel * panel
        rest = tuple(part[whole:].clone() for part in joined) if whole < len(joined[0]) else ()
        if whole:
            yield tuple(part[:whole] for part in joined)
    if rest:
        yield tuple(_pad_rows(part, panel) for part in rest)
