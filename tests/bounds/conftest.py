import threading

import pytest

from blockq.producer.gateway.routes import inference
from tests.http.conftest import own_redis, services  # noqa: F401
from tests.support.servers import eventually

KEYS = "ann:ann,bob:bob"


def key(tenant):
    return {"authorization": f"Bearer {tenant}"}


class HeavyTurn:
    """While it is entered, a call of Ann's is in the middle of its heavy work."""

    def __init__(self, gateway, monkeypatch):
        self._gateway, self._begun, self._over = gateway, threading.Event(), threading.Event()
        parse = inference.parse_json

        def stalling(content):
            if content.startswith(b"stall"):
                self._begun.set()
                self._over.wait(60)
            return parse(content)

        monkeypatch.setattr(inference, "parse_json", stalling)

    def __enter__(self):
        call = {"content": b"stall".ljust(1 << 20), "headers": key("ann")}
        post = self._gateway.http.post
        self._caller = threading.Thread(target=post, args=["/v1/completions"], kwargs=call)
        self._caller.start()
        eventually(self._begun.is_set)

    def __exit__(self, *_):
        self._over.set()
        self._caller.join()


@pytest.fixture
def gateway(services):  # noqa: F811
    return services.gateway(api_keys=KEYS)


@pytest.fixture
def heavy_turn(gateway, monkeypatch):
    return HeavyTurn(gateway, monkeypatch)
