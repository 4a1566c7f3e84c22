"""Gives the linear layers of a stock model packed weights."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from blockq.worker.kernels.cpu import Kernels
from blockq.worker.kernels.heap import trim_heap
from blockq.worker.kernels.packer import Packer, Quantize, vocabulary_format
from blockq.worker.model.source.checkpoint import release
from blockq.worker.model.stock.adapters import low_ranks_of
from blockq.worker.model.stock.stand_in import Matrix, StandIn, stored_weight


class _OneDnnMatrix:
    """For an install without the C kernels, and for AMX."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)

    def multiply(self, rows: Tensor) -> Tensor:
        if not rows.numel():
            return rows.new_empty(*rows.shape[:-1], len(self._weight))
        product: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows.contiguous(), self._weight, None, "none", [], ""
        )
        return product

    @classmethod
    def works(cls, dtype: torch.dtype) -> bool:
        """These operations are private to torch, and not every CPU has them for every dtype."""
        weight = torch.arange(12, dtype=dtype).view(3, 4)
        try:
            return torch.equal(cls(weight).multiply(torch.eye(4, dtype=dtype)), weight.T)
        except (AttributeError, RuntimeError):
            return False


def pack_linears(module: Any, kernels: Kernels | None, quantize: Quantize) -> None:
    """One weight at a time, and in place, so that memory never holds two copies of the model."""
    _replace_conv1d(module)
    packer = kernels and Packer(kernels, next(module.parameters()).dtype, release)
    for users in _users_of_each_weight(module):
        weight: Tensor = users[0].weight
        source = stored_weight(weight)
        embeds = any(isinstance(user, nn.Embedding) for user in users)
        if source is weight and all(isinstance(user, nn.Embedding) for user in users):
            continue  # it stays in its file, and only the rows that are used become resident
        matrix: Matrix
        if packer:
            of_vocabulary = embeds or module.get_output_embeddings() in users
            wish = vocabulary_format(quantize) if of_vocabulary else quantize
            matrix = packer.pack([source], quantize=wish)
        elif not isinstance(weight, StandIn) and not embeds and _OneDnnMatrix.works(weight.dtype):
            matrix = _OneDnnMatrix(weight)
        else:
            continue
        if not isinstance(weight, StandIn):
            release(weight)
        packed = StandIn(matrix, weight)
        for user in users:
            user._parameters["weight"] = packed
        del weight, source
        trim_heap()


def _users_of_each_weight(module: nn.Module) -> list[list[Any]]:
    """Linear layers and embeddings whose weight is not packed yet."""
    users: dict[int, list[Any]] = {}
    for owner in module.modules():
        if type(owner) is nn.Linear or isinstance(owner, nn.Embedding):
            weight = owner.weight
            if type(weight) is nn.Parameter or stored_weight(weight) is not weight:
                users.setdefault(id(weight), []).append(owner)
    return list(users.values())


def _replace_conv1d(module: nn.Module) -> None:
    """GPT-2's layers are linear ones with the weight transposed."""
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Conv1D):
                linear = nn.Linear(child.nx, child.nf, device="meta")
                linear.weight = nn.Parameter(child.weight.T, requires_grad=False)
                linear.bias = child.bias
                if low_ranks := low_ranks_of(child):
                    low_ranks.attach(linear)
                setattr(parent, name, linear)
