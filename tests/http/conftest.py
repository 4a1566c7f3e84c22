import warnings

import pytest

from tests.http.services import CallingEngine, Services
from tests.support.servers import RedisServer


@pytest.fixture
def services(redis_url, queue):
    with Services(redis_url, queue) as services:
        yield services


@pytest.fixture
def gateway(services):
    return services.gateway()


@pytest.fixture
def api(gateway):
    return gateway.api()


@pytest.fixture
def echo_pipeline(roles):
    """It answers to the made-up name that these tests send."""
    roles.aggregator()
    roles.worker(alias="any")


@pytest.fixture
def gate(roles):
    """A pipeline whose engine holds back every request whose prompt has `hold` in it."""
    engine = CallingEngine()
    roles.aggregator()
    roles.worker(engine)
    return engine


@pytest.fixture
def own_redis(tmp_path):
    with RedisServer(tmp_path / "redis", "--appendonly", "yes") as server:
        yield server


@pytest.fixture(autouse=True)
def _legacy_completions():
    """The official client marks `completions.create` as deprecated, with just that word."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)
