"""A private pipeline, for a script or a notebook."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from blockq.producer.client import Client
from blockq.settings.engine import DEFAULT_MODEL
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan


@contextmanager
def local(model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> Iterator[Client]:
    """Start Redis, an aggregator and workers, and give a client of them once the model is loaded.

    `settings` are the aggregator's and the worker's flags (`dtype="float32"`, `block_size=8`),
    `workers`, `queue`, `redis` to use a running server, and `data_dir` to keep the queue.
    """
    plan = Plan.of(model=model, **settings)
    with Pipeline(plan) as pipeline, Client(pipeline.url, plan.queue.queue) as client:
        yield client
