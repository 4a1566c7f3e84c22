"""One real Redis for the whole run, and a queue of its own for each test."""

import itertools
import os
import shutil

import pytest
from hypothesis import settings

from blockq import Client
from blockq.store.link import Link
from tests.support.roles import Roles
from tests.support.servers import RedisServer

# Triton reads this when it is first imported, which transformers may cause at any time.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.setdefault("GOMP_SPINCOUNT", "20000")  # as a worker does, before torch loads

_QUEUE_NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(shared_redis):
    return shared_redis.url


@pytest.fixture
def queue():
    return f"test{next(_QUEUE_NUMBERS)}"


@pytest.fixture
def link(redis_url, queue):
    link = Link(redis_url, queue)
    yield link
    link.close()


@pytest.fixture
def client(redis_url, queue):
    with Client(redis_url, queue) as client:
        yield client


@pytest.fixture
def roles(redis_url, queue):
    roles = Roles(redis_url, queue)
    yield roles
    roles.close()


@pytest.fixture
def echo_pipeline(roles):
    """An aggregator, and a worker that repeats each prompt."""
    roles.aggregator()
    roles.worker()
