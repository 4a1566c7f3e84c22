"""Memory for the kernels: zero at first, resident only once touched, in huge pages if allowed."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_SLAB = 256 << 20


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def allocate(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise MemoryError(f"the system refused {size >> 20} MiB") from None
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=dtype).view(shape)


class Slabs:
    """Lays tensors end to end, since one alone is often smaller than a huge page."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = round_up(count * dtype.itemsize, 64)
        if size > len(self._free):
            self._free = allocate(max(size, _SLAB))
        taken, self._free = self._free[:size], self._free[size:]
        return taken.view(dtype)[:count]
