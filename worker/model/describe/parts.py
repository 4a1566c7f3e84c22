"""What decoders and encoders both consist of.

Matrices are the model's own modules, so a description copies none, and an adapter finds its
target by identity. Where several stand in a tuple, their outputs lie end to end.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

Linear = Any  # a module with a `weight` of [outputs, inputs], and perhaps a `bias`


@dataclass(frozen=True, slots=True, eq=False)
class Norm:
    """`x / sqrt(mean(x²) + epsilon) * weight + bias`"""

    weight: Tensor  # float32, with any constant of the family, such as Gemma's 1, folded in
    epsilon: float
    bias: Tensor | None = None
    centered: bool = False  # the mean is taken from x first


@dataclass(frozen=True, slots=True)
class Activation:
    kind: Literal["silu", "gelu", "gelu_tanh", "clamped"]  # only encoders have the exact GELU
    slope: float = 0.0
    limit: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        """In plain torch. `up` is the gate's partner, if it has one."""
        if self.kind == "clamped":
            assert up is not None
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
            return gate * torch.sigmoid(gate * self.slope) * (up + 1)
        approximate = "tanh" if self.kind == "gelu_tanh" else "none"
        result = silu(gate) if self.kind == "silu" else gelu(gate, approximate=approximate)
        return result if up is None else result * up


@dataclass(frozen=True, slots=True, eq=False)
class Mlp:
    up: tuple[Linear, ...]  # if `gated`, the first half of the outputs is the gate
    down: Linear
    activation: Activation
    gated: bool = True
    weigher: Linear | None = None  # the sigmoid of its one output scales the result


def read_norm(module: Any, offset: float = 0.0) -> Norm:
    """`offset` is added to its weights."""
    weight = module.weight.detach().float() + offset
    if not isinstance(module, nn.LayerNorm):
        return Norm(weight, epsilon_of(module))
    bias = None if module.bias is None else module.bias.detach().float()
    return Norm(weight, module.eps, bias, centered=True)


def epsilon_of(norm: Any) -> float:
    stated = getattr(norm, "variance_epsilon", None)
    return float(norm.eps if stated is None else stated)
