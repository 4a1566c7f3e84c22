"""The ways from a step's plan to its logits: through a stock model, or a described decoder."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import embedding

from blockq.worker.model.cuda.branches import (
    AttentionBranch,
    DeltaBranch,
    ExpertsBranch,
    MlpBranch,
    StepContext,
    normed,
    product_of,
)
from blockq.worker.model.cuda.kv import Plan, TritonKV
from blockq.worker.model.describe.decoder import Attention, Decoder, DecoderLayer, Rotary
from blockq.worker.model.describe.parts import Norm
from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.kv import LayerShape
from blockq.worker.model.stock.adapters import choosing, low_ranks_of
from blockq.worker.model.stock.packing import run_packed


class CudaModel(Protocol):
    shapes: Sequence[LayerShape]  # what a page of its KV holds
    state_floats: int  # of one sequence, in its recurrent layers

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


class _FusedLayer:
    """What a branch adds is passed on as `change`, so that the next norm's kernel can add it."""

    def __init__(self, layer: DecoderLayer, branch_scale: float, state_start: int) -> None:
        self._layer, self._branch_scale, own = layer, branch_scale, layer.mixer.body
        self._mixer = (
            AttentionBranch(own) if isinstance(own, Attention) else DeltaBranch(own, state_start)
        )
        self.state_end = self._mixer.end if isinstance(self._mixer, DeltaBranch) else state_start
        self._mlp = MlpBranch(layer.mlp.body) if layer.mlp else None
        self._experts = ExpertsBranch(layer.experts.body) if layer.experts else None
        self._token_mlp = MlpBranch(layer.token_mlp.body) if layer.token_mlp else None

    def __call__(
        self,
        residual: Tensor,
        change: Tensor | None,
        step: StepContext,
        token_inputs: Tensor | None,
    ) -> Tensor | None:
        layer = self._layer
        mixed = self._mixer(normed(residual, layer.mixer.before, change), step)
        mixed = self._finish(mixed, layer.mixer.after)
        change = self._feed_forward(residual, None if layer.parallel else mixed, step.plan)
        if layer.parallel:
            change += mixed
        if self._token_mlp and layer.token_mlp:
            result = self._token_mlp(normed(residual, layer.token_mlp.before, change), token_inputs)
            change = self._finish(result, layer.token_mlp.after)
        if layer.scale == 1:
            return change
        residual.add_(change).mul_(layer.scale)
        return None

    def _feed_forward(self, residual: Tensor, change: Tensor | None, plan: Plan) -> Tensor:
        mlp, experts, parts = self._layer.mlp, self._layer.experts, []
        if self._mlp and mlp:
            parts.append(self._finish(self._mlp(normed(residual, mlp.before, change)), mlp.after))
        if self._experts and experts:
            rows = normed(residual, experts.before, None if parts else change)
            parts.append(self._finish(self._experts(rows, residual, plan), experts.after))
        return normed(parts[0], self._layer.sum_norm, *parts[1:])

    def _finish(self, change: Tensor, norm: Norm | None) -> Tensor:
        change = normed(change, norm)
        return change if self._branch_scale == 1 else change.mul_(self._branch_scale)


class FusedModel:
    """Merged products, with small kernels between them. Raises CannotPack for a part they lack."""

    def __init__(self, decoder: Decoder) -> None:
        if low_ranks_of(decoder.head):  # it runs outside the graph, where no plan is at hand
            raise CannotPack("an adapter changes its output layer")
        self._decoder, self._head = decoder, product_of(decoder.head)
        self.shapes: Sequence[LayerShape] = decoder.caches
        self.state_floats = 0
        self._layers = []
        for layer in decoder.layers:
            self._layers.append(_FusedLayer(layer, decoder.branch_scale, self.state_floats))
            self.state_floats = self._layers[-1].state_end
        self._rotaries, inputs = decoder.rotaries, decoder.token_inputs
        self._project_inputs = product_of(inputs.projection) if inputs else None

    def body(self, kv: TritonKV, plan: Plan) -> Tensor:
        decoder = self._decoder
        step = StepContext(kv, plan, {own: _turns(own, plan.positions) for own in self._rotaries})
        residual, change = embedding(plan.tokens, decoder.embedding.weight), None
        if decoder.embedding_scale != 1:
            residual *= decoder.embedding_scale
        with choosing(plan.adapters):
            inputs = self._token_inputs(residual, plan.tokens)
            for layer, own in zip(self._layers, inputs, strict=True):
                change = layer(residual, change, step, own)
        return normed(residual, decoder.norm, change).index_select(0, plan.rows)

    def head(self, rows: Tensor) -> Tensor:
        logits, scale, cap = self._head(rows), self._decoder.logit_scale, self._decoder.logit_cap
        if scale != 1:
            logits *= scale
        return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits

    def _token_inputs(self, embedded: Tensor, tokens: Tensor) -> list[Tensor | None]:
        """For each layer."""
        if not (self._project_inputs and (own := self._decoder.token_inputs)):
            return [None] * len(self._layers)
        parts = normed(self._project_inputs(embedded).view(-1, len(own.norm.weight)), own.norm)
        parts = parts.view(len(tokens), -1)
        parts.add_(embedding(tokens, own.table.weight), alpha=own.table_scale)
        return list(parts.chunk(len(self._layers), 1))


def _turns(rotary: Rotary, positions: Tensor) -> Tensor:
    angles = positions[:, None] * rotary.frequencies
    turns = torch.cat([angles.cos(), angles.sin()], 1)
    return turns if rotary.scale == 1 else turns.mul_(rotary.scale)
