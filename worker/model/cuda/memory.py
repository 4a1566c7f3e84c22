"""Shares a GPU's memory between the steps and the KV cache, by measuring the largest step."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.model.cuda.device import OUTSIDE_TORCH
from blockq.worker.model.kv import PAGE_SIZE
from blockq.worker.model.memory import MIB
from blockq.worker.model.runner import Runner
from blockq.worker.scheduling.chunk import Chunk

logger = logging.getLogger(__name__)

Build = Callable[[EngineSettings, int], Runner]  # with a count of pages

_GIB = 1 << 30
# The tokens and sequences of a step, by the least memory that a worker must have for them.
_STEPS = ((70 * _GIB, 16384, 1024), (36 * _GIB, 8192, 512), (14 * _GIB, 4096, 256), (0, 2048, 64))
_LOGITS_COPIES = 6  # that two steps in flight and the dearest sampling hold at once
_STEP_COPIES = 2.25  # the graphs have one, a step with no graph takes another, and both fragment
_SPARE, _SPARE_SHARE = 256 * MIB, 0.015  # for kernels that are loaded later, and graphs themselves
# Beside large weights, KV is worth more than large steps. But not than steps of this size.
_MOST_RESERVE, _LEAST_TOKENS, _LEAST_SEQUENCES = 1 / 6, 1024, 64
_MOST_PAGES = 1 << 18  # each costs the scheduler memory, and a small model could have millions


def fit_steps(
    build: Build, page_bytes: int, device: torch.device, settings: EngineSettings
) -> EngineSettings:
    """The settings with the size of a step, and with the memory for KV that it leaves."""
    share = torch.cuda.mem_get_info(device)[1] * settings.gpu_share
    tokens, sequences = next(step for least, *step in _STEPS if share >= least)
    tokens, sequences = settings.step_tokens or tokens, settings.max_sequences or sequences
    given = settings
    while True:
        settings = replace(settings, step_tokens=tokens, max_sequences=sequences)
        free, reserve = _free_and_reserve(build(settings, 1), device, share)
        pages = max(int(free - reserve) // page_bytes, 0)
        if pages * PAGE_SIZE < tokens and tokens > PAGE_SIZE:
            tokens, sequences = tokens // 2, max(sequences // 2, 1)
            logger.warning("%s is short of memory; steps shrink to %d tokens", device, tokens)
            continue
        smaller = (
            min(given.step_tokens or max(tokens // 2, _LEAST_TOKENS), tokens),
            min(given.max_sequences or max(sequences // 2, _LEAST_SEQUENCES), sequences),
        )
        if reserve <= free * _MOST_RESERVE or smaller == (tokens, sequences):
            break
        tokens, sequences = smaller
    if (wanted := settings.kv_memory_mb) is not None:
        if int(wanted * MIB) // page_bytes > pages:
            raise SetupError(
                f"--kv-memory-mb {wanted:g} is more than the "
                f"{pages * page_bytes // MIB} MiB that {device} has left beside the model"
            )
        return settings
    if not pages:
        raise SetupError(
            f"the model leaves no memory for KV on {device}; choose a smaller one, or if other "
            "workers use this GPU, give each its part with --gpu-share"
        )
    return replace(settings, kv_memory_mb=min(pages, _MOST_PAGES) * page_bytes / MIB)


def largest_step(runner: Runner) -> list[Chunk]:
    """All in one page: what is computed is of no use, only the memory that it takes."""
    count = min(runner.max_sequences, runner.step_tokens)
    chunks, left = [], runner.step_tokens
    for later in reversed(range(count)):
        length = min(left - later, runner.context)
        chunks.append(Chunk([0] * length, 0, [0] * -(-length // PAGE_SIZE), 1))
        left -= length
    return chunks


def _free_and_reserve(runner: Runner, device: torch.device, share: float) -> tuple[float, float]:
    """The bytes that the weights leave, and how many of those the runner's steps need."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    try:
        logits_bytes = runner.forward(largest_step(runner)).nbytes
    except torch.OutOfMemoryError:
        return 0, 0
    torch.cuda.synchronize(device)
    step = torch.cuda.max_memory_allocated(device) - before
    torch.cuda.empty_cache()
    # Workers that share a GPU start together, so what is free now may be another's part.
    own = share - torch.cuda.memory_reserved(device) - OUTSIDE_TORCH
    free = min(torch.cuda.mem_get_info(device)[0], own) - _SPARE - share * _SPARE_SHARE
    return free, step * _STEP_COPIES + logits_bytes * _LOGITS_COPIES
