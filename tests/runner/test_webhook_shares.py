"""One tenant's webhooks take a share of the runner, and of Redis."""

import json

import pytest

from blockq.producer.runner import deliveries
from blockq.store import webhook_schedule
from blockq.store.webhook_schedule import WebhookLane
from tests.http.test_webhooks import RECORDS, receiving
from tests.support.servers import eventually


@pytest.fixture
def receiver():
    with receiving() as server:
        yield server


def test_tenant_does_not_wait_for_another_at_the_same_host(
    services, client, echo_pipeline, receiver
):
    receiver.speaks.clear()
    services.jobs(**receiver.settings)
    list(client.map(["a"] * 20, webhook=receiver.url, tenant="ann"))
    eventually(lambda: len(receiver.calls) == 8)
    client.generate("b", webhook=receiver.url, tenant="bob")
    assert json.loads(eventually(lambda: receiver.calls[8:])[0][2])["text"] == "b"
    receiver.speaks.set()


def test_threads_are_shared_out():
    many = [WebhookLane(f"host:{port}", "ann") for port in range(256)]
    assert not deliveries.has_room(WebhookLane("host:999", "ann"), many)
    assert deliveries.has_room(WebhookLane("host:1", "bob"), many)
    large = [WebhookLane("host:1", "ann", "large")]
    assert not deliveries.has_room(WebhookLane("host:2", "ann", "large"), large)
    assert deliveries.has_room(WebhookLane("host:1", "ann"), large)


def test_large_result_is_sent_whole_and_never_copied(
    services, client, echo_pipeline, receiver, link
):
    receiver.speaks.clear()
    services.jobs(**receiver.settings)
    result = client.generate("a" * 100_000, n=16, webhook=receiver.url)
    assert json.loads(eventually(lambda: receiver.calls)[0][2]) == result.to_dict()
    assert 0 < webhook_schedule.stored_bytes(link, "default") < 1000
    receiver.speaks.set()


def test_webhooks_that_fail_fill_only_their_tenants_quota(
    services, client, echo_pipeline, receiver, link, caplog
):
    receiver.statuses = [503] * 1000
    services.jobs(max_webhooks_mb=0.01, **receiver.settings)
    list(client.map(["a" * 1000] * 40, webhook=receiver.url, tenant="ann"))
    client.generate("b", webhook=receiver.url, tenant="bob")
    eventually(lambda: webhook_schedule.stored_bytes(link, "bob"))
    stored = [each for each in link.call("HVALS", link.keys[RECORDS]) if b'"ann"' in each]
    assert sum(map(len, stored)) == webhook_schedule.stored_bytes(link, "ann") < 11_000
    assert len(stored) > 15  # only the first few have a copy of their result
    assert "tenant 'ann' have filled --max-webhooks-mb" in caplog.text
    receiver.statuses.clear()
    eventually(lambda: not link.call("EXISTS", link.keys["webhooks:sizes"]))
    assert {json.loads(body)["text"] for _, _, body in receiver.calls} == {"a" * 1000, "b"}
