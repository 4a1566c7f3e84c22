"""What answers `blockq run`: a private pipeline, or the one behind `--redis`."""

import logging
from contextlib import ExitStack
from functools import cached_property

from blockq.producer.job.table.backend import QueueBackend
from blockq.producer.sdk.client import Client
from blockq.producer.sdk.core import Core
from blockq.protocol.catalog import Catalog
from blockq.supervisor.local import PipelineClient
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan
from blockq.worker.engine.factory import expected_model

log = logging.getLogger(__name__)


class Private:
    """Started at first need, so that a file with nothing left to do loads no model."""

    outlives_run = False

    def __init__(self, plan: Plan, cleanup: ExitStack) -> None:
        self._plan, self._cleanup = plan, cleanup
        self._queue: QueueBackend | None = None  # once it has started
        engine = plan.engine
        self._changes = [x for x in (engine.dtype, engine.quantize) if x not in ("auto", "none")]
        self.precision = "".join(f" {change}" for change in self._changes)

    @cached_property
    def _catalog(self) -> Catalog:
        """As the model's files have it, until its worker has said."""
        found = {name: expected_model(each) for name, each in self._plan.engines.items()}
        known = {partition: model for partition, model in found.items() if model}
        return Catalog(known if len(known) == len(found) else {})

    @cached_property
    def _pipeline(self) -> Pipeline:
        return self._cleanup.enter_context(Pipeline(self._plan))

    @cached_property
    def _core(self) -> Core:
        core = Core(self._pipeline.url, self._plan.queue.queue)
        self._cleanup.callback(core.close)
        self._queue = QueueBackend(core)
        return core

    def client(self) -> Client:
        return self._cleanup.enter_context(PipelineClient(self._pipeline))

    def connect(self) -> Core:
        return self._core

    def check(self) -> None:
        if self._queue:
            self._pipeline.supervisor.check()

    def model(self) -> str:
        """With the settings that change its answers."""
        engine = self._plan.engine
        words = [*self._changes, *map("=".join, engine.adapters.items())]
        return f"{engine.model} ({', '.join(words)})" if words else engine.model

    def names(self) -> list[str]:
        return [self._plan.engine.model, *self._plan.engine.adapters, *self._plan.extra_models]

    def catalog(self, fresh: bool = False) -> Catalog:
        if fresh and self._queue:
            self._catalog = self._queue.catalog(fresh)
        return self._catalog

    def prefix_digest(self, name: str) -> str:
        return ""  # a private queue has no named prompts

    def circumstances(self) -> object:
        """What changes its answers, beyond the identities of its models."""
        return self._plan.engine.upstream, self._plan.engine.kv_dtype


class Shared(QueueBackend):
    def __init__(self, url: str, queue: str, cleanup: ExitStack) -> None:
        super().__init__(Core(url, queue))
        self._url, self._queue, self._cleanup = url, queue, cleanup
        cleanup.callback(self._core.close)
        self.model()  # a wrong address fails here, before an output is made

    def client(self) -> Client:
        return self._cleanup.enter_context(Client(self._url, self._queue))

    def circumstances(self) -> object:
        """A model that is known only by its name may be another one on another queue."""
        models = self.catalog().models.values()
        return sorted({(each.precision or f"{self._url} {self._queue}") for each in models})
