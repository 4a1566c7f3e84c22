"""How a fast path is tried at start-up, compared with what it stands in for, and passed over.

The paths for one job stand in a row, from the fastest: `attempt(...) or attempt(...) or ...`.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor

from blockq.protocol.errors import SetupError
from blockq.worker.model.cuda.faults import BrokenGpu, check_gpu

logger = logging.getLogger(__name__)

Made = TypeVar("Made")

_FATAL = (SetupError, MemoryError, BrokenGpu)  # no slower path in this process would cure these


class CannotPack(Exception):
    """Why a model does not run on a packed path."""


def attempt(what: str, make: Callable[[], Made]) -> Made | None:
    """`make` builds a path and proves it. None, with a warning, if it fails."""
    try:
        return make()
    except _FATAL:
        raise
    except Exception as error:  # a mismatch, or whatever a compiler or a driver may raise
        check_gpu()
        logger.warning("falling back to a slower path, without %s: %s", what, _cause(error))
        return None


@contextmanager
def no_fallback(problem: str, cure: str) -> Iterator[None]:
    """Around the last path, whose failure stops the worker."""
    try:
        yield
    except _FATAL:
        raise
    except Exception as error:
        check_gpu()
        raise SetupError(f"{problem}: {_cause(error)}; {cure}") from error


def _cause(error: Exception) -> str:
    cause = str(error) if isinstance(error, CannotPack) else f"{type(error).__name__}: {error}"
    return cause[:1000]


def require_close(finding: str, difference: float, tolerance: float) -> None:
    """`difference` is relative. NaN fails."""
    if not difference <= tolerance:
        raise CannotPack(f"{finding} by {difference:.1%}")


def compare(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """By the worst token, so that a long correct prefill cannot hide a wrong decode."""
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    difference = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
    require_close(f"{what} differs from the reference", difference, tolerance)
