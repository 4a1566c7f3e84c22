"""The fused path: from the tokens of some texts to their pooled states is one call into C."""

from array import array
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from blockq.worker.kernels import abi
from blockq.worker.kernels.cpu import Kernels
from blockq.worker.kernels.matrix import PackedMatrix, pad
from blockq.worker.kernels.memory import round_up, trim_heap
from blockq.worker.kernels.packer import Packer, Quantize
from blockq.worker.model.pooling import heads
from blockq.worker.model.pooling.describe import Encoder, Layer, Linear, Norm
from blockq.worker.model.pooling.files import MODES
from blockq.worker.model.pooling.runner import Text
from blockq.worker.model.source.checkpoint import release
from blockq.worker.model.stock.packing import CannotPack

_FORMATS = {
    torch.float32: abi.MatrixFormat.F32,
    torch.bfloat16: abi.MatrixFormat.BF16,
    torch.float16: abi.MatrixFormat.F16,
}
# Threads that work on texts of their own never wait for each other. But each lane reads all the
# weights, so a large machine has teams.
_MOST_LANES = 8
_LANE_TOKENS = 384  # for each of its threads


class FusedEncoder:
    """The structures point into tensors that this object keeps."""

    def __init__(
        self,
        encoder: Encoder,
        longest: int,
        kernels: Kernels,
        dtype: torch.dtype,
        quantize: Quantize,
    ) -> None:
        hidden, threads = encoder.words.shape[1], torch.get_num_threads()
        if hidden % abi.HEAD_ALIGN or encoder.head_size % abi.HEAD_ALIGN:
            raise CannotPack(f"its heads have {encoder.head_size} values, no multiple of 16")
        self.path = f"fused, {kernels.level} kernels"
        self.lanes = min(threads, _MOST_LANES)
        self.step_tokens = _LANE_TOKENS * (threads // self.lanes)
        self._kernels, self._packer = kernels, Packer(kernels, dtype, release)
        self._quantize: Quantize = quantize
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}
        self._matrices: list[PackedMatrix] = []
        self._words = encoder.words.contiguous()  # only the rows that are used become resident
        self._classifier = heads.chain(encoder.classifier)
        self._width = hidden * len(encoder.modes)
        self._modes = array("i", map(list(MODES).index, encoder.modes))
        layers = list(map(self._layer, encoder.layers))
        scale, relative = encoder.head_size**-0.5, encoder.relative
        if relative is not None:  # with room for a vector that begins at the very end
            relative = torch.nn.functional.pad(relative.flatten() / scale, (0, abi.ALIGN))
        self._struct = abi.EncoderStruct(
            layers=(abi.EncoderLayerStruct * len(layers))(*layers),
            words=self._words.data_ptr(),
            positions=self._floats(encoder.positions),
            types=self._floats(encoder.types),
            relative=self._floats(relative),
            modes=self._modes.buffer_info()[0],
            first_norm=self._norm(encoder.first_norm),
            last_norm=self._norm(encoder.last_norm),
            layer_count=len(layers),
            mode_count=len(self._modes),
            vocabulary=len(self._words),
            type_count=1 if encoder.types is None else len(encoder.types),
            longest=longest,
            padding=encoder.padding,
            word_format=_FORMATS[self._words.dtype],
            hidden=hidden,
            heads=encoder.heads,
            kv_heads=encoder.kv_heads,
            head_size=encoder.head_size,
            norm_after=encoder.norm_after,
            rms=encoder.rms,
            causal=encoder.causal,
            mlp_kind=abi.ENCODER_MLP_KINDS.index(encoder.activation),
            epsilon=encoder.epsilon,
            scale=scale,
        )
        trim_heap()

    def run(self, texts: Sequence[Text]) -> Tensor:
        shapes = array("i", [n for text in texts for n in (len(text.ids), text.skip)])
        ids = array("i", chain.from_iterable(text.ids for text in texts))
        types = array("i", chain.from_iterable(text.types for text in texts))
        if len(types) != len(ids):
            raise ValueError("each token needs a type")
        pooled = torch.empty(len(texts), self._width, dtype=torch.float32)
        given = [values.buffer_info()[0] for values in (shapes, ids, types)]
        self._kernels.run("encode", self._struct, len(texts), *given, pooled.data_ptr())
        return self._classifier(pooled)

    def _layer(self, layer: Layer) -> abi.EncoderLayerStruct:
        query_norm, key_norm = layer.head_norms or (None, None)
        return abi.EncoderLayerStruct(
            qkv=self._matrix(layer.qkv),
            output=self._matrix([layer.output]),
            up=self._matrix(layer.up, gated=len(layer.up) == 2),
            down=self._matrix([layer.down]),
            attention_norm=self._norm(layer.attention_norm),
            mlp_norm=self._norm(layer.mlp_norm),
            query_norm=self._floats(query_norm),
            key_norm=self._floats(key_norm),
            turns=self._floats(layer.turns),
            reach=layer.reach,
        )

    def _matrix(self, linears: Sequence[Linear], gated: bool = False) -> abi.MatrixStruct:
        weights = [own.weight for own in linears]
        biases = [own.bias for own in linears if own.bias is not None]
        if gated:
            matrix = self._packer.pack_gated(
                weights[0], weights[1], biases, quantize=self._quantize
            )
        else:
            bias = torch.cat(biases) if biases else None
            matrix = self._packer.pack(weights, bias, quantize=self._quantize)
        self._matrices.append(matrix)
        return matrix.struct

    def _norm(self, norm: Norm | None) -> abi.EncoderNormStruct:
        return abi.EncoderNormStruct(*map(self._floats, norm or ()))

    def _floats(self, values: Tensor | None) -> int | None:
        """One copy of a tensor that several layers share."""
        if values is None:
            return None
        if id(values) not in self._kept:
            flat = values.float().flatten()
            self._kept[id(values)] = values, pad(flat, round_up(len(flat), abi.ALIGN)).clone()
        return self._kept[id(values)][1].data_ptr()
