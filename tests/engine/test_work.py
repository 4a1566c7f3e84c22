"""Work beside the engine's steps: it is bounded, charged, takes turns, stops, and is reported."""

import threading
from functools import partial

import pytest
from transformers import AutoTokenizer

from blockq import InvalidRequest
from blockq.protocol import limits
from blockq.protocol.request import parse_request
from blockq.settings.engine import EngineSettings
from blockq.store.queue import claims
from blockq.store.queue.roster import live_workers
from blockq.store.queue.usage import Count
from blockq.worker import footprint
from blockq.worker.engine import turns
from blockq.worker.engine.contract import Finished
from blockq.worker.engine.echo import EchoEngine
from blockq.worker.engine.text.chat import ChatTemplate
from blockq.worker.engine.text.parsing.asking import with_definitions
from blockq.worker.engine.text.reading import read_enough
from blockq.worker.engine.turns import TimeShares
from blockq.worker.engine.upstream.flow.sizes import sized
from blockq.worker.engine.work import Stopped, Work, checkpoint
from blockq.worker.holdings import Held, Holdings
from blockq.worker.mailbox import Mailbox
from blockq.worker.publisher import Publisher
from blockq.worker.work_line import Lane, WorkLine
from tests.engine.driving import task
from tests.plan.test_workers import Workers
from tests.support.servers import eventually


class Endless(EchoEngine):
    """It prepares Ann's requests until they are stopped."""

    def __init__(self):
        super().__init__(EngineSettings())
        self.began = 0

    def prepare(self, task):
        self.began += task.request.tenant == "ann"
        while task.request.tenant == "ann":
            checkpoint()
            threading.Event().wait(0.01)
        return super().prepare(task)


def test_endless_work_of_one_tenant_holds_up_no_other_shows_and_stops(client, link, roles):
    heavy = [client.submit("a", tenant="ann") for _ in range(400)]
    roles.aggregator()
    roles.worker(engine := Endless())
    eventually(lambda: live_workers(link)[0].preparing)
    assert client.submit("b", tenant="bob").result(timeout=30).text == "b"
    assert engine.began <= 2 and link.call("ZCARD", link.keys["lanes"])  # the rest is not claimed
    for each in heavy:
        each.cancel()
    eventually(lambda: not live_workers(link)[0].preparing)


def test_tenant_who_has_had_the_least_time_is_prepared_next():
    line, now, order = WorkLine(lambda _: False), 0.0, []
    for number in range(4):
        for tenant in ("ann", "bob"):
            line.add(Lane(tenant, True), (tenant, number))
    while item := line.start(now):
        line.finish(item, now := now + (0.2 if item[0] == "ann" else 0.01))
        order.append(item[0][0])
    assert "".join(order) == "abbbbaaa"


def test_time_away_earns_no_credit():
    shares = TimeShares()
    for _ in range(50):
        shares.charge("ann", 0.1)
    for _ in range(2):
        shares.charge("bob", 0.1)
    assert shares.next_of(["bob", "ann"]) == "ann"


def test_time_is_charged_to_the_tenants_share_of_the_queue(client, link, roles):
    holdings, request = Holdings(), parse_request({"prompt": "a", "tenant": "ann"})
    held = Held(0, "id", request, hold := claims.Hold("block", "claim"), 0.0)
    holdings.add(hold, "ordinary", [held])
    holdings.begin(held, 1).seconds = 2.0
    holdings.let_go(held)
    charges = holdings.take_charges("normal")
    assert charges == {"ann": 2000}

    workers = Workers(link)
    for tenant in ("ann", "bob"):
        client.submit("a", tenant=tenant, id=tenant)
    roles.aggregator()
    workers.wait_for(2)
    wanted = claims.Wanted(1, 1, charges=[Count(*each) for each in charges.items()])
    (block,) = claims.claim(link, "", "v/9", 60_000, "m", "work", [wanted] * 3).blocks
    assert block.ids == ["bob"]


class Keeping(EchoEngine):
    """It never starts Ann's requests."""

    def __init__(self):
        super().__init__(EngineSettings())
        self.kept = []

    def add(self, block):
        self.kept += [each for each in block if each.task.request.tenant == "ann"]
        super().add([each for each in block if each.task.request.tenant != "ann"])


