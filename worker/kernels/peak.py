"""Measures this CPU's limits, for the benchmark. Both give None without the C kernels."""

import timeit
from ctypes import c_double, c_size_t, c_void_p
from itertools import product

import torch

from blockq.worker.kernels.cpu import best_kernels
from blockq.worker.kernels.levels import cpu_flags
from blockq.worker.kernels.memory import allocate

_TRIES = 5
# At how many places a thread reads, and whether it prefetches. The best differs from CPU to CPU.
_WAYS_TO_READ = list(product((1, 3, 5, 7), (True, False)))
_READ_BYTES = 512 << 20  # more than a last-level cache holds
_TILED_WIDTH = 2048


def arithmetic_rate(dtype: str, threads: int) -> float | None:
    """FLOP/s in registers, in `dtype` or in float32, whichever this CPU does faster."""
    rates = []
    for kernels in {best_kernels(getattr(torch, dtype)), best_kernels(torch.float32)}:
        if not kernels:
            return None
        kernels.library.arithmetic_rate.restype = c_double
        rates.append(float(kernels.library.arithmetic_rate(threads)))
    if dtype == "bfloat16" and "amx_bf16" in cpu_flags():
        rates.append(_tiled_rate())
    return max(rates)


def _tiled_rate() -> float:
    """Intel's AMX, as far as oneDNN reaches it in one large product."""
    square = torch.ones(_TILED_WIDTH, _TILED_WIDTH, dtype=torch.bfloat16)
    return 2 * _TILED_WIDTH**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=50))


def read_rate(threads: int) -> float | None:
    """Bytes a second from main memory."""
    if not (kernels := best_kernels(torch.float32)):
        return None
    measure = kernels.library.read_rate
    measure.restype = c_double
    memory = allocate(_READ_BYTES).fill_(1)
    span = (c_void_p(memory.data_ptr()), c_size_t(len(memory)))
    return max(float(measure(threads, *way, *span)) for way in _WAYS_TO_READ * _TRIES)
