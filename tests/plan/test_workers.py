"""Which worker gets a block: the one that has its start, and one that another tenant has filled."""

import itertools

import msgspec
import pytest

from blockq.settings.engine import EngineSettings
from blockq.store.queue import claims
from blockq.store.queue.roster import WorkerReport
from blockq.worker.engine.contract import Room
from blockq.worker.engine.echo import EchoEngine
from blockq.worker.spare_room import spare_room
from tests.support.servers import eventually


class Workers:
    """Two workers that only claim, a block at a time."""

    def __init__(self, link, batching="continuous"):
        self.link, self.numbers = link, itertools.count()
        served = claims.Served("m", "m", False, b"", "", b'{"name":"m"}')
        for name in "vw":
            words = dict.fromkeys(("name", "host", "model", "device", "dtype", "path"), name)
            report = msgspec.json.encode(WorkerReport(pid=1, batching=batching, **words))
            claims.renew(link, "", name, 60_000, served, report, [], [])

    def take(self, name):
        token, rooms = f"{name}/{next(self.numbers)}", [claims.Wanted(1, 1)] * 3
        blocks = claims.claim(self.link, "", token, 60_000, "m", "work", rooms).blocks
        return [request_id for block in blocks for request_id in block.ids]

    def wait_for(self, count):
        eventually(lambda: self.link.call("HLEN", self.link.keys["records"]) == count)


@pytest.mark.parametrize("opening", [0, 1100], ids=["alone", "after a long instruction"])
def test_group_of_several_blocks_stays_on_one_worker(client, link, roles, opening):
    workers = Workers(link)
    for document, question in itertools.product(range(1, 7), range(6)):
        tokens = [0] * opening + [document] * 100 + [question]
        client.submit(prompt_token_ids=tokens, id=f"{document}-{question}")
    roles.aggregator(block_size=4)
    workers.wait_for(36)
    if opening:  # both have had it
        first = workers.take("v") + eventually(lambda: workers.take("w"))
        assert "1-0" in first and "1-5" in first
    documents = {"v": set(), "w": set()}
    for name in "vwvwvw":
        documents[name] |= {request_id[0] for request_id in workers.take(name)} - {"1"}
    assert all(documents.values()) and not documents["v"] & documents["w"]


def test_group_is_split_rather_than_leave_a_worker_idle(client, link, roles):
    workers = Workers(link)
    for question in range(8):
        client.submit(prompt_token_ids=[7] * 200 + [question])
    roles.aggregator(block_size=2)
    workers.wait_for(8)
    assert workers.take("v") and eventually(lambda: workers.take("w"))


def turn(name, number):
    return {"messages": [{"role": "user", "content": name * 400}] * number, "id": f"{name}{number}"}


def named(name, number):
    return {"prefix": name, "prompt": str(number), "id": f"{name}{number}"}


@pytest.mark.parametrize("fields", [turn, named])
def test_live_requests_that_come_together_each_meet_their_kv(client, link, roles, fields):
    workers = Workers(link)
    for name in "ab":
        client.add_prompt(name, name * 400)
    for number, order in ((1, "vw"), (2, "wv")):
        for name in "ab":
            client.submit(**fields(name, number))
        stop = roles.aggregator()
        workers.wait_for(2 * number)
        stop()
        taken = {name: workers.take(name) for name in order}
        assert taken == {"v": [f"a{number}"], "w": [f"b{number}"]}


def test_conversations_share_a_block_for_workers_that_pad(client, link, roles):
    workers = Workers(link, "dynamic")
    for name in "ab":
        client.submit(**turn(name, 1))
    roles.aggregator()
    workers.wait_for(2)
    assert workers.take("v") == ["a1", "b1"]


class Stuck(EchoEngine):
    """It has room for one block, and never starts those of tenants whose names begin with A."""

    def __init__(self):
        super().__init__(EngineSettings())
        self.stuck = []

    def add(self, block):
        if block[0].task.request.tenant.startswith("A"):
            self.stuck += block
        else:
            super().add(block)

    def room(self, priority):
        return Room(1 - len(self.stuck), 1000)


def test_tenant_who_fills_a_worker_leaves_room_for_others_but_not_for_itself(client, roles):
    for _ in range(12):
        client.submit("x", tenant="Ann")
    roles.aggregator(block_size=4)
    roles.worker(engine := Stuck())
    eventually(lambda: engine.stuck)
    answers = client.map(iter("abcdef"), tenant="Bob")
    assert [result.text for result in answers] == list("abcdef")
    assert len(engine.stuck) == 4


@pytest.mark.parametrize(
    ("held", "tokens", "heavy"),
    [
        ({}, 0, ""),
        ({"a": 100}, 100, "a"),
        ({"a": 100, "b": 50, "c": 30}, 70, "ab"),
        ({"a": 100, "b": 40, "c": 40, "d": 40}, 0, "a"),
        (dict.fromkeys("abcdefghi", 100), 0, ""),
    ],
)
def test_spare_room_is_bounded_however_many_tenants_come(held, tokens, heavy):
    assert spare_room(held) == (tokens, tuple(heavy))
