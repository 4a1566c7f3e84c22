"""The packed path in torch, for CUDA: all texts' tokens in one row, with no padding."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import cache
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from blockq.worker.kernels.reference import pool
from blockq.worker.model.describe.encoder import Encoder, EncoderLayer
from blockq.worker.model.describe.parts import Linear, Mlp, Norm
from blockq.worker.model.runner import TokenizedText

# Queries, keys and values as [token][head][size]; where each text starts and the last one ends; the
# longest text; whether it is causal; the reach; and the relative bias.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, int, bool, int, Tensor | None], Tensor]


def attend_each(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    causal: bool,
    reach: int,
    relative: Tensor | None,
) -> Tensor:
    """Torch's attention, a text at a time."""
    outputs, counts = [], bounds.diff().tolist()
    for own in zip(query.split(counts), key.split(counts), value.split(counts), strict=True):
        mask = None
        if reach or relative is not None:
            places = torch.arange(len(own[0]), device=query.device)
            ahead = places - places[:, None]
            hidden = (ahead.abs() > (reach or longest)) | ((ahead > 0) & causal)
            mask = torch.zeros_like(ahead)
            if relative is not None:
                mask = relative[:, ahead + relative.shape[1] // 2]
            mask = mask.to(query.dtype).masked_fill(hidden, -torch.inf)
        q, k, v = (part.transpose(0, 1)[None] for part in own)
        mixed = functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal and mask is None, enable_gqa=True
        )
        outputs.append(mixed[0].transpose(0, 1))
    return torch.cat(outputs)


class _Joined(NamedTuple):
    """Some linear layers as one, on the device."""

    weight: Tensor
    bias: Tensor | None


class PackedEncoder:
    """Products are in `dtype`. The sum that runs through the layers stays in float32."""

    lanes = 1

    def __init__(
        self, encoder: Encoder, device: torch.device, dtype: torch.dtype, attend: Attend, path: str
    ) -> None:
        self.path, self.step_tokens = path, 2048 if device.type == "cpu" else 16_384
        self._device, self._dtype, self._attend = device, dtype, attend

        @cache  # layers share their tables of RoPE
        def in_float32(tensor: Tensor) -> Tensor:
            return tensor.to(device, torch.float32)

        def moved(part: Any, **given: Any) -> Any:
            """With all its other tensors and norms on the device."""
            for name in {field.name for field in fields(part)} - given.keys():
                if isinstance(value := getattr(part, name), Norm):
                    given[name] = moved(value)
                elif isinstance(value, Tensor):
                    given[name] = in_float32(value)
            return replace(part, **given)

        def joined(*linears: Linear) -> _Joined:
            biases = [own.bias for own in linears if own.bias is not None]
            weight = torch.cat([own.weight for own in linears]).to(device, dtype)
            return _Joined(weight, torch.cat(biases).to(device, dtype) if biases else None)

        layers = []
        for own in encoder.layers:
            mlp = replace(own.mlp, up=(joined(*own.mlp.up),), down=joined(own.mlp.down))
            projections = (joined(*own.projections),)
            layers.append(moved(own, projections=projections, output=joined(own.output), mlp=mlp))
        words, classifier = encoder.words.to(device), encoder.classifier.to(device)
        self._encoder: Encoder = moved(encoder, words=words, layers=layers, classifier=classifier)

    @torch.no_grad()
    def run(self, texts: Sequence[TokenizedText]) -> Tensor:
        encoder, counts = self._encoder, [len(text.ids) for text in texts]
        on_gpu = self._device.type == "cuda"
        with torch.cuda.device(self._device) if on_gpu else nullcontext():
            bounds = torch.tensor([0, *accumulate(counts)], dtype=torch.int32).to(self._device)
            hidden, places = self._embed(texts)
            for layer in encoder.layers:
                x = hidden if encoder.norm_after else _normed(hidden, layer.attention_norm)
                hidden = hidden + self._attention(layer, x, places, bounds, max(counts))
                if encoder.norm_after:
                    hidden = _normed(hidden, layer.attention_norm)
                x = hidden if encoder.norm_after else _normed(hidden, layer.mlp_norm)
                hidden = hidden + self._mlp(layer.mlp, x)
                if encoder.norm_after:
                    hidden = _normed(hidden, layer.mlp_norm)
            hidden, skips = _normed(hidden, encoder.last_norm), [text.skip for text in texts]
            outputs: Tensor = encoder.classifier(pool(hidden, counts, skips, encoder.modes))
            return outputs

    def _embed(self, texts: Sequence[TokenizedText]) -> tuple[Tensor, Tensor]:
        """The first states, and each token's place in its text."""
        encoder = self._encoder
        ids = torch.tensor(list(chain.from_iterable(text.ids for text in texts)))
        types = torch.tensor(list(chain.from_iterable(text.types for text in texts)))
        counts = torch.tensor([len(text.ids) for text in texts])
        starts = (counts.cumsum(0) - counts).repeat_interleave(counts)
        counted = (ids != encoder.padding).long()
        before = counted.cumsum(0) - counted
        positions = (before - before[starts] + 1) * counted + encoder.padding
        given = torch.stack([ids, types, positions, torch.arange(len(ids)) - starts])
        ids, types, positions, places = given.to(self._device)
        hidden = encoder.words[ids].float()
        if encoder.types is not None:
            hidden += encoder.types[types]
        if encoder.positions is not None:
            hidden += encoder.positions[positions]
        return _normed(hidden, encoder.first_norm), places

    def _attention(
        self, layer: EncoderLayer, x: Tensor, places: Tensor, bounds: Tensor, longest: int
    ) -> Tensor:
        encoder = self._encoder
        qkv = functional.linear(x.to(self._dtype), *layer.projections[0]).view(
            len(x), -1, encoder.head_size
        )
        query, key, value = qkv.split([encoder.heads, encoder.kv_heads, encoder.kv_heads], 1)
        if layer.turns is not None:
            turns = layer.turns[places, None]
            query = self._rotate(query, layer.query_norm, turns)
            key = self._rotate(key, layer.key_norm, turns)
        mixed = self._attend(
            query, key, value, bounds, longest, encoder.causal, layer.reach, encoder.relative
        )
        return functional.linear(mixed.flatten(1), *layer.output)

    def _rotate(self, x: Tensor, norm: Norm | None, turns: Tensor) -> Tensor:
        x = _normed(x.float(), norm)
        (cosines, sines), (first, second) = turns.chunk(2, -1), x.chunk(2, -1)
        halves = [first * cosines - second * sines, second * cosines + first * sines]
        return torch.cat(halves, -1).to(self._dtype)

    def _mlp(self, mlp: Mlp, x: Tensor) -> Tensor:
        x = functional.linear(x.to(self._dtype), *mlp.up[0])
        return functional.linear(mlp.activation(*x.chunk(2 if mlp.gated else 1, 1)), *mlp.down)


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.centered:
        return functional.layer_norm(x, [x.shape[-1]], norm.weight, norm.bias, norm.epsilon)
    return functional.rms_norm(x, [x.shape[-1]], norm.weight, norm.epsilon)
