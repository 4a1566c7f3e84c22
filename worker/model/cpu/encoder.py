"""The fused path: from the tokens of some texts to their pooled states is one call into C."""

from array import array
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from blockq.worker.kernels import abi
from blockq.worker.kernels.cpu import Kernels
from blockq.worker.kernels.heap import trim_heap
from blockq.worker.kernels.packer import Quantize
from blockq.worker.kernels.panels import FLOAT_FORMATS
from blockq.worker.model.cpu.parts import PackedParts
from blockq.worker.model.describe.encoder import Encoder, EncoderLayer
from blockq.worker.model.describe.parts import Norm
from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.runner import TokenizedText
from blockq.worker.model.source.sentence_transformers.modules import MODES

# Threads that work on texts of their own never wait for each other. But each lane reads all the
# weights, so a large machine has teams.
_MOST_LANES = 8
_LANE_TOKENS = 384  # for each of its threads


class FusedEncoder:
    """The structures point into tensors that this object keeps."""

    def __init__(
        self, encoder: Encoder, kernels: Kernels, dtype: torch.dtype, quantize: Quantize
    ) -> None:
        hidden, threads = encoder.words.shape[1], torch.get_num_threads()
        if hidden % abi.HEAD_ALIGN or encoder.head_size % abi.HEAD_ALIGN:
            raise CannotPack(f"its heads have {encoder.head_size} values, no multiple of 16")
        self.path = f"fused, {kernels.level} kernels"
        self.lanes = min(threads, _MOST_LANES)
        self.step_tokens = _LANE_TOKENS * (threads // self.lanes)
        self._kernels, self._parts = kernels, PackedParts(kernels, dtype)
        self._quantize: Quantize = quantize
        self._words = encoder.words.contiguous()  # only the rows that are used become resident
        self._classifier = encoder.classifier
        self._width = hidden * len(encoder.modes)
        self._modes = array("i", map(list(MODES).index, encoder.modes))
        shared = dict.fromkeys(layer.turns for layer in encoder.layers)
        turns = {table: self._parts.vector(table) for table in shared}
        layers = [self._layer(layer, turns[layer.turns]) for layer in encoder.layers]
        norm, mlp = encoder.layers[0].mlp_norm, encoder.layers[0].mlp
        scale, relative = encoder.head_size**-0.5, encoder.relative
        if relative is not None:  # with room for a vector that begins at the very end
            relative = torch.nn.functional.pad(relative.flatten() / scale, (0, abi.ALIGN))
        self._struct = abi.EncoderStruct(
            layers=(abi.EncoderLayerStruct * len(layers))(*layers),
            words=self._words.data_ptr(),
            positions=self._parts.vector(encoder.positions),
            types=self._parts.vector(encoder.types),
            relative=self._parts.vector(relative),
            modes=self._modes.buffer_info()[0],
            first_norm=self._norm(encoder.first_norm),
            last_norm=self._norm(encoder.last_norm),
            layer_count=len(layers),
            mode_count=len(self._modes),
            vocabulary=len(self._words),
            type_count=1 if encoder.types is None else len(encoder.types),
            longest=encoder.longest,
            padding=encoder.padding,
            word_format=FLOAT_FORMATS[self._words.dtype],
            hidden=hidden,
            heads=encoder.heads,
            kv_heads=encoder.kv_heads,
            head_size=encoder.head_size,
            norm_after=encoder.norm_after,
            rms=not norm.centered,
            causal=encoder.causal,
            mlp_kind=abi.ENCODER_MLP_KINDS.index((mlp.activation.kind, mlp.gated)),
            epsilon=norm.epsilon,
            scale=scale,
        )
        trim_heap()

    def run(self, texts: Sequence[TokenizedText]) -> Tensor:
        shapes = array("i", [n for text in texts for n in (len(text.ids), text.skip)])
        ids = array("i", chain.from_iterable(text.ids for text in texts))
        types = array("i", chain.from_iterable(text.types for text in texts))
        if len(types) != len(ids):
            raise ValueError("each token needs a type")
        pooled = torch.empty(len(texts), self._width, dtype=torch.float32)
        given = [values.buffer_info()[0] for values in (shapes, ids, types)]
        self._kernels.run("encode", self._struct, len(texts), *given, pooled.data_ptr())
        outputs: Tensor = self._classifier(pooled)
        return outputs

    def _layer(self, layer: EncoderLayer, turns: int | None) -> abi.EncoderLayerStruct:
        parts, quantize, mlp = self._parts, self._quantize, layer.mlp
        return abi.EncoderLayerStruct(
            qkv=parts.matrix(layer.projections, quantize),
            output=parts.matrix([layer.output], quantize),
            up=parts.matrix(mlp.up, quantize, gated=mlp.gated),
            down=parts.matrix([mlp.down], quantize),
            attention_norm=self._norm(layer.attention_norm),
            mlp_norm=self._norm(layer.mlp_norm),
            query_norm=self._norm(layer.query_norm).weight,
            key_norm=self._norm(layer.key_norm).weight,
            turns=turns,
            reach=layer.reach,
        )

    def _norm(self, norm: Norm | None) -> abi.EncoderNormStruct:
        vectors = (norm.weight, norm.bias) if norm else ()
        return abi.EncoderNormStruct(*map(self._parts.vector, vectors))
