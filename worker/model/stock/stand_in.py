"""Lets a stock model use weights that are not plain tensors: packed ones, or quantized ones."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from blockq.worker.kernels.grouped import GroupedWeight, Weight
from blockq.worker.kernels.matrix import piece_rows
from blockq.worker.model.source.checkpoint import release


class Matrix(Protocol):
    def multiply(self, rows: Tensor) -> Tensor: ...


class StoredMatrix:
    """Multiplies in float32, widening a piece at a time. It is slow, and serves as a reference."""

    def __init__(self, weight: Weight) -> None:
        self.weight = weight

    def multiply(self, rows: Tensor) -> Tensor:
        rows, step = rows.float(), piece_rows(self.weight.shape[1])
        product = rows.new_empty(*rows.shape[:-1], len(self.weight))
        for start in range(0, len(self.weight), step):
            product[..., start : start + step] = rows @ self._floats(start, start + step).T
        return product

    def look_up(self, ids: Tensor) -> Tensor:
        rows = [self._floats(row, row + 1) for row in ids.flatten().tolist()]
        return torch.cat(rows).view(*ids.shape, -1)

    def _floats(self, start: int, end: int) -> Tensor:
        if isinstance(self.weight, GroupedWeight):
            return self.weight.floats(start, end)
        rows = self.weight[start:end].float()
        release(self.weight[start:end])
        return rows


class StandIn(Tensor):
    """Stands where a weight stood, so that models can still ask for its shape and dtype."""

    matrix: Matrix

    @staticmethod
    def __new__(cls, matrix: Matrix, like: Tensor) -> "StandIn":
        weight = Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=like.device
        )
        weight.matrix = matrix
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear and len(args) == 3 and isinstance(args[1], cls):
            rows, weight, bias = args
            product = weight.matrix.multiply(rows)
            return (product if bias is None else product.add_(bias)).to(rows.dtype)
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.embedding:
                ids, weight = args[:2]
                return weight.matrix.look_up(ids).to(weight.dtype)
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Any other use of the weight is slow, but right."""
        args, kwargs = tree_map_only(cls, cls._unpack, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _unpack(self) -> Tensor:
        identity = torch.eye(self.shape[1], dtype=self.dtype, device=self.device)
        return self.matrix.multiply(identity).T.to(self.dtype).contiguous()


def stored_weight(weight: Tensor) -> Weight:
    """What a stand-in for a stored matrix stands for. Any other tensor is returned as it is."""
    matrix = weight.matrix if isinstance(weight, StandIn) else None
    return matrix.weight if isinstance(matrix, StoredMatrix) else weight
