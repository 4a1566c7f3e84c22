"""Chooses the fastest path on which a model gives the right logits."""

import logging

from blockq.settings.engine import EngineSettings
from blockq.worker.model import probe
from blockq.worker.model.attention import CannotPack, packed_context, trace_layers
from blockq.worker.model.kv import TorchKV, count_pages
from blockq.worker.model.load import LoadedModel
from blockq.worker.model.protocol import Runner
from blockq.worker.model.runner import GeneralRunner

logger = logging.getLogger(__name__)


def build_runner(loaded: LoadedModel, settings: EngineSettings) -> Runner | None:
    """None if the model cannot run packed. Otherwise the runner owns the weights from now on."""
    try:
        return _general_runner(loaded, settings)
    except CannotPack as reason:
        logger.warning("%s runs in padded batches: %s", settings.model, reason)
        return None


def prepare_padded(loaded: LoadedModel, settings: EngineSettings) -> None:
    """Makes `loaded.module` faster in place, for padded batches."""


def _general_runner(loaded: LoadedModel, settings: EngineSettings) -> Runner:
    module = loaded.module
    shapes = trace_layers(module)
    context = packed_context(loaded.config, loaded.context)

    def runner(page_count: int) -> Runner:
        kv = TorchKV(shapes, page_count, loaded.dtype, loaded.device)
        return GeneralRunner(module, kv, context, settings, "general, torch attention")

    probe.check(runner(probe.PAGES), loaded.config, probe.plain_logits(module), loaded.dtype)
    return runner(count_pages(TorchKV.page_bytes(shapes, loaded.dtype), context, settings))
