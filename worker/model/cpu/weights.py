"""Packs a decoder into the structures that the C kernels take."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from blockq.worker.kernels import abi
from blockq.worker.kernels.cpu import Kernels
from blockq.worker.kernels.grouped import GroupedWeight, Weight, same_format
from blockq.worker.kernels.heap import trim_heap
from blockq.worker.kernels.low_rank import PackedLowRanks
from blockq.worker.kernels.matrix import pad
from blockq.worker.kernels.packer import Quantize, vocabulary_format
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.cpu.experts import PackedExperts, activation_struct
from blockq.worker.model.cpu.parts import PackedParts, bias_of
from blockq.worker.model.describe.decoder import (
    Attention,
    Decoder,
    DecoderLayer,
    DeltaRule,
    ExpertMlps,
    Experts,
)
from blockq.worker.model.describe.parts import Linear, Mlp, Norm
from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.stock.adapters import low_ranks_of
from blockq.worker.model.stock.stand_in import StoredMatrix, stored_weight


class FusedWeights:
    """A decoder's weights, packed. The structures point into tensors that this object keeps.

    `packed` is told of each layer's experts once they are no longer needed. `adapted` has all
    layers of the model that one of its adapters changes.
    """

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        dtype: torch.dtype,
        quantize: Quantize,
        packed: Callable[[ExpertMlps], None] = lambda _: None,
        adapted: Iterable[Linear] = (),
        adapter_count: int = 0,
    ) -> None:
        self.kernels, self.shapes = kernels, decoder.caches
        self._parts = PackedParts(kernels, dtype)
        self._quantize, self._packed = quantize, packed
        self._kept: list[PackedExperts] = []
        self._adapter_count, self._to_adapt = adapter_count, set(adapted)
        self._low_ranks: list[PackedLowRanks] = []
        self._state_floats = 0
        self._rotaries = rotaries = decoder.rotaries
        self.attentions: dict[int, tuple[int, AttentionOptions]] = {}  # by layer, with the cache
        self.layers = [self._layer(*each) for each in enumerate(decoder.layers)]
        embedding = self._matrix([decoder.embedding], vocabulary_format(quantize))
        if decoder.head.weight is decoder.embedding.weight and bias_of(decoder.head) is None:
            head = self._adapt(abi.MatrixStruct.from_buffer_copy(embedding), [decoder.head])
        else:
            head = self._matrix([decoder.head], vocabulary_format(quantize))
        frequencies = torch.cat([torch.empty(0), *(own.frequencies for own in rotaries)])
        scales = [own.scale for own in rotaries for _ in own.frequencies]
        self.model = abi.ModelStruct(
            embedding=embedding,
            head=head,
            final_norm=self._norm(decoder.norm),
            frequencies=self._parts.vector(frequencies),
            turn_scales=self._parts.vector(torch.tensor(scales)),
            frequency_count=len(frequencies),
            state_floats=self._state_floats,
            layer_count=len(self.layers),
            last_remembering=decoder.last_remembering,
            hidden=len(decoder.norm.weight),
            embedding_scale=decoder.embedding_scale,
            branch_scale=decoder.branch_scale,
            logit_scale=decoder.logit_scale,
            logit_cap=decoder.logit_cap or 0,
        )
        self._table: tuple[Weight, float] | None = None
        if inputs := decoder.token_inputs:
            self.model.token_projection = self._matrix([inputs.projection], quantize)
            self.model.token_norm = self._norm(inputs.norm)
            # It is large, so it stays in its file, and only the rows that are used become resident.
            self._table = stored_weight(inputs.table.weight), inputs.table_scale
        if self._to_adapt:
            raise CannotPack("an adapter changes a layer that the kernels do not multiply")
        self.model.adapter_count = adapter_count
        self.model.largest_rank = max((own.largest_rank for own in self._low_ranks), default=0)

    def table_rows(self, tokens: Iterable[int]) -> Tensor | None:
        """The part of the layers' token inputs that is looked up."""
        if self._table is None:
            return None
        (table, scale), ids = self._table, torch.tensor(list(tokens), dtype=torch.long)
        if isinstance(table, GroupedWeight):
            return StoredMatrix(table).look_up(ids).mul_(scale)
        return table.detach().index_select(0, ids).float().mul_(scale)

    def _layer(self, index: int, layer: DecoderLayer) -> abi.LayerStruct:
        mixer = layer.mixer.body
        out = abi.LayerStruct(
            before_mixer=self._norm(layer.mixer.before),
            after_mixer=self._norm(layer.mixer.after),
            after_sum=self._norm(layer.sum_norm),
            parallel=layer.parallel,
            scale=layer.scale,
        )
        controls: Sequence[Linear] = ()
        if isinstance(mixer, Attention):
            out.heads = self._heads(mixer)
            sinks = mixer.options.sinks
            sinks = None if sinks is None else sinks.detach().float().clone()
            self.attentions[index] = mixer.cache, replace(mixer.options, sinks=sinks)
        else:
            out.delta, controls = self._delta(mixer), mixer.controls
        # An error in a control stays in the state, and they are too small to be worth rounding.
        exact, rounded = (controls, ()) if self._quantize != "none" else ((), controls)
        runs = _runs_of_one_format([*mixer.projections, *rounded])
        parts = [self._matrix(run, self._quantize) for run in runs]
        parts += [self._matrix(run, "none") for run in _runs_of_one_format(exact)]
        out.projections, out.projection_count = tuple(parts), len(parts)
        out.output = self._matrix([mixer.output], self._quantize)
        if mlp := layer.mlp:
            out.mlp = self._mlp(mlp.body)
            out.before_mlp, out.after_mlp = self._norm(mlp.before), self._norm(mlp.after)
            if weigher := mlp.body.weigher:
                row = StoredMatrix(stored_weight(weigher.weight)).look_up(torch.tensor(0))
                out.weigher = self._parts.vector(row)
        if experts := layer.experts:
            out.experts = self._experts(experts.body)
            out.before_router = self._norm(experts.body.router_norm or experts.before)
            out.before_experts = self._norm(experts.before)
            out.after_experts = self._norm(experts.after)
        if mlp := layer.token_mlp:
            out.token_mlp, out.after_token_mlp = self._mlp(mlp.body), self._norm(mlp.after)
        return out

    def _heads(self, attention: Attention) -> abi.HeadsStruct:
        heads = abi.HeadsStruct(
            query_norm=self._norm(attention.query_norm),
            key_norm=self._norm(attention.key_norm),
            value_norm=self._norm(attention.value_norm),
            writes=attention.writes,
            values_are_keys=attention.values_are_keys,
            gated=attention.gated,
        )
        if rotary := attention.rotary:
            earlier = self._rotaries[: self._rotaries.index(rotary)]
            heads.first_frequency = sum(len(own.frequencies) for own in earlier)
            heads.pairs = len(rotary.frequencies)
            if 2 * heads.pairs > attention.shape.key_size:
                raise CannotPack("its rotary embedding is wider than its heads")
        return heads

    def _delta(self, rule: DeltaRule) -> abi.DeltaStruct:
        if rule.taps.shape[1] > abi.TAPS:
            raise CannotPack(f"its convolution is longer than {abi.TAPS} tokens")
        taps = pad(rule.taps.flip(1), len(rule.taps), abi.TAPS).flip(1)
        delta = abi.DeltaStruct(
            taps=self._parts.vector(taps.T.flatten()),
            rates=self._parts.vector(rule.rates),
            time_bias=self._parts.vector(rule.time_bias),
            norm=self._norm(rule.norm),
            offset=self._state_floats,
            key_heads=rule.key_heads,
            value_heads=rule.value_heads,
            key_size=rule.key_size,
            value_size=rule.value_size,
        )
        self._state_floats += self.kernels.library.delta_floats(delta)
        return delta

    def _mlp(self, mlp: Mlp) -> abi.MlpStruct:
        first = self._matrix(mlp.up, self._quantize, gated=mlp.gated)
        down = self._matrix([mlp.down], self._quantize)
        return abi.MlpStruct(first, down, activation_struct(mlp.activation), mlp.gated)

    def _experts(self, experts: Experts) -> abi.ExpertsStruct:
        count = len(experts.mlps.down)
        if not 0 < experts.chosen <= count:
            raise CannotPack(f"it chooses {experts.chosen} of {count} experts")
        packed = PackedExperts(experts.mlps, self._parts.packer, self._quantize)
        self._kept.append(packed)
        self._packed(experts.mlps)
        return abi.ExpertsStruct(
            router=self._matrix([experts.router], "none"),  # an error here picks another expert
            each=packed.each,
            scales=self._parts.vector(experts.scales),
            count=count,
            chosen=experts.chosen,
            normalized=experts.normalized,
        )

    def _matrix(
        self, linears: Sequence[Linear], quantize: Quantize, *, gated: bool = False
    ) -> abi.MatrixStruct:
        matrix = self._parts.matrix(linears, quantize, gated=gated)
        trim_heap()
        return self._adapt(matrix, linears, gated=gated)

    def _adapt(
        self, matrix: abi.MatrixStruct, linears: Sequence[Linear], *, gated: bool = False
    ) -> abi.MatrixStruct:
        if any(stacks := [low_ranks_of(own) for own in linears]):
            numbers = range(1, self._adapter_count + 1)
            parts = [[own.of(number) if own else None for own in stacks] for number in numbers]
            sizes = [len(own.weight) for own in linears]
            self._low_ranks.append(PackedLowRanks(self.kernels, parts, sizes, gated=gated))
            self._to_adapt.difference_update(linears)
            matrix.low_ranks = self._low_ranks[-1].address
        return matrix

    def _norm(self, norm: Norm | None) -> abi.NormStruct:
        if norm is None:
            return abi.NormStruct()
        weight, bias = self._parts.vector(norm.weight), self._parts.vector(norm.bias)
        return abi.NormStruct(weight, bias, norm.epsilon, norm.centered)


def _runs_of_one_format(linears: Sequence[Linear]) -> list[list[Linear]]:
    runs: list[list[Linear]] = []
    for linear in linears:
        if runs and same_format(stored_weight(runs[-1][0].weight), stored_weight(linear.weight)):
            runs[-1].append(linear)
        else:
            runs.append([linear])
    return runs
