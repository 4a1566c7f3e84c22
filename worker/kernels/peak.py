"""Measures this CPU's limits, for the benchmark. Both give None without the C kernels."""

from ctypes import c_double, c_size_t, c_void_p

import torch

from blockq.worker.kernels.cpu import best_kernels
from blockq.worker.kernels.memory import allocate

_TRIES = 8
_READ_BYTES = 512 << 20  # more than a last-level cache holds


def arithmetic_rate(dtype: str, threads: int) -> float | None:
    """FLOP/s in registers: of bfloat16 if that is asked for and the CPU has it, else of float32."""
    if not (kernels := best_kernels(getattr(torch, dtype))):
        return None
    measure = kernels.library.arithmetic_rate
    measure.restype = c_double
    return max(float(measure(threads)) for _ in range(_TRIES))


def read_rate(threads: int) -> float | None:
    """Bytes a second from main memory."""
    if not (kernels := best_kernels(torch.float32)):
        return None
    measure = kernels.library.read_rate
    measure.restype = c_double
    memory = allocate(_READ_BYTES).fill_(1)
    span = (c_void_p(memory.data_ptr()), c_size_t(len(memory)))
    return max(float(measure(threads, *span)) for _ in range(_TRIES))
