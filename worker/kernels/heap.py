"""The C library's heap. It needs no torch, which the child that tokenizes is spared."""

import ctypes
from contextlib import suppress


def trim_heap() -> None:
    """Hands freed memory back to the system, which glibc does not do of its own accord."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
