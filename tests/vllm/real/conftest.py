"""These tests start the real vLLM that TEST_VLLM names. Each start takes a minute on a CPU."""

import os
from contextlib import contextmanager

import pytest

from blockq import Client
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(1800))


@pytest.fixture(scope="session")
def serve():
    """Gives a client and its pipeline."""

    @contextmanager
    def serve(model, engine_args="", **settings):
        settings |= {"engine": "vllm", "engine_path": os.environ.get("TEST_VLLM", "vllm")}
        plan = Plan.of(model=model, engine_args=f"--enforce-eager {engine_args}", **settings)
        with Pipeline(plan) as pipeline, Client(pipeline.url) as client:
            yield client, pipeline

    return serve
