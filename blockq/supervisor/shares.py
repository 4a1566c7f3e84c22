"""Divides a GPU's memory between the workers on it, before any has loaded its model."""

import logging
from collections.abc import Sequence

from blockq.settings.engine import EngineSettings
from blockq.worker.gpus import gpu_memory

log = logging.getLogger(__name__)

_FOR_EACH = 1536 << 20  # bytes: what CUDA takes for a process, and the steps of a small model


def memory_shares(engines: Sequence[EngineSettings]) -> list[float]:
    """Each gets what any process needs, and of the rest a part by the size of its weights."""
    equal = [1 / len(engines)] * len(engines)
    if len({engine.model for engine in engines}) == 1:
        return equal
    memory = gpu_memory() * engines[0].gpu_share
    if (rest := memory - _FOR_EACH * len(engines)) <= 0:
        return equal
    try:
        from blockq.worker.model.source.size import weight_bytes  # late, as it needs an extra

        weights = [weight_bytes(engine.model, engine.dtype) for engine in engines]
    except Exception as error:  # the hub's client and its transport share no base class
        log.warning("the models get equal parts of a GPU, since a size is unknown: %s", error)
        return equal
    return [(_FOR_EACH + rest * own / sum(weights)) / memory for own in weights]
