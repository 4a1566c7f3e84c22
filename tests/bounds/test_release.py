"""What a call holds is free when it ends, and does not wait for the garbage collector."""

import gc
import socket

import msgspec
import pytest
from starlette.requests import Request

from blockq.producer.sdk.sender import Outgoing
from tests.support.servers import eventually

CALLS = {"/v1/completions": "prompt", "/v1/responses": "input"}


@pytest.fixture
def alive():
    """How many calls and requests there are. Nothing collects cycles meanwhile."""

    def count():
        return sum(type(one) in (Request, Outgoing) for one in gc.get_objects())

    gc.collect()
    gc.disable()
    before = count()
    yield lambda: count() - before
    gc.enable()


@pytest.mark.parametrize("stream", [False, True])
def test_ended_calls_leave_nothing_in_cycles(services, roles, link, alive, stream):
    gateway, hasty = services.gateway(), services.gateway(outage_seconds=0)

    def each(through, status, **fields):
        for path, name in CALLS.items():
            body = {name: "a" * 400_000, "stream": stream, **fields}
            if status:
                assert through.http.post(path, json=body).status_code == status
            else:
                leave(path, msgspec.json.encode(body))
            eventually(lambda: not alive(), 10)

    def leave(path, body):
        with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
            head = f"POST {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall(head.encode() + body)
            eventually(lambda: link.call("XLEN", link.keys["in:interactive"]))
        eventually(lambda: not link.call("XLEN", link.keys["in:interactive"]))

    each(hasty, 503)
    each(gateway, None)
    each(gateway, 400, temperature=-1)
    roles.aggregator()
    roles.worker()
    each(gateway, 200)
    each(gateway, 400, logit_bias={"1": 1})  # which the worker refuses
