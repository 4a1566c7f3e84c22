"""Small calls take no thread and share their trips to Redis, yet each stays its own."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from blockq.producer.gateway.backend import Backend
from blockq.producer.gateway.coalescer import Coalescer
from blockq.producer.gateway.turns import Turns
from blockq.producer.gateway.visit import Visit
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import BATCH_REQUESTS, Sender
from blockq.protocol.errors import Unavailable
from blockq.settings.http import GatewaySettings
from blockq.store.link import Link
from blockq.store.queue import results
from tests.bounds.conftest import key
from tests.support.servers import eventually


def shared(work, items):
    """The outcome of each item, whose first letter is its tenant."""

    async def main():
        turns, outcomes = Turns(1 << 20), []
        coalescer = Coalescer(turns, work)
        for item in items:
            with Visit(turns, item[0], asyncio.Future()):
                outcomes.append(coalescer.add(item))
        with turns.threads:
            return await asyncio.gather(*outcomes, return_exceptions=True)

    return asyncio.run(main())


def test_tenant_with_a_long_line_leaves_room_in_the_next_trip():
    items, trips = [f"a{number}" for number in range(1000)] + ["b"], []
    assert shared(lambda some: trips.append(some) or some, items) == items
    assert "b" in trips[0]
    assert len(trips) < 20


def test_trip_that_fails_does_not_end_the_later_ones():
    items = [f"a{number}" for number in range(100)]
    outcomes = shared(lambda some: 1 / 0 if "a0" in some else some, items)
    assert isinstance(outcomes[1], ZeroDivisionError)
    assert outcomes[-1] == "a99"


def test_calls_that_share_a_trip_get_their_own_answers(gateway, echo_pipeline, monkeypatch):
    trips, added, over = [], [], threading.Event()
    send, add = Sender.send, Coalescer.add

    def held(sender, requests, seconds):
        trips.append(len(requests))
        over.wait(60)
        return send(sender, requests, seconds)

    def post(tenant, body):
        reply = gateway.http.post("/v1/completions", json=body, headers=key(tenant)).json()
        return reply["error"]["code"] if "error" in reply else [c["text"] for c in reply["choices"]]

    monkeypatch.setattr(Sender, "send", held)
    monkeypatch.setattr(Coalescer, "add", lambda *given: added.append(1) or add(*given))
    calls = [
        ("ann", {"prompt": "first"}, ["first"]),
        ("ann", {"prompt": "a", "id": "same"}, ["a"]),
        ("ann", {"prompt": "a", "id": "same"}, ["a"]),
        ("ann", {"prompt": "other", "id": "same"}, "id_conflict"),
        ("bob", {"prompt": ["b", "c"], "prefix": "none"}, "unknown_prefix"),
        ("bob", {"prompt": ["d", "e"]}, ["d", "e"]),
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        replies = []
        for tenant, body, _ in calls:
            replies.append(pool.submit(post, tenant, body))
            eventually(lambda: trips and len(added) == len(replies))
        over.set()
    assert [reply.result() for reply in replies] == [expected for *_, expected in calls]
    assert trips == [1, 7]


def test_results_of_large_calls_that_end_together_are_deleted_in_batches(redis_url, monkeypatch):
    sizes = []

    async def main(backend):
        with Visit(backend.turns, "ann", asyncio.Future()):
            for call in "abc":
                backend.forget_soon([f"{call}{number}" for number in range(BATCH_REQUESTS)])
        await asyncio.to_thread(eventually, lambda: sum(sizes) == 3 * BATCH_REQUESTS)

    monkeypatch.setattr(results, "forget", lambda link, ids: sizes.append(len(ids)))
    with (
        closing(Core(redis_url, "default")) as core,
        closing(Backend(core, GatewaySettings())) as backend,
    ):
        asyncio.run(main(backend))
    assert max(sizes) == BATCH_REQUESTS


def test_event_loop_never_waits_for_redis(gateway, echo_pipeline, monkeypatch):
    pipeline = Link.pipeline

    def off_the_loop(link, commands):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        return pipeline(link, commands)

    def call(method, path, status=200, **body):
        reply = gateway.http.request(method, path, json=body, headers=key("ann"))
        assert reply.status_code == status
        return reply.json()

    monkeypatch.setattr(Link, "pipeline", off_the_loop)
    call("POST", "/v1/embeddings", input="a")
    first = call("POST", "/v1/responses", input="a")["id"]
    call("POST", "/v1/completions", 404, prompt="a", model="unheard-of")
    later = call("POST", "/v1/responses", input="b", previous_response_id=first)["id"]
    background = call("POST", "/v1/responses", input="c", background=True)["id"]
    call("POST", f"/v1/responses/{background}/cancel")
    for method in ("GET", "DELETE"):
        call(method, f"/v1/responses/{later}")


def test_bad_call_is_refused_by_its_field_after_a_good_one_like_it(gateway, echo_pipeline):
    def post(fields):
        return gateway.http.post("/v1/completions", content=f"{{{fields}}}", headers=key("ann"))

    assert post('"prompt": "a"').status_code == 200
    for text in ('""', '"\\ud800"'):
        assert post(f'"prompt": {text}').json()["error"]["param"] == "prompt"
    bad = {"temperature": "NaN", "seed": 10**30, "id": '"\\n"', "metadata": "[" * 550 + "]" * 550}
    for name, value in (bad | {"v": 1}).items():  # `v` is a field of inbox entries only
        assert post(f'"prompt": "a", "{name}": {value}').json()["error"]["param"] == name


def test_calls_whose_trip_got_no_answer_are_refused_and_withdrawn(gateway, client, monkeypatch):
    send = Sender.send

    def unanswered(*given):
        send(*given)
        raise Unavailable("cannot reach Redis")

    monkeypatch.setattr(Sender, "send", unanswered)
    body = {"prompt": "a", "id": "r"}
    assert gateway.http.post("/v1/completions", json=body, headers=key("ann")).status_code == 503
    assert client.handle("ann/r").result(60).status == "cancelled"
