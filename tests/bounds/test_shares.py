"""How tenants share a gateway's allowances, and Redis's memory."""

import asyncio
from pathlib import Path

import msgspec
import pytest

from blockq import QueueFull
from blockq.producer.gateway.turns import Allowance
from blockq.producer.gateway.wire import Refusal
from blockq.producer.openai import large_lists
from blockq.producer.openai.calls import CHAT, COMPLETIONS, Call
from blockq.producer.openai.replies import reply
from blockq.producer.sdk.sender import Outgoing, Sender
from blockq.protocol import codec
from blockq.protocol.result import Result
from blockq.store.gateways import TenantWork, gateway_work
from blockq.store.queue import upkeep
from tests.http.test_samples import load
from tests.support.servers import eventually

MB = 1 << 20


def test_tenant_who_has_taken_least_time_goes_first_and_a_line_has_an_end():
    async def scenario():
        turns = Allowance(each=1, total=1, most_waiting=2)
        assert turns.ask("ann", 1) is None
        waiting = {name: turns.ask(name[:3], 1) for name in ("ann1", "ann2", "bob1", "bob2")}
        with pytest.raises(Refusal, match="'ann' has 2 calls waiting"):
            turns.ask("ann", 1)
        order = ["ann0"]
        while waiting:
            turns.give_back(order[-1][:3], 1, seconds=5 if "ann" in order[-1] else 1)
            (granted,) = (name for name, asked in waiting.items() if asked.done())
            order.append(granted)
            del waiting[granted]
        turns.give_back("ann", 1)
        assert order[1:] == ["bob1", "bob2", "ann1", "ann2"]
        assert not turns.held and not turns.lines

    asyncio.run(scenario())


@pytest.mark.parametrize(
    "call", [Call(CHAT, [{}]), Call(COMPLETIONS, [{"logprobs": 1}], echo=True)]
)
def test_reply_to_a_large_result_is_the_same_though_its_lists_stay_encoded(call, monkeypatch):
    scored = {"token": "é", "token_id": 7, "logprob": -0.5}
    tokens = [scored | {"top": [scored], "token_id": number} for number in range(70)]
    choice = {"text": "a", "finish_reason": "stop", "completion_tokens": 70, "logprobs": tokens}
    choices = [choice | {"index": index} for index in range(2)]
    result = Result(id="r", status="done", choices=choices, logprobs=tokens, prompt_logprobs=tokens)
    flat = [part.encode() if type(part) is str else part for part in codec.encode_result(result)]
    monkeypatch.setattr(large_lists, "_LARGE_BYTES", 0)
    lazy = large_lists.decode_result(flat)
    assert isinstance(lazy.logprobs, large_lists.EncodedItems)
    made, expected = (reply(call, [one], "m")["choices"] for one in (lazy, result))
    assert msgspec.json.decode(msgspec.json.encode(made)) == expected


@pytest.fixture
def redis_url(own_redis):
    return own_redis.url


def charged(link, tenant):
    return sum(
        int(n or 0)
        for n in link.call("HMGET", link.keys["charges"], f"\ts{tenant}", f"\tc{tenant}")
    )


def test_tenants_results_cannot_fill_redis(own_redis, echo_pipeline, client, link):
    own_redis.admin.config_set("appendonly", "no")
    own_redis.admin.config_set("maxmemory", 24 * MB)
    ids = []
    with pytest.raises(QueueFull, match="'ann' is at its share of Redis's memory"):
        for _ in range(100):
            ids.append(client.generate("a" * 50_000, n=8, tenant="ann").id)
    assert 12 * MB < charged(link, "ann") < 20 * MB
    assert client.generate("still here", tenant="bob").text == "still here"
    link.call("XADD", link.keys["in"], "*", "id", "raw", "prompt", "a" * 99_000, "tenant", "ann")
    (refused,) = eventually(lambda: [one for one in Sender(link).results(["raw"]) if one])
    assert (refused.error_code, "its share" in refused.error) == ("queue_full", True)

    Sender(link).forget(ids[:10])
    assert client.generate("again", tenant="ann", ttl=0.5).text == "again"
    link.call("DEL", *map(link.keys.out, ids[10:]))  # which leaves them charged
    for _ in range(20):
        client.generate("a" * 50_000, n=8, tenant="ann")


def test_ordinary_requests_whose_results_will_fit_all_go_in(own_redis, link):
    used = own_redis.admin.info("memory")["used_memory"]
    own_redis.admin.config_set("appendonly", "no")
    own_redis.admin.config_set("maxmemory", used + 5000 * 1500)
    fields = ({"id": f"r{n}", "prompt": "So it goes. " * 12} for n in range(5000))
    assert not any(Sender(link).send(list(map(Outgoing.of, fields))))


def test_stored_responses_take_no_more_than_an_eighth_of_redis(own_redis, services, link):
    own_redis.admin.config_set("maxmemory", 16 * MB)
    gateway, body = services.gateway(), {"input": "a" * 800_000, "background": True}
    statuses = [gateway.http.post("/v1/responses", json=body).status_code for _ in range(3)]
    assert statuses == [200, 200, 413]


def test_stored_charges_and_reports_open(link):
    load(link, (Path(__file__).parents[1] / "samples/bounds-1.jsonl").read_text())
    assert gateway_work(link) == [TenantWork("ann", 1, 7)]  # and not that of a later format
    assert charged(link, "ann") == 300_000
    upkeep.tend(link, "aggregator", 100, {})
    assert charged(link, "ann") == 100_000


def test_charge_ends_with_its_result(echo_pipeline, client, link):
    client.submit("a" * 100_000, tenant="ann", ttl=0.2)
    kept = client.generate("a" * 100_000, tenant="bob")
    eventually(lambda: not charged(link, "ann"))
    assert 100_000 < charged(link, "bob") < 102_000
    Sender(link).forget([kept.id])
    assert not link.call("EXISTS", link.keys["charges"], link.keys["charge_ends"])


def test_small_requests_add_up_and_a_full_backlog_has_room_for_others(link):
    def send(tenant, count):
        fields = ({"id": f"{tenant}{n}", "prompt": "a", "tenant": tenant} for n in range(count))
        return [refusal is None for refusal in Sender(link).send(list(map(Outgoing.of, fields)))]

    upkeep.tend(link, "aggregator", 10_000, {})
    assert sum(send("ann", 10_010)) == 10_000
    assert charged(link, "ann") == pytest.approx(10_000 * 640, rel=0.25)
    assert sum(send("bob", 110)) == 100
