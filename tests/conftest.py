"""One real Redis for the whole run, and a queue of its own for each test."""

import atexit
import gc
import itertools
import os
import shutil

import pytest
from hypothesis import settings

from blockq import Client
from blockq.store.link import Link
from tests.selection import LONGEST
from tests.support.roles import Roles
from tests.support.s3 import s3 as s3
from tests.support.s3 import s3_server as s3_server
from tests.support.servers import RedisServer

# Triton reads this when it is first imported, which transformers may cause at any time.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.setdefault("GOMP_SPINCOUNT", "20000")  # as a worker does, before torch loads
# Several files run at a time, and threads that wait for each other would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

_QUEUE_NUMBERS = itertools.count()

gc.disable()


def pytest_collection_modifyitems(items):
    places = {path: place for place, path in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


def pytest_collection_finish():
    """What torch and transformers have imported stays, and need not be searched for garbage."""
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # or else Triton reports leaks


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder for `tiny_model`, so that each is made once."""
    return tmp_path_factory.mktemp("models")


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
