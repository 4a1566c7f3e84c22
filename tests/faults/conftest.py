import pytest

from blockq import Client
from tests.support.processes import Processes
from tests.support.servers import RedisServer


@pytest.fixture
def server(request, tmp_path):
    """A Redis of this test's own, with AOF unless the test asks for other options."""
    options = getattr(request, "param", ("--appendonly", "yes"))
    with RedisServer(tmp_path / "redis", *options) as server:
        yield server


@pytest.fixture
def redis_url(server):
    return server.url


@pytest.fixture
def processes(redis_url, queue, tmp_path):
    with Processes(redis_url, queue, tmp_path) as processes:
        yield processes
    assert "Traceback" not in processes.log.read_text()


@pytest.fixture
def stranger(redis_url, queue):
    """A client that cannot send a lost request again, as it has only the id."""
    with Client(redis_url, queue) as client:
        yield client
