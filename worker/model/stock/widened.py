"""Runs a stored model in float32 without ever holding its weights so. It is slow, but exact."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from blockq.worker.model.stock import private
from blockq.worker.model.stock.stand_in import StoredMatrix, stored_weight

_NARROW = (torch.bfloat16, torch.float16)


class _InFloat32(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear:
            product = StoredMatrix(stored_weight(args[1])).multiply(args[0])
            bias = args[2] if len(args) > 2 else None
            return product if bias is None else product.add_(bias)
        if func in (Tensor.to, Tensor.matmul, torch.conv1d, functional.layer_norm):
            args = [_widen(own) for own in args]
            kwargs = {name: _widen(own) for name, own in (kwargs or {}).items()}
        result = func(*args, **(kwargs or {}))
        return result.float() if func is functional.embedding else result


def _widen(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.float() if argument.dtype in _NARROW else argument
    return torch.float32 if argument in _NARROW else argument


@contextmanager
def in_float32(module: Any) -> Iterator[None]:
    """The module is as before once this ends."""
    # These were rounded to the dtype in which the model was loaded.
    scales = {
        own: own.embed_scale for own in module.modules() if hasattr(own, "scalar_embed_scale")
    }
    try:
        for embedding in scales:
            embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale)
        with private.using_experts(module, "eager"), _InFloat32():  # one expert at a time
            yield
    finally:
        for embedding, scale in scales.items():
            embedding.embed_scale = scale
