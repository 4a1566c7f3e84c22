"""Sampling on a GPU. Nothing here waits for the device."""

import numpy as np
import torch
from torch import Tensor

from blockq.worker.engine.sampling.cutoffs import NO_CUTOFF, Cutoff, cut_batch
from blockq.worker.engine.sampling.draw import GROUP, Draws, Sampler, Sampling, draws_of, to_device
from blockq.worker.engine.sampling.guide import Mask
from blockq.worker.model.fallback import CannotPack, attempt, no_fallback

_CHECKED = (NO_CUTOFF, Cutoff(0, 0.6, 0), Cutoff(20, 0.8, 0), Cutoff(0, 1, 0.2))


class TorchSampler(Sampler):
    """For a GPU without Triton. It sorts, and its random numbers come from the host."""

    on_host = False

    def restrict(self, logits: Tensor, masks: dict[int, Mask]) -> None:
        bits = to_device(np.stack(list(masks.values())), logits)
        flags = to_device([1 << place for place in range(8)], logits, torch.uint8)
        forbidden = ((bits[:, :, None] & flags) == 0).flatten(1)[:, : logits.shape[1]]
        if len(masks) == len(logits):
            logits.masked_fill_(forbidden, -torch.inf)
        else:
            rows = to_device(list(masks), logits)
            logits[rows] = logits[rows].masked_fill_(forbidden, -torch.inf)

    def _greedy(self, logits: Tensor) -> Tensor:
        return logits.argmax(dim=1)

    def _cut(self, chances: Tensor, cutoffs: list[Cutoff]) -> None:
        if any(cutoff != NO_CUTOFF for cutoff in cutoffs):
            cut_batch(chances, cutoffs, to_device(cutoffs, chances, torch.float64))


class KernelSampler(TorchSampler):
    def __init__(self) -> None:
        from blockq.worker.kernels.cuda import sampling  # late, as Triton may be missing

        self.kernel = sampling.draw

    def sample(self, logits: Tensor, draws: Draws | None) -> Tensor:
        if draws is None:
            return self._greedy(logits)
        return self.kernel(logits.contiguous(), to_device(draws, logits), GROUP)


def device_sampler(device: torch.device, vocabulary: int, *, kernel: bool) -> Sampler:
    """The kernel if that is wanted and proves itself. Raises SetupError if not even torch does."""
    found = None
    if kernel:
        found = attempt(
            "the sampling kernel", lambda: _checked(KernelSampler(), device, vocabulary)
        )
    with no_fallback("sampling cannot run", "try --device cpu"):
        return found or _checked(TorchSampler(), device, vocabulary)


def _checked(sampler: Sampler, device: torch.device, vocabulary: int) -> Sampler:
    """It must draw the very tokens that the CPU does."""
    kinds = [(0.0, NO_CUTOFF), *((1.5, cutoff) for cutoff in _CHECKED)]
    rows = [Sampling(heat, cutoff, 2**63 + 7, 1, 0, 0).row(0) for heat, cutoff in kinds]
    draws = draws_of(rows, list(range(len(rows))))
    random = np.random.default_rng(0)
    logits = torch.from_numpy(2 * random.standard_normal((len(rows), vocabulary), np.float32))
    masks = {row: random.integers(256, size=-(-vocabulary // 8), dtype=np.uint8) for row in (0, 2)}
    results = []
    for own, given in ((sampler, logits.to(device, copy=True)), (Sampler(), logits)):
        own.restrict(given, masks)
        results.append(own.sample(given, draws).tolist())
    if results[0] != results[1]:
        raise CannotPack(f"{device} draws the tokens {results[0]}, and the CPU {results[1]}")
    return sampler
