from contextlib import closing

import pytest

from blockq.producer.sdk.core import Core
from tests.http.conftest import api, echo_pipeline, gate, gateway, own_redis, services

__all__ = ["api", "echo_pipeline", "gate", "gateway", "own_redis", "services"]


@pytest.fixture
def core(redis_url, queue):
    with closing(Core(redis_url, queue)) as core:
        yield core
