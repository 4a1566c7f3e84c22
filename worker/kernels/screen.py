"""A copy of the output layer in bytes, which rules out nearly all tokens of a greedy choice.

With x a row and w an output's weights, both rotated, and x' and w' as they are rounded,

    x·w - x'·w' = x·(w - w') + (x - x')·w'

By the Cauchy-Schwarz inequality, that is at most |x| |w - w'| + |x - x'| |w'|, and each value of
x - x' is at most half a quantum. c/head.h computes exactly whatever may be the largest within that.
"""

import math

import torch

from blockq.worker.kernels import abi, rounding
from blockq.worker.kernels.abi import ALIGN, MatrixFormat
from blockq.worker.kernels.cpu import Kernels, check
from blockq.worker.kernels.matrix import piece_rows
from blockq.worker.kernels.memory import Slabs
from blockq.worker.kernels.panels import Int8Matrix

_ROWS_FOR_A_PIECE = 32  # greedy rows, whose logits take about as long as making a piece
_TRIAL_ROWS = 1024
_MOST_EXACT_SHARE = 0.03  # of the panels. With more of them left over, the screen gains nothing


class Screen:
    """It is made a piece at a time as greedy rows come, so it delays neither a start nor a step."""

    def __init__(self, kernels: Kernels, head: abi.MatrixStruct) -> None:
        self._head = head
        self._balance = torch.ones(head.inputs, dtype=torch.float32)
        self._matrix = Int8Matrix(kernels, Slabs(), (head.outputs, head.inputs), self._balance)
        self._margins = torch.zeros(2, self._matrix.padded_outputs, dtype=torch.float32)
        self._struct = abi.ScreenStruct(
            self._matrix.struct, *(each.data_ptr() for each in self._margins)
        )
        self._made = self._waited = 0
        self._finite = True

    @staticmethod
    def suits(model: abi.ModelStruct) -> bool:
        """A quantized head is as fast already, and a cap can make unequal logits equal."""
        plain = model.head.format < MatrixFormat.INT8 and not model.head.bias
        return plain and model.logit_scale > 0 and not model.logit_cap

    @property
    def pays(self) -> bool:
        """Not for a model whose largest logits stand out too little."""
        rows, exact = self._struct.rows, self._struct.exact_panels * self._matrix.kernels.panel
        narrows = rows < _TRIAL_ROWS or exact <= _MOST_EXACT_SHARE * rows * self._head.outputs
        return self._finite and narrows

    def for_rows(self, count: int) -> abi.ScreenStruct | None:
        """For a step with that many greedy rows, once all pieces are made."""
        if self._made == self._matrix.padded_outputs:
            return self._struct
        self._waited += count
        if self._waited >= _ROWS_FOR_A_PIECE:
            self._waited = 0
            self._make_piece()
        return None

    @torch.inference_mode()
    def _make_piece(self) -> None:
        head, kernels = self._head, self._matrix.kernels
        end = min(self._made + piece_rows(head.inputs), self._matrix.padded_outputs)
        piece = slice(self._made, end)
        ids = torch.arange(self._made, end, dtype=torch.int32).clamp_(max=head.outputs - 1)
        weights = torch.empty(len(ids), head.inputs, dtype=torch.float32)
        check(kernels.library.look_up(head, ids.data_ptr(), len(ids), weights.data_ptr()))
        weights = rounding.spread(weights, self._balance)
        codes, scale = rounding.round_rows(weights.clone(), kernels.pairs_saturate)
        self._matrix.write(piece, (codes, scale))

        rounded = codes * scale[:, None]
        size, error = rounded.norm(dim=1), weights.sub_(rounded).norm(dim=1)
        # Several times what float32 can lose in the exact sum, the rotations and these lengths.
        slack = (head.inputs + 1024) * 2.0**-22
        by_length = (error + slack * (size + error) + 1e-15) * math.sqrt(ALIGN)  # as x is rotated
        by_quantum = size * (1 + slack) * math.sqrt(head.inputs) / 2
        self._margins[:, piece] = torch.stack([by_length, by_quantum])
        self._finite &= bool(by_length.isfinite().all())
        self._made = end
