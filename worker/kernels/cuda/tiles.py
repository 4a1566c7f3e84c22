"""How many keys and queries attention takes at a time, so that they fit in shared memory.

A program gets 99 KiB of it on the smaller GPUs from Ampere on, and 64 KiB on a T4.
`python -m tests.cuda.compile_ahead --sizes 75 86` prints what each launch takes.
"""

import torch

SMALLEST_DOT = 16


def padded(size: int) -> int:
    """To a side of a tile."""
    return max(SMALLEST_DOT, 1 << (size - 1).bit_length())


def tile_sides(head_size: int, dtype: torch.dtype, device: torch.device) -> tuple[int, int]:
    """The keys of a tile, and the most rows of queries that fit beside them."""
    width = padded(head_size)
    # Triton has no use for the matrix units of a T4, and keeps each operand there in float32.
    if capability(device) < (8, 0):
        keys = max(min(32, 4096 // width), SMALLEST_DOT)
        return keys, keys
    row_bytes = width * dtype.itemsize
    keys = max(min(64, 16384 // row_bytes), SMALLEST_DOT)
    return keys, min(2 * keys, 32768 // row_bytes)


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)
