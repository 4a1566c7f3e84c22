"""The way from a step's plan to its logits, and that way for any stock model."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from blockq.worker.model.cuda.kv import Plan, TritonKV
from blockq.worker.model.kv import LayerShape
from blockq.worker.model.stock.packing import run_packed


class CudaModel(Protocol):
    @property
    def shapes(self) -> Sequence[LayerShape]:
        """What a page of its KV holds."""

    @property
    def state_floats(self) -> int:
        """Of one sequence, in its recurrent layers."""

    def body(self, kv: TritonKV, plan: Plan) -> Tensor:
        """A row for each of `plan.rows`. This is what a graph holds, so it runs on padding too."""

    def head(self, rows: Tensor) -> Tensor:
        """The logits of some of those rows."""


class StockModel:
    state_floats = 0

    def __init__(self, module: Any, shapes: Sequence[LayerShape]) -> None:
        self._module, self.shapes = module, shapes

    def body(self, kv: TritonKV, plan: Plan) -> Tensor:
        indices = plan.tokens.long(), plan.positions.long(), plan.rows.long()
        logits: Tensor = run_packed(self._module, *indices, partial(kv.attend, plan), plan.adapters)
        return logits

    def head(self, rows: Tensor) -> Tensor:
        return rows
