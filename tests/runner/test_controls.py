"""Batches in the list of jobs."""

import hashlib
import time

import pytest

from blockq.monitor.jobs import find_job
from blockq.producer.job.listed import listing
from blockq.producer.runner.batch import validation
from blockq.producer.runner.batch.host import HostedBatch
from blockq.producer.runner.batch.input_file import read_lines
from blockq.store import leases
from blockq.store.batch_api.adoption import adopt_batches
from blockq.store.jobs import controls, urgency
from blockq.store.jobs.records import Jobs
from tests.http.services import GatedEngine, jsonl, row, start_batch
from tests.http.test_samples import SAMPLE, load
from tests.runner.driving import Driven, drive
from tests.support.servers import eventually


@pytest.fixture(autouse=True)
def _report_in_every_round(monkeypatch):
    monkeypatch.setattr(listing, "_REPORT_SECONDS", 0)


def rows(word, count=5):
    return [row(str(number), f"{word} {number}") for number in range(count)]


def waiting(link):
    """The first word of each prompt in the inbox, in order."""
    entries = link.call("XRANGE", link.keys["in:bulk"], "-", "+")
    words = ("early", "later", "never", "other")
    return [word for _, (_, packed) in entries for word in words if word.encode() in packed]


def test_batch_obeys_pause_and_priority_and_says_what_was_run(core, link, roles):
    driven = Driven(core, given := [*rows("early"), row("bad", "a", n=0)])
    drive(driven, until=lambda: waiting(link))
    controls.pause(link, driven.job)
    drive(driven, until=lambda: not waiting(link))
    assert (driven.job.state, driven.batch.status) == ("paused", "in_progress")
    controls.set_priority(link, driven.job, "normal")
    controls.resume(link, driven.job)
    roles.aggregator()
    roles.worker(engine := GatedEngine())
    drive(driven)
    assert [request.priority for request in engine.seen] == ["normal"] * 5
    progress, provenance = driven.job.progress, Jobs(link).provenance(driven.id)
    assert (driven.job.state, progress.rows, progress.done, progress.failed) == ("done", 6, 5, 1)
    assert [failure.row for failure in progress.failures] == ["line 6"]
    assert provenance["input"]["sha256"] == hashlib.sha256(jsonl(given)).hexdigest()
    assert (provenance["completion_tokens"], bool(provenance["finished_at"])) == (10, True)


def test_rows_that_a_cancel_has_cost_are_neither_done_nor_failed(core, link, gate):
    driven = Driven(core, [*rows("hold"), row("quick", "a")])
    drive(driven, until=lambda: driven.batch.completed)
    controls.cancel(link, driven.job)
    drive(driven)
    assert (driven.batch.status, driven.batch.failed) == ("cancelled", 5)
    assert (driven.job.state, driven.job.progress.done, driven.job.progress.failed) == (
        "cancelled",
        1,
        0,
    )


def test_batch_is_listed_and_cancelled_with_no_runner(api, link):
    batch = start_batch(api, rows("a"))
    assert find_job(link, batch.id, None).progress.note == "validating its input"
    api.batches.cancel(batch.id)
    assert find_job(link, batch.id, None).state == "cancelled"


def test_validation_takes_many_rounds_and_stops_at_a_cancel(core, link, monkeypatch):
    monkeypatch.setattr(validation, "ROUND_SECONDS", 0)
    driven = Driven(core, [row(str(number), "a" * 200_000) for number in range(4)])
    assert [driven.hosted.take_turn() for _ in range(2)] == [0, 0]
    controls.cancel(link, driven.job)
    assert driven.hosted.take_turn() is None
    assert (driven.batch.status, driven.batch.total) == ("cancelled", 0)


def test_lines_are_found_wherever_the_chunks_end():
    content = b"\xef\xbb\xbf\n \r\n  one\r\n\n\ntwo two\n\t\nthree"
    for size in range(1, len(content) + 1):
        chunks = [content[at : at + size] for at in range(0, len(content), size)]
        found = [tuple(line) for lines in read_lines(chunks) for line in lines]
        assert found == [(0, 3, b"one\r"), (1, 6, b"two two"), (2, 8, b"three")]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_batch_of_an_earlier_release_is_listed_and_obeys(core, link, version):
    load(link, SAMPLE.with_name(f"batch-{version}.jsonl").read_text("utf-8"))
    adopt_batches(link)
    (job,), (offer,) = Jobs(link).unfinished(), leases.unheld(link)
    assert (job.id, job.heading.kind, job.progress.done > 0) == (offer.id, "batch", True)
    controls.cancel(link, job)
    hosted = HostedBatch(core, None, offer)
    eventually(lambda: hosted.take_turn() is None)
    assert Jobs(link).get(job.id).outcome == "cancelled"


def test_tenants_jobs_run_by_earliest_deadline_and_leave_others_alone(core, link):
    other = Driven(core, rows("other"), tenant="bob")
    never, later, early = (Driven(core, rows(word)) for word in ("never", "later", "early"))
    for count, driven in enumerate([never, later, other, early], 1):
        drive(driven, until=lambda count=count: len(waiting(link)) == 5 * count)
    controls.set_deadline(link, early.job, time.time() + 100)
    controls.set_deadline(link, later.job, time.time() + 200)
    drive(early, later, never, other, until=lambda: "goes first" in never.job.progress.note)
    assert never.job.state == "running"
    expected = [word for word in ("other", "early", "later", "never") for _ in range(5)]
    drive(early, later, never, other, until=lambda: waiting(link) == expected)


def test_paused_job_and_lower_priority_hold_no_job_back(core, link):
    never, early = Driven(core, rows("never")), Driven(core, rows("early", 300))
    controls.set_deadline(link, early.job, time.time())
    drive(early, never, until=lambda: set(waiting(link)) == {"early"})
    controls.set_priority(link, never.job, "normal")
    drive(early, never, until=lambda: link.call("XLEN", link.keys["in"]) == 5)
    controls.set_priority(link, never.job, "bulk")
    controls.pause(link, early.job)
    drive(early, never, until=lambda: waiting(link) == ["never"] * 5)


def test_job_that_is_still_being_planned_holds_no_job_back(core, link, monkeypatch):
    monkeypatch.setattr("blockq.producer.job.job._READ_SECONDS", 0)  # a row in each round
    monkeypatch.setattr("blockq.producer.job.plan._AFTER_SECONDS", 0)
    early = Driven(core, rows("early", 200))
    controls.set_deadline(link, early.job, time.time())
    while not waiting(link):  # a first row runs ahead of the plan
        early.hosted.take_turn()
    early.hosted.take_turn()
    assert urgency.declared(link, "default") == []
    while not urgency.declared(link, "default"):
        assert early.hosted.take_turn() is not None
    assert len(waiting(link)) == 200
