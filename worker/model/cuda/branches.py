"""The branches of a described layer on CUDA. Each takes normed rows, and gives what it adds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from blockq.worker.kernels.cuda import delta
from blockq.worker.kernels.cuda.layers import HeadNorms, add_norm, gate, rotate_write
from blockq.worker.model.cuda.experts import GroupedExperts
from blockq.worker.model.cuda.kv import Plan, TritonKV
from blockq.worker.model.cuda.weights import Product, merged
from blockq.worker.model.describe.decoder import Attention, DeltaRule, Experts, Rotary
from blockq.worker.model.describe.parts import Mlp, Norm
from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.stock.adapters import LowRanks


class StepContext(NamedTuple):
    """What all layers of one step share."""

    kv: TritonKV
    plan: Plan
    turns: dict[Rotary, Tensor]  # each token's cosines, then its sines


def normed(rows: Tensor, norm: Norm | None, change: Tensor | None = None) -> Tensor:
    """`change` is first added to `rows`, in place."""
    if norm is None:
        return rows if change is None else rows.add_(change)
    return add_norm(rows, change, norm.weight, norm.epsilon, norm.bias, centered=norm.centered)


def product_of(*linears: Any) -> Product:
    product, low_ranks = merged(*linears), LowRanks.joined(linears)
    return (lambda rows: low_ranks(rows, product(rows))) if low_ranks else product


class AttentionBranch:
    def __init__(self, own: Attention) -> None:
        self._own = own
        self._qkv, self._output = product_of(*own.projections), product_of(own.output)
        norms = own.query_norm, own.key_norm, own.value_norm
        present = [norm for norm in norms if norm]
        if any(norm.centered or len(norm.weight) != own.shape.key_size for norm in present):
            raise CannotPack("the norms of its heads are of an unusual kind")
        weights: Any = (norm and norm.weight for norm in norms)
        self._norms = HeadNorms(present[0].epsilon if present else 0.0, *weights)

    def __call__(self, rows: Tensor, step: StepContext) -> Tensor:
        own, (kv, plan, turns) = self._own, step
        query, gates = rotate_write(
            self._qkv(rows),
            own.shape.heads,
            turns[own.rotary] if own.rotary else None,
            self._norms,
            kv.layers[own.cache],
            plan.slots,
            gated=own.gated,
            writes=own.writes,
            values_are_keys=own.values_are_keys,
        )
        attended = kv.attend_written(plan, own.cache, query, own.options)
        if gates is not None:
            attended *= gates.sigmoid()
        return self._output(attended.flatten(1))


class DeltaBranch:
    """Its part of a state starts at `first`: the last inputs of the convolution, then the heads."""

    def __init__(self, own: DeltaRule, first: int) -> None:
        self._own, self._taps = own, own.taps.contiguous()
        self._input, self._controls = product_of(*own.projections), product_of(*own.controls)
        self._output = product_of(own.output)
        self._heads = own.value_heads, own.key_size, own.value_size
        middle = first + own.taps[:, 1:].numel()
        self.end = middle + own.value_heads * own.key_size * own.value_size
        self._parts = slice(first, middle), slice(middle, self.end)

    def __call__(self, rows: Tensor, step: StepContext) -> Tensor:
        own, runs, projected = self._own, step.plan.runs, self._input(rows)
        past, heads = (step.kv.states[:, part] for part in self._parts)
        qkv = delta.convolve(projected, self._taps, past, runs)
        controls = self._controls(rows), own.rates, own.time_bias
        mixed = delta.delta_rule(qkv, *controls, heads.unflatten(1, self._heads), runs)
        mixed = normed(mixed.flatten(0, 1), own.norm).view(len(rows), -1)
        return self._output(mixed.mul_(functional.silu(projected[:, len(self._taps) :])))


class MlpBranch:
    def __init__(self, own: Mlp) -> None:
        self._own, self._up, self._down = own, product_of(*own.up), product_of(own.down)
        self._weigher = own.weigher and product_of(own.weigher)

    def __call__(self, rows: Tensor, factors: Tensor | None = None) -> Tensor:
        """`factors` stand in for the partner of a gate that has none."""
        inner, activation = self._up(rows), self._own.activation
        if self._own.gated:
            inner = gate(inner, activation.kind, activation.slope, activation.limit)
        else:
            inner = activation(inner)
        result = self._down(inner if factors is None else inner.mul_(factors))
        return result.mul_(self._weigher(rows).sigmoid_()) if self._weigher else result


class ExpertsBranch:
    def __init__(self, own: Experts) -> None:
        self._own, self._router, self._mlps = own, product_of(own.router), GroupedExperts(own.mlps)

    def __call__(self, rows: Tensor, residual: Tensor, plan: Plan) -> Tensor:
        own = self._own
        scores = self._router(normed(residual, own.router_norm) if own.router_norm else rows)
        weights, chosen = scores.softmax(1, dtype=torch.float32).topk(own.chosen)
        if own.normalized:
            weights /= weights.sum(1, keepdim=True)
        if own.scales is not None:
            weights *= own.scales[chosen]
        chosen.masked_fill_(plan.slots[:, None] < 0, self._mlps.count)  # padding reads no expert
        result: Tensor = self._mlps(rows, chosen, weights)
        return result
