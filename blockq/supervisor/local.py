"""A private pipeline, for a script or a notebook."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from blockq.producer.client import Client
from blockq.settings.engine import DEFAULT_MODEL
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan


class PipelineClient(Client):
    """Its waits raise SetupError once the pipeline has given up on a role."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.url, pipeline.plan.queue.queue)
        self._core.watcher.guard = pipeline.supervisor.check


@contextmanager
def local(model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> Iterator[Client]:
    """Start Redis, an aggregator and workers, and give a client of them once the model is loaded.

    `settings` are the aggregator's and the worker's flags (`dtype="float32"`, `block_size=8`),
    `workers`, `queue`, `redis` to use a running server, and `data_dir` to keep the queue.
    """
    with Pipeline(Plan.of(model=model, **settings)) as pipeline, PipelineClient(pipeline) as client:
        yield client
