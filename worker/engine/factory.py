"""Chooses the engine for a worker's settings. Imports are late: only local models need torch."""

import logging
import os
import threading
from dataclasses import replace
from typing import Any

from msgspec import structs

from blockq.protocol.catalog import ServedModel
from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings, is_echo
from blockq.settings.extras import missing_extra
from blockq.settings.queue import WorkerSettings
from blockq.worker.engine.contract import Engine
from blockq.worker.engine.vllm.arguments import EngineArguments
from blockq.worker.engine.vllm.choice import obstacle
from blockq.worker.gpus import has_gpu_torch
from blockq.worker.model.stock.quick_import import quick_imports

logger = logging.getLogger(__name__)


def build_engine(
    settings: EngineSettings,
    worker: WorkerSettings | None = None,
    stop: threading.Event | None = None,
) -> Engine[Any]:
    """Raises Unavailable if `stop` is set while vLLM loads."""
    before = None if settings.upstream else expected_model(settings)
    engine = _choose_engine(settings, worker or WorkerSettings(), stop or threading.Event())
    engine.info = replace(engine.info, aliases=settings.aliases)
    if settings.upstream or (is_echo(settings.model) and settings.engine != "vllm"):
        return engine
    if model := expected_model(settings):  # loading may have fetched its files
        if before and _has_changed(before, model):
            engine.close()
            raise SetupError(f"the files of {model.name!r} changed as it loaded: start again")
        named = (each for each in (engine.info.dtype, settings.quantize) if each != "none")
        engine.info = replace(
            engine.info,
            identities=model.identities,
            chat=model.chat,
            revision=model.revision,
            precision=", ".join(named),
        )
    return engine


def expected_model(settings: EngineSettings) -> ServedModel | None:
    """What a worker would offer, with no `kinds`. It loads nothing, and imports no torch.

    None if only the worker can tell: behind --upstream, or if the model is not downloaded yet.
    """
    if settings.upstream:
        return None
    if is_echo(name := settings.model):
        return ServedModel(name, aliases=settings.aliases, identities={name: name}, chat=True)
    try:
        from blockq.worker.model.source.identity import read_model
    except ModuleNotFoundError:  # building the engine says what to install
        return None
    if not (model := read_model(settings)):
        return None
    identity = EngineArguments(settings).identity
    identities = {name: identity(each) for name, each in model.identities.items()}
    return structs.replace(model, identities=identities)


def _has_changed(before: ServedModel, after: ServedModel) -> bool:
    """Then nobody knows which weights were loaded. The hub's cache only gains files."""
    if os.path.exists(os.path.expanduser(after.name)):
        return before != after
    old, new = ([each.partition("+")[2] for each in m.identities.values()] for m in (before, after))
    return old != new


def _choose_engine(
    settings: EngineSettings, worker: WorkerSettings, stop: threading.Event
) -> Engine[Any]:
    if settings.upstream:
        from blockq.worker.engine.upstream.engine import UpstreamEngine

        return UpstreamEngine(settings)
    if not (reason := obstacle(settings)):
        from blockq.worker.engine.vllm.engine import start_vllm

        if not isinstance(started := start_vllm(settings, worker.stall_seconds, stop), str):
            return started
        reason = started
        if settings.device == "auto" and not has_gpu_torch():
            logger.warning("torch has no CUDA here, so %s runs on the CPU", settings.model)
            settings = replace(settings, device="cpu")
    if is_echo(settings.model):
        from blockq.worker.engine.echo import EchoEngine

        return EchoEngine(settings)
    logger.info("running %s with blockq's own engine, since %s", settings.model, reason)
    if settings.engine_words:
        logger.warning("--engine-args is not used, as it is for vLLM")
    # Read when torch loads. By default an idle thread spins for milliseconds, on a core that
    # Redis and the publisher need.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    with quick_imports():
        return _native_engine(settings)


def _native_engine(settings: EngineSettings) -> Engine[Any]:
    try:
        from blockq.worker.engine.local.startup import build_local_engine
        from blockq.worker.engine.pooling.engine import build_pooling_engine
        from blockq.worker.model.cuda.faults import watch_gpu
        from blockq.worker.model.source.sentence_transformers.modules import pools
    except ModuleNotFoundError as error:
        raise missing_extra("worker", "running a model", error.name) from None
    settings = watch_gpu(settings)
    if not pools(settings.model):
        return build_local_engine(settings)
    if settings.lora:
        raise SetupError(f"--lora needs a model that writes text, and {settings.model} does not")
    return build_pooling_engine(settings)