@pytest.mark.parametrize(("limit", "most"), [("EXPANDED_BYTES", 1), ("CLAIMED_BYTES", 4)])
def test_a_tenant_takes_only_so_much_memory(client, link, roles, monkeypatch, limit, most):
    monkeypatch.setattr(footprint, limit, 1)
    for _ in range(8):
        client.submit("a" * 600_000, n=2, tenant="ann")
    roles.aggregator()
    eventually(lambda: link.call("ZCARD", link.keys["lanes"]) == 8)  # a block each, by their bytes
    roles.worker(engine := Keeping())
    eventually(lambda: engine.kept)
    assert client.submit("b", tenant="bob").result(timeout=30).text == "b"
    assert len(engine.kept) <= most


def test_decoded_size_counts_and_not_the_bytes():
    request = parse_request({"prompt": "a", "metadata": [[]] * 100_000})
    assert footprint.claimed_bytes(request, 100_000) > 5_000_000


@pytest.mark.parametrize(
    ("characters_a_token", "words"), [(10**9, "limit is 64 characters a token"), (60, "4194304")]
)
def test_little_of_a_text_is_read_before_it_is_refused(characters_a_token, words):
    read = []

    def look(size):
        read.append(size)
        return range(size // characters_a_token)

    with pytest.raises(InvalidRequest, match=words):
        read_enough("document", look, 15_000_000, 100_000, limits.TEXT_CHARACTERS)
    assert max(read) <= (limits.TEXT_CHARACTERS if characters_a_token == 60 else 1 << 18)


def test_a_long_text_of_whitespace_is_refused_before_it_is_sent():
    with pytest.raises(InvalidRequest, match="64 characters a token"):
        parse_request({"query": "a", "document": " \n\t" * 400_000 + "a"})
    assert parse_request({"query": "a", "document": "So it goes. " * 200 + " " * 1_200_000})


def test_a_text_that_can_be_read_at_once_may_have_any_number_of_tokens():
    assert not read_enough("document", lambda size: [], 1_000_000, 512, limits.TEXT_CHARACTERS)


def test_a_long_text_is_read_only_as_far_as_its_tokens_are_wanted():
    found = read_enough("document", range, 15_000_000, 500_000, limits.TEXT_CHARACTERS)
    assert 500_000 < len(found) < 600_000


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_template_is_stopped_in_the_middle(llama, monkeypatch, cancelled):
    tokenizer, work = AutoTokenizer.from_pretrained(llama), Work("tenant")
    search = "{% for b in messages %}{% for c in messages %}{{ c.x }}{% endfor %}{% endfor %}"
    tokenizer.chat_template = "{% for a in messages %}{{ a.content }}" + search + "{% endfor %}"
    request = parse_request({"messages": [{"role": "user", "content": "a"}] * 5000})
    render = partial(ChatTemplate(tokenizer).render, request, "")
    if cancelled:
        monkeypatch.setattr(turns.Turns, "keep", lambda *_: setattr(work, "cancelled", True))
    else:
        monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0)
    with pytest.raises(
        Stopped if cancelled else InvalidRequest, match=None if cancelled else "0 s"
    ):
        work.run(render)
    assert work.cores.holder is None


def test_what_fields_multiply_to_is_refused():
    definition = {"description": "a" * 2000}
    schema = {"$defs": {"A": definition}, "anyOf": [{"$ref": "#/$defs/A"}] * 100}
    with pytest.raises(InvalidRequest, match=r"once each '.ref' is written out"):
        with_definitions([{"function": {"name": "f", "parameters": schema}}] * 30)
    with pytest.raises(InvalidRequest, match=f"'n'.*limit is {limits.SEQUENCE_TOKENS}"):
        sized(task(prompt="a" * 1_000_000, n=128))


def test_large_results_are_published_one_at_a_time_after_small_ones(link):
    holdings, written = Holdings(), []
    request, hold = parse_request({"prompt": "a"}), claims.Hold("block", "claim")
    sizes = [50 << 20, 50 << 20, 100]
    held = [Held(key, str(key), request, hold, 0.0, size=size) for key, size in enumerate(sizes)]
    holdings.add(hold, "ordinary", held)
    publisher = Publisher(link, "", holdings, Mailbox(lambda: None), offload=False)
    publisher._write = lambda _, events, __: written.append([each.key for each in events]) or ()
    publisher.publish(Finished(key, [], 1, 0, 0.0, 0.0) for key in range(3))
    publisher.close()
    publisher.run()
    assert written == [[2, 0], [1]]
