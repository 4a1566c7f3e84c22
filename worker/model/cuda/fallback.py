"""How a fast path is tried at start-up, and passed over."""

import logging
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from blockq.worker.model.stock.packing import CannotPack

logger = logging.getLogger(__name__)

Made = TypeVar("Made")


def attempt(what: str, make: Callable[[], Made]) -> Made | None:
    try:
        return make()
    except Exception as error:  # a mismatch, or whatever a compiler or a driver may raise
        cause = str(error) if isinstance(error, CannotPack) else f"{type(error).__name__}: {error}"
        logger.warning("falling back to a slower path, without %s: %s", what, cause[:1000])
        return None


def compare(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """By the worst token, so that a long correct prefill cannot hide a wrong decode."""
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    difference = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
    if not difference <= tolerance:
        raise CannotPack(f"{what} differs from the reference by {difference:.1%}")
