"""Sets up a process whose threads do light and heavy work for several tenants, side by side."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_for_threads() -> None:
    sys.setswitchinterval(0.001)  # light work makes many calls, and waits for the GIL after each
    # Or glibc keeps, for each thread, the memory of the largest request that it has ever had.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)
