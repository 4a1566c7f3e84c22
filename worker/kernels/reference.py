"""Attention and pooling in plain torch: the definitions that every kernel is tested against."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FP8_LARGEST = 448.0


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # per query head, a logit that takes weight and gives no value


def attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Causal attention of one sequence's last tokens. All are [tokens, heads, head size]."""
    count, heads, _ = query.shape
    length, kv_heads, _ = key.shape
    grouped = query.float().unflatten(1, (kv_heads, heads // kv_heads))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key.float()) * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    positions = torch.arange(length, device=query.device)
    distance = positions[length - count :, None] - positions
    scores.masked_fill_((distance < 0) | (distance >= (options.window or length)), -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.float().view(kv_heads, -1, 1, 1).expand(-1, -1, count, 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., :length]
    return torch.einsum("hgqk,khd->qhgd", weights, value.float()).flatten(1, 2).to(query.dtype)


def pool(
    states: Tensor, counts: Sequence[int], skips: Sequence[int], modes: Sequence[str]
) -> Tensor:
    """`states` has the tokens of all texts in turn. The first `skips` of each are left out."""
    lengths, skipped = (torch.tensor(each, device=states.device) for each in (counts, skips))
    ends, texts = lengths.cumsum(0), torch.arange(len(counts), device=states.device)
    text = texts.repeat_interleave(lengths, output_size=len(states))
    place = torch.arange(len(states), device=states.device) - (ends - lengths)[text]
    used, states = (place >= skipped[text])[:, None], states.float()

    def reduce(values: Tensor, how: str = "sum") -> Tensor:
        return torch.segment_reduce(values.float(), how, lengths=lengths, unsafe=True)

    def by(mode: str) -> Tensor:
        if mode in ("cls", "lasttoken"):
            return states[ends - lengths + skipped if mode == "cls" else ends - 1]
        if mode == "max":
            return reduce(states.masked_fill(~used, -torch.inf), "max")
        weights = used * (place[:, None] + 1 if mode == "weightedmean" else 1)
        total = reduce(weights)
        return reduce(states * weights) / (total.sqrt() if "sqrt" in mode else total)

    return torch.cat([by(mode) for mode in modes], 1)
