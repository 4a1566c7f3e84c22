"""A private pipeline, for a script or a notebook."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from blockq.producer.sdk.client import Client
from blockq.settings.engine import DEFAULT_MODEL
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan

_Name = str | os.PathLike[str]


class PipelineClient(Client):
    """Its waits raise SetupError once the pipeline has given up on a role."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.url, pipeline.plan.queue.queue)
        self._core.watcher.guard = pipeline.supervisor.check


@contextmanager
def local(model: _Name | Sequence[_Name] = DEFAULT_MODEL, **settings: Any) -> Iterator[Client]:
    """Start Redis, an aggregator and workers, and give a client of them once the model is loaded.

    `settings` are the aggregator's and the worker's flags (`dtype="float32"`, `block_size=8`),
    `workers`, `queue`, `redis` to use a running server, and `data_dir` to keep the queue.
    `model` and `alias` may be lists, and `lora` a dict of adapters' folders by their names.
    """
    given = model if isinstance(model, list | tuple) else [model]
    models = [str(each) for each in given if each is not None]
    plan = Plan.of(**settings).serving(models or [DEFAULT_MODEL])
    with Pipeline(plan) as pipeline, PipelineClient(pipeline) as client:
        yield client
