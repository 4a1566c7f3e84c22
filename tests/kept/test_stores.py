"""Where a job's parts lie, and what happens when they cannot be reached."""

import errno
import math
import threading

import fsspec
import pytest

from blockq import BlockqError
from blockq.producer.kept import fetch, job_store
from blockq.producer.kept.job_store import JobStore, StoreTrouble
from blockq.store.kept.parts import Parts
from tests.kept.staff import answers, await_why, prompts, texts
from tests.support.s3 import s3, s3_server
from tests.support.servers import eventually

__all__ = ["s3", "s3_server"]


def ledger(link, job):
    return Parts(link, job.status().id).ledger()


def test_job_lies_on_s3_until_it_is_removed(client, link, engine, runners, s3):
    stop, job = runners.start(f"{s3}/night"), client.start(prompts(5))
    job.wait(60)
    stop()
    files, folder = fsspec.filesystem("s3", use_listings_cache=False), f"{s3}/night/jobs"
    assert ledger(link, job).staged == 0
    assert any(name.endswith("results-0") for name in files.find(folder))
    runners.start(f"{s3}/night/")
    assert answers(job) == texts(prompts(5))
    job.remove()
    eventually(lambda: not files.find(folder))


def test_store_that_is_away_makes_the_job_wait_and_is_not_made_anew(client, engine, runner, store):
    engine.allowed, job = 0, client.start(prompts(20))
    eventually(lambda: engine.requests and list(store.glob("jobs/*/records-0")))
    away = store.rename(store.with_name("away"))
    engine.allowed = math.inf
    assert await_why(job, f"the job store {store}").state == "running"
    assert not store.exists()
    away.rename(store)
    assert answers(job) == texts(prompts(20))
    assert set(engine.ended.values()) == {1}


def test_store_that_is_full_says_so(client, engine, runner, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    client.start(prompts(1)).wait(60)
    with monkeypatch.context() as patch:
        patch.setattr(job_store.os, "fsync", full)
        job = client.start(prompts(5))
        assert await_why(job, "No space left on device").state == "running"
    assert answers(job) == texts(prompts(5))


def test_store_that_hangs_on_one_job_holds_up_no_other(client, engine, runners, store, monkeypatch):
    stuck, put, release = client.start(prompts(1, "stuck")), JobStore.put, threading.Event()
    stuck_id = stuck.status().id

    def hanging(self, job_id, *part):
        if job_id == stuck_id:
            release.wait()
        put(self, job_id, *part)

    monkeypatch.setattr(JobStore, "put", hanging)
    runners.start(store)
    try:
        assert answers(client.start(prompts(3))) == texts(prompts(3))
        await_why(stuck, "slow to answer")
    finally:
        release.set()
    assert answers(stuck) == ["stuck 0"]


def test_small_job_runs_without_a_store_and_moves_into_the_first_one(
    client, link, engine, runners, store
):
    runners.start()
    job = client.start(prompts(3))
    assert answers(job) == texts(prompts(3))
    runners.start(store)
    eventually(lambda: ledger(link, job).staged == 0)
    assert answers(job) == texts(prompts(3))


def test_runner_with_another_store_names_the_one_that_a_job_needs(
    client, link, engine, runners, store, tmp_path, monkeypatch
):
    engine.allowed, stop, job = 0, runners.start(store), client.start(prompts(3))
    eventually(lambda: ledger(link, job).staged == 0)
    stop()
    link.call("DEL", link.keys[f"kept:served:{ledger(link, job).store}"])  # as it soon would be
    engine.allowed = math.inf
    runners.start(other := tmp_path / "other")
    await_why(job, f"no runner has its job store, {store}")
    assert answers(client.start(prompts(2, "new"))) == texts(prompts(2, "new"))
    with monkeypatch.context() as patch, pytest.raises(BlockqError, match="no runner has its"):
        patch.setattr(fetch, "_PATIENCE_SECONDS", 0)
        job.table(partial=True)
    runners.start(store.rename(tmp_path / "moved"))
    assert answers(job) == texts(prompts(3))
    assert not (other / "jobs" / job.status().id).exists()


def test_damaged_part_is_named_and_gives_no_output(client, engine, runner, store):
    job = client.start(prompts(3))
    job.wait(60)
    part = next(store.glob("jobs/*/results-0"))
    part.write_bytes(part.read_bytes()[:-3])
    with pytest.raises(BlockqError, match="damaged"):
        job.table()


@pytest.mark.parametrize("kind", ["{}", "file://{}", "local://{}", "memory://{}"])
def test_store_keeps_parts_under_plain_names_only(kind, store):
    files = JobStore(kind.format(store))
    files.find()
    files.put("job_1", "records-0", b"content")
    assert files.get("job_1", "records-0") == b"content"
    with pytest.raises(StoreTrouble, match="names no part"):
        files.get("job_2", "../job_1/records-0")
    for _ in range(2):
        files.delete("job_1")
    with pytest.raises(StoreTrouble, match="cannot be read"):
        files.get("job_1", "records-0")
