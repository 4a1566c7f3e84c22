"""A copy of the output layer in bytes, which rules out nearly all tokens of a greedy choice.

c/screen.h makes it and bounds its error, and c/head.h computes exactly whatever is left.
"""

import torch

from blockq.worker.kernels import abi
from blockq.worker.kernels.abi import MatrixFormat
from blockq.worker.kernels.cpu import Kernels
from blockq.worker.kernels.matrix import address
from blockq.worker.kernels.memory import Slabs
from blockq.worker.kernels.panels import Int8Matrix

_WORTH_MAKING = 64  # greedy rows, whose logits take about as long as that does
_TRIAL_ROWS = 1024
_MOST_EXACT_SHARE = 0.03  # of the panels. With more of them left over, the screen gains nothing
_MOST_MEMORY_SHARE = 0.5  # of what the model and its KV leave


class Screen:
    """Made once greedy rows have come, so other work pays for it with neither time nor memory."""

    def __init__(self, kernels: Kernels, head: abi.MatrixStruct) -> None:
        self._kernels, self._head = kernels, head
        self._struct: abi.ScreenStruct | None = None
        self._waited = 0
        self._usable = True

    @staticmethod
    def suits(kernels: Kernels, model: abi.ModelStruct, spare_bytes: int) -> bool:
        """Memory is asked about ahead: a container that lacks it kills, and does not refuse."""
        head = model.head
        faster = kernels.level != "portable" and head.format < MatrixFormat.INT8
        # The bound knows of no bias, and a cap can make unequal logits equal.
        bounded = not head.bias and model.logit_scale > 0 and not model.logit_cap
        fits = head.outputs * head.inputs <= _MOST_MEMORY_SHARE * spare_bytes
        return bool(faster and bounded and fits)

    @property
    def pays(self) -> bool:
        """Not for a model whose largest logits stand out too little."""
        if self._struct is None or self._struct.rows < _TRIAL_ROWS:
            return self._usable
        share = self._struct.exact_panels * self._kernels.panel / self._head.outputs
        return bool(share <= _MOST_EXACT_SHARE * self._struct.rows)

    def for_rows(self, count: int) -> abi.ScreenStruct | None:
        """For a step with that many greedy rows."""
        self._waited += count
        if self._struct is None and self._waited >= _WORTH_MAKING:
            try:
                self._make()
            except MemoryError:  # the step can do without
                self._usable = False
        return self._struct if self._usable else None

    def _make(self) -> None:
        head = self._head
        balance = torch.ones(head.inputs, dtype=torch.float32)
        self._matrix = Int8Matrix(self._kernels, Slabs(), (head.outputs, head.inputs), balance)
        self._margins = torch.empty(2, self._matrix.padded_outputs, dtype=torch.float32)
        self._struct = abi.ScreenStruct(self._matrix.struct, *map(address, self._margins))
        self._kernels.library.make_screen(torch.get_num_threads(), head, self._struct)
        self._usable = bool(self._margins.isfinite().all())
