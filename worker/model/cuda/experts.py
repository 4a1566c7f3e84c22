"""A layer's experts on CUDA, with no wait for the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from blockq.worker.kernels.cuda import experts as kernels
from blockq.worker.kernels.cuda.layers import gate
from blockq.worker.model.cuda.weights import join, join_codes
from blockq.worker.model.describe.decoder import ExpertMlps, Stack
from blockq.worker.model.describe.read_decoder import describe_experts
from blockq.worker.model.fallback import CannotPack, compare
from blockq.worker.model.stock.stand_in import StandIn

_TOLERANCE = 0.1  # the plain experts may round their rows to FP8
_CHECKED_TOKENS = 5


class GroupedExperts(nn.Module):
    """It is called as transformers' experts are, and shares their weights."""

    def __init__(self, mlps: ExpertMlps) -> None:
        super().__init__()
        self.count, self._activation = len(mlps.down), mlps.activation
        self.width, self._inner = mlps.down[0].shape
        stacks = zip((mlps.gate, mlps.up, mlps.down), mlps.biases or (None,) * 3, strict=True)
        self._gate, self._up, self._down = (_matrices(*each) for each in stacks)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For each row, the weighted sum of its chosen experts."""
        rows = hidden_states.reshape(-1, self.width).contiguous()
        by_expert = kernels.sort_choices(top_k_index, self.count)
        both = rows.new_empty((top_k_index.numel(), 2 * self._inner))
        for matrices, half in zip((self._gate, self._up), both.chunk(2, 1), strict=True):
            kernels.multiply(rows, matrices, by_expert, half)
        own, results = self._activation, rows.new_empty((len(both), self.width))
        kernels.multiply(gate(both, own.kind, own.slope, own.limit), self._down, by_expert, results)
        weights = top_k_weights.to(rows.dtype).reshape(len(rows), 1, -1)
        return (weights @ results.view(len(rows), -1, self.width)).view(hidden_states.shape)


def _matrices(stack: Stack, bias: Tensor | None) -> kernels.Matrices:
    bias = None if bias is None else bias.contiguous()
    if isinstance(stack, Tensor):
        return kernels.Matrices(stack, bias)
    weights: Sequence[Any] = stack
    if not any(isinstance(weight, StandIn) for weight in weights):
        return kernels.Matrices(join(weights).unflatten(0, (len(weights), -1)), bias)
    matrices: list[Any] = [getattr(weight, "matrix", None) for weight in weights]
    if not (joined := join_codes(matrices)):
        raise CannotPack("its experts differ in their kind of quantization")
    order = None
    if any(own.order is not None for own in matrices):
        plain = torch.arange(joined.inputs, device=joined.codes.device)
        order = torch.stack([plain if own.order is None else own.order for own in matrices]).int()
    return kernels.Matrices(joined, bias, order)


def group_experts(module: Any) -> None:
    """In place, for the general path. Experts of an unknown kind stay as they are."""
    for parent in list(module.modules()):
        if mlps := describe_experts(getattr(parent, "experts", None)):
            grouped, generator = GroupedExperts(mlps), torch.Generator().manual_seed(0)
            rows = torch.randn(_CHECKED_TOKENS, grouped.width, generator=generator)
            best = torch.rand(_CHECKED_TOKENS, grouped.count, generator=generator).topk(2)
            like = module.device, module.dtype
            given = rows.to(*like), best.indices.to(module.device), best.values.to(*like)
            compare("its experts' kernel", grouped(*given), parent.experts(*given), _TOLERANCE)
            parent.experts = grouped
