import threading

from blockq.producer.runner import places
from blockq.producer.runner.batch.run import BatchRun
from blockq.store import leases
from tests.http.services import await_batch, row, start_batch
from tests.support.servers import eventually


def test_only_its_holder_renews_or_releases_a_lease(api, link):
    ids = [start_batch(api, [row("1", "a")]).id for _ in range(2)]
    offers = leases.unheld(link)
    assert [offer.id for offer in offers] == ids
    assert leases.hold(link, offers[:1], "a") == offers[:1]
    assert leases.unheld(link) == offers[1:]
    assert leases.hold(link, offers, "b") == offers[1:]
    leases.release(link, offers, "a")
    assert leases.unheld(link) == offers[:1]


def test_runner_that_stops_hands_its_batch_over(api, services, gate, link):
    stop = services.jobs()
    batch = start_batch(api, [row("1", "hold")])
    eventually(gate.holding)
    assert leases.unheld(link) == []
    stop()
    assert [offer.id for offer in leases.unheld(link)] == [batch.id]


def test_lease_is_renewed_during_a_long_round(api, services, link, monkeypatch):
    def long_round(*_):
        begun.set()
        over.wait()

    begun, over = threading.Event(), threading.Event()
    monkeypatch.setattr(BatchRun, "advance", long_round)
    batch = start_batch(api, [row("1", "a")])
    services.jobs()
    try:
        eventually(begun.is_set)
        lease = leases.lease_key(link, batch.id)
        link.call("PERSIST", lease)
        eventually(lambda: link.call("PTTL", lease) > 0)
    finally:
        over.set()


def test_more_batches_than_a_runner_can_hold_take_turns(api, services, gate, monkeypatch):
    monkeypatch.setattr(places, "TENANT_MB", 20)
    monkeypatch.setattr(places, "SHORTEST_STAY", 0.2)
    services.jobs()
    long = [start_batch(api, [row("1", "hold")]) for _ in range(4)]
    eventually(lambda: gate.holding() == len(long))
    assert await_batch(api, start_batch(api, [row("1", "a")])).status == "completed"
    gate.open.set()
    assert [await_batch(api, batch).status for batch in long] == ["completed"] * len(long)
    assert len(gate.seen) == len(long) + 1


def test_batch_that_is_still_starting_does_not_give_way(api, services, monkeypatch):
    def busy_round(_, batch):
        rounds.append(batch.id)
        return True

    rounds, looks, unheld = [], [], leases.unheld
    monkeypatch.setattr(BatchRun, "advance", busy_round)
    monkeypatch.setattr(leases, "unheld", lambda *given: looks.append(1) or unheld(*given))
    monkeypatch.setattr(places, "TENANT_MB", 10)
    monkeypatch.setattr(places, "SHORTEST_STAY", 0)
    first, _ = (start_batch(api, [row("1", "a")]) for _ in range(2))
    services.jobs()
    eventually(lambda: rounds and len(looks) > 5)
    assert set(rounds) == {first.id}


def test_batch_is_taken_up_again_after_an_error(api, services, echo_pipeline, monkeypatch, caplog):
    def fail_once(*_):
        monkeypatch.setattr(BatchRun, "advance", advance)
        raise OSError("no space left")

    advance = BatchRun.advance
    monkeypatch.setattr(BatchRun, "advance", fail_once)
    monkeypatch.setattr(leases, "LEASE_MS", 500)
    services.jobs()
    assert await_batch(api, start_batch(api, [row("1", "a")])).status == "completed"
    assert "no space left" in caplog.text
