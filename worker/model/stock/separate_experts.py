"""Experts as linear layers of their own. Unlike transformers' stacks, these can be quantized."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from blockq.worker.kernels.grouped import Weight
from blockq.worker.model.describe.decoder import ExpertMlps, Stack
from blockq.worker.model.stock.stand_in import StandIn, StoredMatrix, stored_weight


class SeparateExperts(nn.Module):
    """It is called as transformers' experts are, and goes through them one by one."""

    def __init__(self, mlps: ExpertMlps, dtype: torch.dtype) -> None:
        super().__init__()
        self._activation = mlps.activation
        stacks = zip((mlps.gate, mlps.up, mlps.down), mlps.biases or (None,) * 3, strict=True)
        self.gate, self.up, self.down = (_linears(*stack, dtype) for stack in stacks)

    def describe(self) -> ExpertMlps:
        stacks: Any = self.gate, self.up, self.down
        gate, up, down = ([stored_weight(own.weight) for own in stack] for stack in stacks)
        biases: Any = None
        if self.down[0].bias is not None:
            biases = tuple(torch.stack([own.bias for own in stack]) for stack in stacks)
        return ExpertMlps(gate, up, down, self._activation, biases)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            rows, choices = torch.where(top_k_index == expert)
            own = hidden_states[rows]
            inner = self._activation(self.gate[expert](own), self.up[expert](own))
            result = self.down[expert](inner) * top_k_weights[rows, choices, None]
            total.index_add_(0, rows, result.to(total.dtype))
        return total


def _linears(stack: Stack, biases: Tensor | None, dtype: torch.dtype) -> nn.ModuleList:
    weights: Sequence[Weight] = list(stack)
    linears = nn.ModuleList()
    for index, weight in enumerate(weights):
        linear: Any = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        like = torch.zeros((), dtype=dtype).expand(weight.shape)
        linear._parameters["weight"] = StandIn(StoredMatrix(weight), like)
        if biases is not None:
            linear.bias = nn.Parameter(biases[index].contiguous(), requires_grad=False)
        linears.append(linear)
    return linears
