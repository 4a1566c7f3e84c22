"""Attached jobs obey their controls, also for rows that wait in the queue."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from blockq import AsyncClient, BlockqError, Client, Unavailable
from blockq.monitor.status import read_status
from blockq.producer.job.flight import Flight, Steering
from blockq.producer.job.listed import listing
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import Outgoing
from blockq.store.link import Link
from tests.http.services import GatedEngine
from tests.monitor.states import await_sealed
from tests.support.servers import RedisServer, eventually

ROWS = [{"prompt": f"row {number}"} for number in range(40)]
PROMPTS = [row["prompt"] for row in ROWS]


@pytest.fixture(autouse=True)
def quick_reports(monkeypatch):
    monkeypatch.setattr(listing, "_REPORT_SECONDS", 0.01)


@pytest.fixture
def begin(client):
    """Starts a call in a thread. Returns its future, and its job once that is listed."""
    with ThreadPoolExecutor(2) as pool:

        def start(call, *args, **options):
            future = pool.submit(call, *args, **options)
            return future, eventually(lambda: unfinished(client) or future.done())[0]

        yield start
        for job in unfinished(client):
            job.cancel()


def unfinished(client):
    return [job for job in client.jobs() if not job.status().ended_at]


def backlog(link):
    return {name: n for name, n in read_status(link).backlog.by_priority.items() if n}


def ran(engine):
    return Counter(request.prompt for request in engine.seen)


@pytest.mark.parametrize("sealed", [False, True], ids=["in the inbox", "in blocks"])
def test_waiting_rows_come_out_change_their_priority_and_run_once(
    begin, client, link, roles, sealed
):
    if sealed:
        roles.aggregator()
    future, job = begin(client.table, ROWS, tenant="ann")
    await_sealed(link, 40 * sealed)
    eventually(lambda: backlog(link) == {"bulk": 40})
    job.set(priority="normal")
    eventually(lambda: backlog(link) == {"normal": 40})
    job.pause()
    eventually(lambda: backlog(link) == {})
    if not sealed:
        roles.aggregator()
    roles.worker(engine := GatedEngine())
    client.generate("another")
    assert ran(engine) == {"another": 1}
    assert read_status(link).summary == "1 job is paused, with 40 rows left."
    job.resume()
    assert [row["answer"] for row in future.result()] == PROMPTS
    assert ran(engine) == Counter([*PROMPTS, "another"])
    assert {request.priority for request in engine.seen} == {"normal"}
    status = job.status()
    assert (status.kind, status.tenant, status.state, status.done) == ("table", "ann", "done", 40)
    assert read_status(link).totals["cancelled"] == 0
    assert not job.pause()


def test_rows_that_are_running_finish_during_a_pause(begin, client, roles, caplog):
    roles.aggregator()
    roles.worker(engine := GatedEngine())
    future, job = begin(client.table, [{"prompt": "hold"}, {"prompt": "hold on"}])
    eventually(lambda: engine.holding() == 2)
    job.pause()
    eventually(lambda: "is paused" in caplog.text)
    engine.open.set()
    assert len(future.result()) == len(engine.seen) == 2


def test_cancelled_call_leaves_the_queue_empty_and_can_be_resumed(begin, client, link, roles):
    roles.aggregator()
    roles.worker(engine := GatedEngine())
    rows = [*ROWS, {"prompt": "hold"}, {"prompt": "hold on"}]
    future, job = begin(client.table, rows, resume="resume")
    eventually(lambda: job.status().done == 40 and engine.holding() == 2)
    job.cancel()
    with pytest.raises(BlockqError, match="was cancelled at 40 of 42 rows"):
        future.result()
    status = job.wait()
    assert (status.state, status.done, status.failed) == ("cancelled", 40, 0)
    eventually(lambda: engine.holding() == 0)
    assert (backlog(link), link.call("KEYS", link.keys.out("*"))) == ({}, [])
    engine.open.set()
    assert [row["answer"] for row in client.table(rows, resume="resume")][-1] == "hold on"
    assert ran(engine) == Counter(PROMPTS) + Counter({"hold": 2, "hold on": 2})


def test_each_models_time_left_counts_its_own_unsent_rows(begin, client, link, roles, monkeypatch):
    monkeypatch.setattr("blockq.producer.job.schedule.WINDOW", 8)
    roles.aggregator()
    roles.worker(first := GatedEngine())
    second, _ = roles.extra_worker("second", engine=GatedEngine())
    rows = [f"hold {number}" for number in range(100)]
    future, job = begin(lambda: list(client.map(rows, model="second")))
    eventually(lambda: second.holding() == 8)
    eventually(lambda: [each.unsent_rows for each in read_status(link).models] == [0, 92])
    job.set(priority="bulk")
    second.open.set()
    assert [result.text for result in future.result()] == rows
    assert (ran(first), ran(second)) == ({}, Counter(rows))


def test_call_in_which_every_row_fails_is_no_success(client, echo_pipeline):
    client.table([{"prompt": "x", "max_tokens": -1}] * 7, fields=["max_tokens"])
    status = client.jobs()[0].status()
    assert (status.state, status.failed, len(status.failures)) == ("failed", 7, 5)
    assert "max_tokens" in status.failures[0].error


def test_short_call_is_listed_with_one_write_even_on_a_full_server(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_REPORT_SECONDS", 600)
    writes, write = [], listing.Jobs._write
    monkeypatch.setattr(listing.Jobs, "_write", lambda *args: writes.append(args) or write(*args))
    with RedisServer(tmp_path) as server, Client(server.url) as client:
        server.admin.config_set("maxmemory", 1)
        client.table([{"prompt": "x", "max_tokens": -1}], fields=["max_tokens"])
        list(client.map([{"prompt": "x", "max_tokens": -1}]))
        assert ([job.status().kind for job in client.jobs()], len(writes)) == (["table"], 1)


def test_job_is_steered_on_a_full_server(tmp_path):
    with (
        RedisServer(tmp_path) as server,
        closing(Link(server.url)) as link,
        ThreadPoolExecutor(1) as pool,
        Client(server.url) as client,
    ):
        future = pool.submit(client.table, ROWS)
        job = eventually(client.jobs)[0]
        eventually(lambda: backlog(link))
        server.admin.config_set("maxmemory", 1)
        assert job.cancel()
        with pytest.raises(BlockqError, match="cancelled"):
            future.result()
        assert (job.status().ended_at is None, backlog(link)) == (False, {})


def test_rows_whose_sending_was_not_confirmed_obey_too(redis_url, queue, link, monkeypatch):
    with closing(Core(redis_url, queue)) as core:
        flight, send = Flight(core, resumed=False), core.sender.send

        def lose_the_reply(requests):
            send(requests)
            raise Unavailable("the connection was closed")

        flight.add(0, Outgoing.of({"prompt": "x"}))
        with monkeypatch.context() as patch, pytest.raises(Unavailable):
            patch.setattr(core.sender, "send", lose_the_reply)
            flight.advance(False)
        flight.steering = Steering(priority="bulk")
        assert (flight.advance(False), backlog(link)) == ([], {"bulk": 1})


@pytest.mark.parametrize("priority", [b"interactive", b"normal", b"bulk"])
def test_row_with_a_new_priority_can_be_sent_twice(redis_url, queue, link, roles, priority):
    roles.aggregator()
    row = Outgoing.of({"prompt": "x", "priority": "bulk"}).with_priority(priority.decode())
    with closing(Core(redis_url, queue)) as core:
        core.sender.send([row])
        await_sealed(link, 1)
        assert core.sender.send([row]) == [None]


def test_driver_that_takes_over_a_paused_job_takes_its_rows_out(redis_url, queue, link):
    with closing(Core(redis_url, queue)) as core:
        core.sender.send([left := Outgoing.of({"prompt": "x"})])
        flight = Flight(core, resumed=True)
        flight.steering = Steering(paused=True)
        flight.add(0, Outgoing.of({"prompt": "y"}))
        flight.advance(False)
        flight.add(1, left)
        assert (flight.advance(False), backlog(link)) == ([], {})


def test_async_client_steers_its_own_call(redis_url, queue, roles):
    async def main():
        async with AsyncClient(redis_url, queue) as client:
            call = asyncio.ensure_future(client.table(ROWS))
            while not (jobs := await client.jobs()):
                await asyncio.sleep(0.01)
            job = await client.job(jobs[0].name)
            assert await job.pause() and (await job.status()).state == "paused"
            with pytest.raises(TimeoutError):
                await job.wait(0)
            with pytest.raises(BlockqError, match="is not kept"):
                await job.table()
            await job.resume()
            roles.aggregator()
            roles.worker()
            return await job.wait(), await call

    status, answers = asyncio.run(main())
    assert status.done == len(answers) == 40


def test_run_says_that_it_is_paused_exits_when_cancelled_and_goes_on(
    start, blockq, on_queue, client, roles, tmp_path
):
    roles.aggregator()
    roles.worker(engine := GatedEngine())
    (tmp_path / "rows.txt").write_text("one\nhold\ntwo\n")
    words = "run", "rows.txt", "-o", "out.jsonl"
    process = start(*words, *on_queue)
    job = eventually(client.jobs)[0]
    eventually(lambda: job.status().done == 2)
    blockq("job", "pause", job.name)
    eventually(lambda: "is paused" in process.err)
    blockq("job", "cancel", job.name)
    assert process.wait(60) == blockq("job", "wait", job.name).status == 1
    assert "cancelled at 2 of 3 rows; the same command goes on" in process.err
    engine.open.set()
    assert blockq(*words).status == blockq("job", "wait", job.name).status == 0
    assert ran(engine) == {"one": 1, "hold": 2, "two": 1}
    (listed,) = json.loads(blockq("job", "list", "--json").out)
    assert (listed["name"], listed["kind"], listed["done"]) == (job.name, "run", 3)
    assert client.job(job.name).status().provenance["input"]["rows"] == 3


def test_cancel_empties_the_queue_of_a_run_that_was_killed(start, on_queue, client, link, tmp_path):
    (tmp_path / "rows.txt").write_text("one\ntwo\n")
    process = start("run", "rows.txt", *on_queue)
    job = eventually(client.jobs)[0]
    eventually(lambda: listing.Jobs(link).requests(job.status().id))
    process.kill()
    assert backlog(link) == {"bulk": 2}
    assert job.cancel()
    assert backlog(link) == {}


def test_map_with_a_bad_tenant_does_not_spoil_the_list(client, monkeypatch):
    monkeypatch.setattr(listing, "_REPORT_SECONDS", 0)
    chat = [{"role": "user", "content": "x"}]
    assert [result.status for result in client.map([{}], messages=chat, tenant=7)] == ["error"]
    assert [job.status().tenant for job in client.jobs()] == ["default"]
