"""A kept job in the runners: changes of hands, failures, and controls."""

import errno
import itertools
import math
import signal
import tempfile
from dataclasses import replace

import pytest

from blockq import BlockqError
from blockq.monitor.status import read_status
from blockq.producer.job.table.tally import Tally
from blockq.producer.kept.trial import TRIAL_ROWS, verdict
from blockq.producer.runner.kept.hold import Hold
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import Outgoing
from blockq.store import leases
from blockq.store.jobs import controls
from blockq.store.jobs.records import Jobs
from blockq.store.kept import parts
from blockq.store.kept.parts import Superseded
from tests.kept.staff import WatchedEcho, answers, await_why, kept_keys, prompts, texts
from tests.support.servers import eventually


def finished(job):
    status = job.status()
    return status.done + status.failed


def with_bad_rows(count):
    return [{"prompt": f"{'row' if at % 10 else 'bad'} {at}"} for at in range(count)]


def test_runner_that_is_frozen_and_wakes_repeats_no_row(
    client, link, engine, runners, store, start, on_queue
):
    rows, engine.allowed = with_bad_rows(400), 200
    first, job = start("jobs", "--job-store", store, *on_queue), client.start(rows)
    eventually(lambda: finished(job) >= 200)
    first.send_signal(signal.SIGSTOP)
    engine.allowed = math.inf
    runners.start(store)
    expected = [None if "bad" in text else text for text in texts(rows)]
    assert answers(job) == expected
    first.send_signal(signal.SIGCONT)
    runners.close()
    assert answers(job) == expected  # from the one that has woken
    assert engine.ended == dict.fromkeys(texts(rows), 1)
    status = job.status()
    assert (status.state, status.done, status.failed) == ("done", 360, 40)
    assert status.completion_tokens == status.provenance["completion_tokens"] == 720
    job.remove()
    assert not kept_keys(link)


def test_earlier_holder_can_neither_store_nor_send(client, redis_url, queue, monkeypatch):
    monkeypatch.setattr("blockq.producer.runner.kept.hold._FENCE_SECONDS", 0)
    job_id, core = client.start(prompts(1)).status().id, Core(redis_url, queue)
    earlier, later = (Hold(core, job_id, lambda seconds: None) for _ in range(2))
    earlier.take()
    later.take()
    for write in (
        lambda: earlier.append(b"x", 1),
        lambda: earlier.set_in_flight({}),
        lambda: earlier.core.sender.send([Outgoing.of({"prompt": "p"})]),
    ):
        with pytest.raises(Superseded):
            write()
    for _ in range(2):  # as after a reply that was lost
        later.parts.append(later.fence.holder, 0, b"x", 1)
    assert later.parts.snapshot()[1] == b"x"
    with pytest.raises(Superseded):  # Redis has lost some of what it wrote
        later.parts.append(later.fence.holder, 7, b"y", 1)
    with pytest.raises(Superseded):  # nor may it end a job whose results are not as it left them
        later.check()


@pytest.mark.parametrize("control", ["pause", "cancel"])
def test_job_without_a_driver_obeys_too(client, link, runners, store, monkeypatch, roles, control):
    monkeypatch.setattr(controls, "_UNDRIVEN_SECONDS", -1)
    roles.aggregator()
    roles.worker(engine := WatchedEcho())()  # the queue knows its model from here on
    stop, job = runners.start(store), client.start(prompts(30))
    eventually(lambda: len(Jobs(link).requests(job.status().id)) == 30)
    stop()
    assert read_status(link).backlog.by_priority["bulk"] == 30
    getattr(job, control)()
    assert read_status(link).backlog.by_priority["bulk"] == engine.ended.total() == 0


