"""The upstream engine, with a server of its own."""

import gc
import logging
import re
import shlex
import threading
import time
from dataclasses import replace

from blockq.protocol.errors import SetupError
from blockq.protocol.fields import Priority
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.contract import EngineLoad, Event, Room
from blockq.worker.engine.upstream.connections import most_connections
from blockq.worker.engine.upstream.engine import UpstreamEngine
from blockq.worker.engine.vllm.arguments import EngineArguments
from blockq.worker.engine.vllm.choice import find_program, unless_needed
from blockq.worker.engine.vllm.command import plan_launch
from blockq.worker.engine.vllm.keeper import ServerKeeper
from blockq.worker.engine.vllm.traits import ModelTraits, read_traits
from blockq.worker.gpus import has_gpu_torch
from blockq.worker.model.source.identity import read_model

logger = logging.getLogger(__name__)

# A call may wait long in a full server, and it is the keeper that notices a hung one.
_CALL_SECONDS = 3600.0
_LACKS_MODEL = re.compile(r"architecture.*(not |un)supported|unsupported.*architecture", re.I)


def start_vllm(
    settings: EngineSettings, stall_seconds: float, stop: threading.Event
) -> "VllmEngine | str":
    """Or else why our own engine should run the model. Raises SetupError if that cannot either."""
    traits = read_traits(settings.model)
    if traits.pooling_heads % settings.tensor_parallel:  # the flag is for a larger model beside it
        logger.info("%s takes one GPU, as its heads cannot be split evenly", settings.model)
        settings = replace(settings, tensor_parallel=1)
    optional = settings.engine == "auto" and settings.tensor_parallel == 1
    if reason := traits.obstacle or (traits.drawback if optional else ""):
        return unless_needed(settings, reason)
    why = "--engine vllm is given" if settings.engine == "vllm" else "there is a GPU"
    logger.info("running %s with vLLM, since %s", settings.model, why)
    gc.enable()  # each look at the loading server leaves garbage, perhaps for hours
    try:
        return VllmEngine(settings, traits, stall_seconds, stop)
    except SetupError as error:
        if not optional or settings.engine_words:  # which may be the cause
            raise
        if not (has_gpu_torch() or _LACKS_MODEL.search(str(error))):
            raise  # a full GPU or an old driver is no reason to go on with a CPU
        return str(error)


def _identity(settings: EngineSettings) -> str:
    """Of the files that it has loaded, if they lie where ours would."""
    model = read_model(settings)
    return model.identities[model.name] if model else f"vllm-{settings.model}"


class VllmEngine(UpstreamEngine):
    def __init__(
        self,
        settings: EngineSettings,
        traits: ModelTraits,
        stall_seconds: float,
        stop: threading.Event,
    ) -> None:
        """Returns once the model is loaded. Raises Unavailable if `stop` is set before."""
        program = find_program(settings)
        assert program
        launch = plan_launch(program, settings, traits)
        ours = launch.words[: len(launch.words) - len(settings.engine_words)]  # those may be secret
        logger.debug("starting %s", shlex.join(ours))
        patience = min(stall_seconds, settings.upstream_timeout)
        if settings.upstream_timeout == EngineSettings().upstream_timeout:
            settings, patience = replace(settings, upstream_timeout=_CALL_SECONDS), stall_seconds
        settings = replace(settings, upstream_kind="vllm")
        # Further arguments can make an embedder or a reranker of a model that writes text.
        kinds = ModelTraits().kinds if traits.only_text and settings.engine_words else traits.kinds
        self._started = False
        most_connections()  # the server inherits the limit
        self._keeper = keeper = ServerKeeper(launch, settings, kinds, patience, self._silence)
        try:
            keeper.wait_until_ready(stop)
            super().__init__(settings, keeper.own)
        except BaseException:
            keeper.close()
            raise
        self._started = True
        self.info = replace(
            self.info,
            identity=EngineArguments(settings).identity(_identity(settings)),
            device=launch.device,
            dtype=keeper.dtype,
            kinds=keeper.kinds,
            adapters=tuple(settings.adapters),
        )

    def busy(self) -> bool:
        return super().busy() or self._keeper.failure is not None

    def step(self) -> list[Event]:
        if self._keeper.failure:
            raise self._keeper.failure
        return super().step()

    def load(self) -> EngineLoad:
        load = super().load()
        return load if self._keeper.ready.is_set() else replace(load, paused="vLLM is restarting")

    def room(self, priority: Priority) -> Room:
        return super().room(priority) if self._keeper.ready.is_set() else Room(0, 0)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._keeper.close()

    def _path(self) -> str:
        return f"vLLM with {self._server.slots} slots"

    def _silence(self) -> float:
        waits = self._started and (self._subtasks or self._health.in_doubt)
        return time.monotonic() - self._server.heard_at if waits else 0.0
