"""Every route, from the app's own list: at its limits it takes turns, and past them it refuses."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import pytest

from blockq.producer.gateway.app import routers
from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.door import SMALL_BYTES
from blockq.producer.gateway.router import RouteTable
from blockq.producer.openai.calls import MOST_PROMPTS
from blockq.producer.openai.embeddings import MOST_INPUTS
from blockq.producer.sdk.core import Core
from blockq.protocol import limits
from blockq.settings.http import GatewaySettings
from blockq.store.gateways import TenantWork, gateway_work
from tests.bounds.conftest import KEYS, key
from tests.bounds.shapes import TURN
from tests.support.servers import eventually

RERANK = "documents", "a", MOST_INPUTS, {"query": "a"}
RESPONSE = "input", TURN, limits.MESSAGES, {}
# For each route that takes a large body: the list that multiplies its work, an item, their most.
LISTS = {
    "/v1/completions": ("prompt", "a", MOST_PROMPTS, {}),
    "/v1/chat/completions": ("messages", TURN, limits.MESSAGES, {}),
    "/v1/embeddings": ("input", "a", MOST_INPUTS, {}),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RERANK),
    **dict.fromkeys(("/v1/responses", "/v1/responses/input_tokens"), RESPONSE),
}


@pytest.fixture
def routes(redis_url):
    """Each route's bound, by its method and path."""
    with closing(Core(redis_url, "default")) as core:
        table = RouteTable(routers(Backend(core, GatewaySettings())))
    return {f"{route.methods[0]} {route.path}": route.bound for route in table.routes}


def test_every_route_takes_a_body_up_to_its_limit_and_refuses_more_unread(services, routes):
    gateway = services.gateway(max_body_mb=1, max_file_mb=2)
    bounds = {
        "small": (SMALL_BYTES, b"65536 bytes"),
        "json": (1 << 20, b"--max-body-mb"),
        "file": ((2 << 20) + SMALL_BYTES, b"--max-file-mb"),
    }
    for route, bound in routes.items():
        (method, path), (most, words) = re.sub("{.*?}", "x", route).split(), bounds[bound.body]
        assert gateway.http.request(method, path, content=b" " * most).status_code != 413, route
        with socket.create_connection(("127.0.0.1", gateway.port), timeout=60) as connection:
            head = f"{method} {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {most + 1}"
            connection.sendall(f"{head}\r\n\r\n".encode())
            reply = connection.makefile("rb").read()
        assert reply.startswith(b"HTTP/1.1 413") and words in reply, route


def test_every_large_call_at_its_limit_waits_for_its_tenants_turn_alone(
    echo_pipeline, gateway, heavy_turn, link, routes
):
    def post(path, extra):
        name, item, most, rest = LISTS[path]
        body = msgspec.json.encode({name: [item] * (most + extra), **rest})
        return gateway.http.post(path, content=body, headers=key("ann"))

    paths = [route.split()[1] for route, bound in routes.items() if bound.body == "json"]
    with ThreadPoolExecutor(len(paths)) as pool:
        with heavy_turn:
            replies = [pool.submit(post, path, 0) for path in paths]
            eventually(lambda: gateway_work(link) == [TenantWork("ann", 1, len(paths))])
            for tenant, prompt in ("ann", "a"), ("bob", "a"), ("bob", "a" * (1 << 20)):
                reply = gateway.http.post(
                    "/v1/completions", json={"prompt": prompt}, headers=key(tenant)
                )
                assert reply.json()["choices"][0]["text"] == prompt
        assert [reply.result().status_code for reply in replies] == [200] * len(paths)
    for path in paths:
        refusal = post(path, 1)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (413, LISTS[path][0])
        assert str(LISTS[path][2]) in refusal.json()["error"]["message"]
    eventually(lambda: not gateway_work(link))


def test_every_route_of_a_large_stored_response_waits_for_the_turn_too(
    echo_pipeline, gateway, heavy_turn, link, routes
):
    def call(method, path, body=None):
        return gateway.http.request(method, path, json=body, headers=key("ann"))

    first = call("POST", "/v1/responses", {"input": [TURN] * 2000, "background": True}).json()["id"]
    eventually(lambda: call("GET", f"/v1/responses/{first}").json()["status"] == "completed")
    calls = [route.replace("{response_id}", first).split() for route in routes if "{resp" in route]
    calls.sort(key=lambda one: one[0] == "DELETE")
    reference = {"id": f"msg_{first.removeprefix('resp_')}_0"}
    for body in ({"previous_response_id": first}, {"input": [reference]}):
        calls.insert(0, ["POST", "/v1/responses", body])
    with ThreadPoolExecutor(len(calls)) as pool, heavy_turn:
        replies = [pool.submit(call, *one) for one in calls[:-1]]
        eventually(lambda: gateway_work(link) == [TenantWork("ann", 1, len(calls) - 1)])
        replies.append(pool.submit(call, *calls[-1]))
        eventually(lambda: gateway_work(link) == [TenantWork("ann", 1, len(calls))])
    assert [reply.result().status_code for reply in replies] == [200] * len(calls)


def test_call_whose_caller_has_gone_leaves_the_line_and_is_never_sent(gateway, heavy_turn, link):
    body = msgspec.json.encode({"prompt": ["a"] * MOST_PROMPTS})
    head = "POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer ann\r\nContent-Length: "
    with heavy_turn:
        with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
            connection.sendall(f"{head}{len(body)}\r\n\r\n".encode() + body)
            eventually(lambda: gateway_work(link) == [TenantWork("ann", 1, 1)])
        eventually(lambda: gateway_work(link) == [TenantWork("ann", 1, 0)])
    eventually(lambda: not gateway_work(link))
    assert not link.call("EXISTS", link.keys["in:interactive"])


def test_tenants_large_calls_wait_while_it_holds_its_memory(services, roles, link):
    gateway = services.gateway(api_keys=KEYS, max_held_mb=1)

    def post(tenant):
        body = {"prompt": "a" * 600_000}
        return gateway.http.post("/v1/completions", json=body, headers=key(tenant)).status_code

    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(post, tenant) for tenant in ("ann", "ann", "ann", "bob")]
        eventually(lambda: link.call("XLEN", link.keys["in:interactive"]) == 2)
        eventually(lambda: gateway_work(link) == [TenantWork("ann", 0, 2)])
        roles.aggregator()
        roles.worker()
        assert [reply.result() for reply in replies] == [200] * 4
    eventually(lambda: not link.call("KEYS", link.keys.out("*")))  # large, and delivered


def test_conversation_cannot_grow_past_its_limit(echo_pipeline, gateway, monkeypatch):
    def follow(previous, count):
        body = {"previous_response_id": previous, "input": [TURN] * count}
        return gateway.http.post("/v1/responses", json=body, headers=key("ann")).json()

    first = follow(None, 9)["id"]
    monkeypatch.setattr(limits, "MESSAGES", 12)
    assert "conversation of 13 items; the limit is 12" in follow(first, 3)["error"]["message"]
    full = follow(first, 2)["id"]
    assert follow(full, 0)["error"]["param"] == "previous_response_id"
    monkeypatch.setattr(limits, "MESSAGES", 1)  # as if an earlier release had stored it
    listed = gateway.http.get(f"/v1/responses/{full}/input_items", headers=key("ann")).json()
    assert len(listed["data"]) == 12
