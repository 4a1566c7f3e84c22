"""Loads the C kernels that suit this CPU, and calls them. A call releases the GIL."""

import ctypes
import importlib.util
import os
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from blockq.protocol.errors import SetupError
from blockq.worker.kernels import abi
from blockq.worker.kernels.levels import LEVELS, supported_levels
from blockq.worker.kernels.memory import allocate
from blockq.worker.scheduling.chunk import Chunk

LEVEL_VARIABLE = "BLOCKQ_CPU_LEVEL"
NO_KERNELS = "none"
ONEDNN = "onednn"  # no level of ours: linear layers go to oneDNN, which can use Intel's AMX
BF16_LEVEL = "avx512_bf16"

# Its KV is half as large, so it may be a little slower. A margin also keeps the choice steady.
_MOST_BF16_SLOWNESS = 1.25
# A widened panel takes twice the cache, which costs a model about 4% more than the trial.
_LEAST_WIDENING_GAIN = 1.05
_TRIAL_ROWS, _TRIAL_INPUTS, _TRIAL_OUTPUTS, _TRIALS = 96, 512, 128, 40


class Arena:
    """Scratch memory for one call at a time."""

    def __init__(self) -> None:
        self.struct = abi.ArenaStruct()

    def grow(self) -> None:
        self._memory = allocate(2 * self.struct.needed)
        self.struct = abi.ArenaStruct(self._memory.data_ptr(), len(self._memory))


class _ThreadArena(Arena, threading.local):
    pass


class Kernels:
    """One level's library. Only the bf16 level multiplies in bfloat16; the rest use float32."""

    def __init__(self, level: str, path: str) -> None:
        self.level = level
        self.library = ctypes.CDLL(path)
        facts = (ctypes.c_int * 16)()
        self.library.describe(facts)
        version, self.lanes, self.panel, self.pair, self.pairs_saturate = facts[:5]
        if version != abi.VERSION:
            raise OSError(f"{path} was built from other sources")
        self.operand = torch.bfloat16 if self.pair == 2 else torch.float32
        for name, signature in abi.SIGNATURES.items():
            getattr(self.library, name).argtypes = signature
        self.keeps_widened = ctypes.c_int.in_dll(self.library, "keeps_widened")  # see division.h
        self._scratch = _ThreadArena()

    def run(self, name: str, *arguments: Any, threads: int = 0, arena: Arena | None = None) -> None:
        """Calls a kernel that takes scratch memory and threads."""
        kernel, threads = getattr(self.library, name), threads or torch.get_num_threads()
        arena, too_small = arena or self._scratch, abi.KernelStatus.ARENA_TOO_SMALL
        while (status := kernel(arena.struct, threads, *arguments)) == too_small:
            arena.grow()
        check(status)


def check(status: int) -> None:
    if status == abi.KernelStatus.BAD_CHUNK:
        raise ValueError("a chunk is empty, or lies outside its pages or outside the KV memory")
    if status == abi.KernelStatus.BAD_TOKEN:
        raise IndexError("a token id is outside the vocabulary")
    if status == abi.KernelStatus.BAD_EXPERT:
        raise IndexError("a chosen expert does not exist")
    if status == abi.KernelStatus.BAD_ADAPTER:
        raise IndexError("a chunk's adapter does not exist")
    if status == abi.KernelStatus.PAUSED:
        raise InterruptedError


class StepArrays:
    """A step's chunks as flat arrays."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        tokens: list[int] = []
        tables: list[int] = []
        fields: list[int] = []
        masks = array("B")
        self.logits = 0
        for chunk in chunks:
            fields += (len(chunk.tokens), chunk.start, chunk.logits, len(tables), len(chunk.pages))
            fields += (chunk.state, chunk.adapter, chunk.greedy, len(masks) if chunk.mask else -1)
            masks.frombytes(chunk.mask)
            tokens += chunk.tokens
            tables += chunk.pages
            self.logits += chunk.logits
        self._arrays = [*(array("i", values) for values in (tokens, fields, tables)), masks]
        self.tokens, *addresses, masks_at = (values.buffer_info()[0] for values in self._arrays)
        self.struct = abi.StepStruct(*addresses, len(chunks), len(masks), masks_at)


def allowed_levels() -> list[str]:
    """The levels that this CPU runs, up to the fastest or the one that BLOCKQ_CPU_LEVEL names."""
    levels, wish = list(supported_levels()), os.environ.get(LEVEL_VARIABLE)
    if not wish or wish == ONEDNN:
        return levels[:-1] if levels[-1] == BF16_LEVEL and _bf16_is_slow() else levels
    if wish == NO_KERNELS:
        return []
    if wish not in levels:
        problem = "is more than this CPU has" if wish in LEVELS else "is unknown"
        choices = ", ".join([NO_KERNELS, *levels, ONEDNN])
        raise SetupError(f"{LEVEL_VARIABLE}={wish} {problem}; use one of {choices}")
    return levels[: levels.index(wish) + 1]


def wants_onednn() -> bool:
    return os.environ.get(LEVEL_VARIABLE) == ONEDNN


@cache
def _bf16_is_slow() -> bool:
    """Some CPUs have these instructions, and yet multiply faster in float32."""
    narrow, wide = load_level(BF16_LEVEL), load_level(list(LEVELS)[-2])
    if not (narrow and wide):
        return False
    in_bf16, in_float32 = _best_times(partial(_time_product, narrow), partial(_time_product, wide))
    return in_bf16 > _MOST_BF16_SLOWNESS * in_float32


def _choose_widening(kernels: Kernels) -> None:
    def time_with(keeps: bool) -> float:
        kernels.keeps_widened.value = keeps
        return _time_product(kernels)

    kept, in_registers = _best_times(partial(time_with, True), partial(time_with, False))
    kernels.keeps_widened.value = in_registers > _LEAST_WIDENING_GAIN * kept


def _best_times(*trials: Callable[[], float]) -> list[float]:
    """Many short ones take turns, so that some are undisturbed."""
    turns = [[trial() for trial in trials] for _ in range(_TRIALS)]
    return [min(times) for times in zip(*turns, strict=True)]


def _time_product(kernels: Kernels) -> float:
    inputs, outputs = _TRIAL_INPUTS, _TRIAL_OUTPUTS
    rows, out = torch.ones(2, _TRIAL_ROWS, inputs, dtype=torch.float32)
    weights = torch.ones(outputs, inputs, dtype=torch.bfloat16)
    matrix = abi.MatrixStruct(
        weights.data_ptr(), outputs=outputs, inputs=inputs, format=abi.MatrixFormat.BF16
    )
    began = time.perf_counter()
    kernels.run("linear", matrix, rows.data_ptr(), len(rows), inputs, out.data_ptr(), threads=1)
    return time.perf_counter() - began


@cache
def load_level(level: str) -> Kernels | None:
    """None if that level was not built, or does not load."""
    spec = importlib.util.find_spec(f"{__package__}._{level}")
    try:
        kernels = Kernels(level, spec.origin) if spec and spec.origin else None
    except OSError:
        return None
    if kernels and kernels.operand == torch.float32:
        _choose_widening(kernels)
    return kernels


def best_kernels(dtype: torch.dtype) -> Kernels | None:
    """The fastest kernels that are at least as precise as `dtype`."""
    for level in reversed(allowed_levels()):
        if (level != BF16_LEVEL or dtype == torch.bfloat16) and (kernels := load_level(level)):
            return kernels
    return None