def test_job_waits_while_the_runners_temporary_disk_is_full(client, engine, runners, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(leases, "LEASE_MS", 1500)
    job = client.start(prompts(3))
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", full)
        runners.start()
        assert await_why(job, "set TMPDIR").state == "running"
    assert answers(job) == texts(prompts(3))


def test_hand_over_sends_again_what_a_failover_has_lost(client, engine, runner, monkeypatch):
    stage, calls = parts.Parts.stage, itertools.count()
    monkeypatch.setattr(parts.Parts, "stage", lambda *args: next(calls) % 2 and stage(*args))
    assert answers(client.start(prompts(3))) == texts(prompts(3))


def test_retry_runs_only_the_failed_rows_and_only_once(client, engine, runners, store):
    stop, rows = runners.start(store), [*prompts(3), *prompts(2, "bad"), *prompts(2, "bad worse")]
    job = client.start(rows)
    assert job.wait(60).failed == 4
    engine.refuses, engine.allowed = "worse", 0
    job.retry()
    eventually(lambda: job.status().failed == 2)
    stop()
    engine.allowed = math.inf
    runners.start(store)
    assert answers(job) == [*texts(rows[:5]), None, None]
    assert [engine.ended[text] for text in texts(rows)] == [1, 1, 1, 2, 2, 2, 2]


def test_steps_and_their_tries_go_on_in_another_runner(client, engine, runners, store):
    steps = [
        {"column": "first", "template": "{text}", "check": "yes", "tries": 2},
        {"column": "second", "template": "then {first}"},
    ]
    rows = [{"text": f"{word} {at}"} for at in range(10) for word in ("yes", "no")]
    stop, engine.allowed = runners.start(store), 24
    job = client.start(rows, steps=steps)
    eventually(lambda: engine.ended.total() >= 24)
    stop()
    engine.allowed = math.inf
    runners.start(store)
    kept = job.table()
    assert {count for text, count in engine.ended.items() if "no" in text} == {2}
    assert {count for text, count in engine.ended.items() if "yes" in text} == {1}
    assert kept == client.table(rows, steps=steps)


def test_job_whose_first_rows_fail_pauses_itself_and_can_go_on(client, engine, runner):
    rows = [*prompts(150, "bad"), *prompts(150)]
    job = client.start(rows)
    status = job.wait(60)
    assert (status.state, engine.ended.total()) == ("paused", TRIAL_ROWS)
    assert "100 of its first 100 rows have failed" in status.why
    assert "it is refused" in status.why
    with pytest.raises(BlockqError, match="paused itself"):
        job.table()
    job.resume()
    assert answers(job) == [None] * 150 + texts(rows[150:])


@pytest.mark.parametrize(
    ("counts", "rows", "all_read", "pauses"),
    [
        ({"finished": 300, "failed": 300, "refused": 300}, 10_000, True, None),  # a few bad lines
        ({"finished": 320, "failed": 300, "refused": 300}, 10_000, True, False),
        ({"finished": 950, "failed": 950, "refused": 950}, 1000, True, True),
        ({"finished": 950, "failed": 950, "refused": 950}, 9000, False, None),
        ({"finished": 60, "failed": 60}, 1000, True, None),  # failures come sooner than answers
        ({"finished": 100, "failed": 95}, 1000, True, True),
        ({"finished": 100, "failed": 80}, 1000, True, False),
        ({"finished": 50, "failed": 50}, 50, True, False),
    ],
)
def test_verdict_waits_for_the_first_rows(counts, rows, all_read, pauses):
    why = verdict(Tally(**counts), rows, all_read)
    assert (why if why is None else bool(why)) is pauses


def test_cancel_keeps_the_finished_rows_and_retry_takes_up_the_rest(client, link, engine, runner):
    engine.allowed, job = 40, client.start(prompts(200))
    eventually(lambda: finished(job) >= 40)
    job.cancel()
    assert job.wait(60).state == "cancelled"
    eventually(lambda: not link.call("HLEN", link.keys["records"]))
    with pytest.raises(BlockqError, match="partial"):
        job.table()
    some = job.table(partial=True)
    assert len(some) == job.status().done < 200
    assert [row["answer"] for row in some] == texts(some)
    engine.allowed = math.inf
    job.retry()
    assert answers(job) == texts(prompts(200))
    assert {engine.ended[text] for text in texts(some)} == {1}


def test_removing_a_running_job_empties_the_queue_and_the_store(
    client, link, engine, runner, store
):
    engine.allowed, job = 20, client.start(prompts(200))
    eventually(lambda: finished(job) >= 20 and list(store.glob("jobs/*/records-0")))
    job.remove()
    eventually(lambda: not (kept_keys(link) or list(store.glob("jobs/*"))))
    assert not client.jobs()


def test_swapped_model_pauses_the_job_and_then_answers_every_row(
    client, roles, engine, runner, link
):
    engine.allowed, job = 16, client.start(prompts(60))
    eventually(lambda: finished(job) >= 16)
    engine.stop()
    other = WatchedEcho()
    other.info = replace(other.info, identity="other weights")
    roles.worker(other, replace_model=True)
    assert await_why(job, "model has changed").state == "paused"
    assert set(texts(job.table(partial=True))) <= set(engine.ended)
    job.resume()
    assert answers(job) == texts(prompts(60))
    assert set(other.ended) == set(texts(prompts(60)))
    assert [model["identity"] for model in job.status().provenance["models"]] == ["other weights"]
