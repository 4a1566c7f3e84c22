"""Drops the tokens that `top_k`, then `top_p`, then `min_p` rule out."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Cutoff(NamedTuple):
    top_k: int  # 0 is off
    top_p: float
    min_p: float


NO_CUTOFF = Cutoff(0, 1, 0)


def cut_row(chances: NDArray[np.float32], cutoff: Cutoff) -> None:
    """In place. Only tokens that may stay are sorted, and numpy does that faster than torch."""
    top_k, top_p, min_p = cutoff
    least = chances.max() * min_p
    top, mass = None, top_p
    if 0 < top_k < len(chances):
        top = _largest(chances, top_k)
        mass *= top.sum(dtype=np.float64)
        least = max(least, top[0])
    elif top_p < 1:
        # The tokens left out cannot add up to what lies outside the nucleus.
        top = chances.compress(chances >= (1 - top_p) / len(chances))
    if top is not None and len(top) and top_p < 1:
        top = np.sort(top)[::-1]
        last = int(top.cumsum(dtype=np.float64).searchsorted(mass))
        least = max(least, top[min(last, len(top) - 1)])
    chances *= chances >= least


def _largest(chances: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """The least of them first."""
    groups = 8 * count
    if groups < len(chances):  # at least `count` tokens reach the least of the best groups' maxima
        maxima = chances[: len(chances) // groups * groups].reshape(-1, groups).max(axis=0)
        chances = chances[~(chances < np.partition(maxima, -count)[-count])]  # NaN stays too
    return np.partition(chances, -count)[-count:]


def cut_batch(chances: Tensor, cutoffs: list[Cutoff], table: Tensor) -> None:
    """In place, with no wait for the device. `table` holds `cutoffs` there, in float64."""
    size = chances.shape[1]
    # Where no `top_k` bounds a nucleus, finding a bound would cost a transfer to the host.
    width = max(k if 0 < k < size else size if p < 1 else 1 for k, p, _ in cutoffs)
    top_k, top_p, min_p = table.split(1, dim=1)
    bounded = (top_k > 0) & (top_k < size)
    last = (top_k.long() - 1) * bounded
    top = chances.topk(width, dim=1).values
    sums = top.cumsum(dim=1, dtype=torch.float64)
    mass = top_p * torch.where(bounded, sums.gather(1, last), 1.0)
    nucleus = top.gather(1, (sums < mass).sum(dim=1, keepdim=True).clamp(max=width - 1))
    least = torch.maximum(top.gather(1, last) * bounded, nucleus * (top_p < 1))
    chances *= chances >= torch.maximum(least, top[:, :1] * min_p.float())
