"""Several callers who send the same `id` share one request."""

import pytest

from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import Outgoing
from tests.support.servers import eventually

FIELDS = {"id": "r", "prompt": "a hold b", "stream": True, "priority": "interactive"}


@pytest.fixture
def sender(redis_url, queue):
    core = Core(redis_url, queue)
    yield core.sender
    core.close()


def test_last_caller_to_give_up_ends_the_request(sender, link):
    first, second = Outgoing.of(FIELDS, "one"), Outgoing.of(FIELDS, "two")
    assert sender.send([first, second, first]) == [None] * 3
    for _ in range(2):
        sender.cancel_sent([first])
    assert sender.results(["r"]) == [None]
    sender.cancel_sent([second])
    assert sender.results(["r"])[0].status == "cancelled"
    assert sender.send([first]) == [None]
    assert not link.call("EXISTS", link.keys["callers"])


@pytest.mark.parametrize("callers", [("", "one"), ("one", "")])
def test_request_that_the_sdk_has_sent_too_is_kept(sender, callers):
    for caller in callers:
        sender.send([Outgoing.of(FIELDS, caller)])
    sender.cancel_sent([Outgoing.of(FIELDS, "one")])
    assert sender.results(["r"]) == [None]
    assert sender.cancel("r")


def test_request_that_a_plain_xadd_has_sent_too_is_kept(sender, roles, link):
    outgoing = Outgoing.of({"id": "r", "prompt": "a"}, "one")
    sender.send([outgoing])
    link.call("XADD", link.keys["in"], "*", "id", "r", "prompt", "a")
    roles.aggregator()
    eventually(lambda: not link.call("XLEN", link.keys["in"]))
    sender.cancel_sent([outgoing])
    assert sender.results(["r"]) == [None]


def test_disconnect_leaves_the_answer_to_a_caller_at_another_gateway(services, gate, link):
    gone, staying = (
        services.gateway()
        .api()
        .completions.create(model="", prompt="", stream=True, extra_body=FIELDS)
        for _ in range(2)
    )
    both = link.call("HGET", link.keys["callers"], "r")
    gone.close()
    eventually(lambda: link.call("HGET", link.keys["callers"], "r") != both)
    gate.open.set()
    assert "".join(chunk.choices[0].text for chunk in staying) == "a hold b"
