import pytest

from tests.cli.conftest import blockq, command, on_queue, own_surroundings, start
from tests.kept.staff import Runners, WatchedEcho

__all__ = ["blockq", "command", "on_queue", "own_surroundings", "start"]


@pytest.fixture
def engine(roles):
    """That of a worker, behind an aggregator."""
    roles.aggregator()
    engine = WatchedEcho()
    engine.stop = roles.worker(engine)
    return engine


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def runners(redis_url, queue):
    runners = Runners(redis_url, queue)
    yield runners
    runners.close()


@pytest.fixture
def runner(runners, store):
    """The function that stops it."""
    return runners.start(store)
