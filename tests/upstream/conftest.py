import pytest

from blockq.settings.engine import EngineSettings
from blockq.worker.engine.upstream import retry
from blockq.worker.engine.upstream.engine import UpstreamEngine
from tests.upstream.mock_server import MockServer


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.005)
    monkeypatch.setattr(retry, "_LONGEST_DELAY", 0.02)


@pytest.fixture
def server():
    server = MockServer()
    server.start()
    yield server
    server.stop()


@pytest.fixture
def connect():
    engines = []

    def connect(url, model="m", **settings):
        engines.append(UpstreamEngine(EngineSettings(upstream=url, model=model, **settings)))
        return engines[-1]

    yield connect
    for engine in engines:
        engine.close()
