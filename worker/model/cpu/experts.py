"""Packs a layer's experts, for the fused path or in place of a stock model's module."""

from typing import Any

import torch
from torch import Tensor, nn

from blockq.worker.kernels import abi
from blockq.worker.kernels.cpu import Kernels
from blockq.worker.kernels.grouped import Weight
from blockq.worker.kernels.matrix import address
from blockq.worker.kernels.packer import Packer, Quantize
from blockq.worker.model.describe.decoder import ExpertMlps
from blockq.worker.model.describe.parts import Activation
from blockq.worker.model.describe.read_decoder import describe_experts
from blockq.worker.model.source.checkpoint import discard, release


def activation_struct(activation: Activation) -> abi.ActivationStruct:
    kind = abi.ACTIVATIONS.index(activation.kind)
    return abi.ActivationStruct(kind, activation.slope, activation.limit)


class PackedExperts(nn.Module):
    """It is called as transformers' experts are."""

    def __init__(self, mlps: ExpertMlps, packer: Packer, quantize: Quantize) -> None:
        super().__init__()
        self._kernels = packer.kernels
        self._matrices = []
        self.each = (abi.MlpStruct * len(mlps.down))()
        activation = activation_struct(mlps.activation)
        for index in range(len(self.each)):
            gate, up, down = (_contiguous(own[index]) for own in (mlps.gate, mlps.up, mlps.down))
            biases = [own[index] for own in mlps.biases or ()]
            first = packer.pack_gated(gate, up, biases[:2], quantize=quantize)
            second = packer.pack([down], *biases[2:], quantize=quantize)
            self.each[index] = abi.MlpStruct(first.struct, second.struct, activation, True)
            self._matrices.append((first, second))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For each row, the weighted sum of its chosen experts."""
        chosen, width = top_k_index.shape[-1], self._matrices[0][0].inputs
        rows = hidden_states.float().contiguous()
        count = rows.numel() // width
        ids = top_k_index.int().reshape(count, chosen).contiguous()
        weights = top_k_weights.float().reshape(count, chosen).contiguous()
        out = torch.empty_like(rows)
        experts = abi.ExpertsStruct(each=self.each, count=len(self.each), chosen=chosen)
        self._kernels.run("mix_experts", experts, count, *map(address, (rows, ids, weights, out)))
        return out.to(hidden_states.dtype)


def _contiguous(weight: Weight) -> Weight:
    return weight.contiguous() if isinstance(weight, Tensor) else weight


def discard_experts(mlps: ExpertMlps) -> None:
    """transformers stacks experts as it loads them, so they are often copies and not mapped."""
    for stack in (mlps.gate, mlps.down):
        if isinstance(stack, Tensor):
            discard(stack)


def pack_experts(module: Any, kernels: Kernels, quantize: Quantize) -> None:
    """In place, one layer at a time. Experts of an unknown kind stay as they are."""
    packer = Packer(kernels, next(module.parameters()).dtype, release)
    for parent in list(module.modules()):
        if mlps := describe_experts(getattr(parent, "experts", None)):
            parent.experts = PackedExperts(mlps, packer, quantize)
            discard_experts(mlps)
