"""The stored list of jobs, on a real server."""

import json
from pathlib import Path

import pytest

from blockq.monitor.jobs import list_jobs
from blockq.protocol.errors import SetupError
from blockq.store.jobs.record import Controls, Progress, RowFailure
from blockq.store.jobs.records import Fence
from tests.job_list.made_up import added, age, heading

SAMPLE = Path(__file__).parents[1] / "samples" / "jobs-1.jsonl"


def test_controls_and_progress_do_not_overwrite_each_other(jobs, link):
    job = added(link)
    assert jobs.pause(job.id, "a typo")
    assert jobs.set_priority(job.id, "normal")
    assert jobs.set_deadline(job.id, 1234.5)
    asked = Controls(paused=True, why_paused="a typo", priority="normal", deadline=1234.5)
    assert jobs.report(job, Progress(rows=10, done=4), {"model": "m"}) == asked
    assert jobs.resume(job.id)
    assert jobs.add(job, Progress(rows=10)) == job.id  # as after a dropped reply
    record = jobs.get(job.id)
    assert (record.state, record.priority, record.progress.done) == ("running", "normal", 4)
    assert jobs.provenance(job.id) == {"model": "m"}


def test_a_job_that_has_ended_changes_no_more_until_it_is_reopened(jobs, link):
    job, failure = added(link), RowFailure.of("line 1", "x", "\ud800" + "y" * 9999)
    jobs.cancel(job.id)
    assert (jobs.get(job.id).state, jobs.get(job.id).ended) == ("cancelled", False)
    jobs.report(job, Progress(rows=10, failed=1, failures=[failure]), outcome="cancelled")
    assert jobs.report(job, Progress(rows=10, done=10)) is None
    assert not jobs.pause(job.id)
    assert jobs.unfinished() == []
    assert jobs.get(job.id).progress.failures == [failure]
    assert jobs.reopen(job.id, Progress(rows=10))
    assert [each.state for each in jobs.unfinished()] == ["running"]


def test_only_the_holder_of_the_lease_reports(jobs, link):
    job, lease = added(link), link.keys["lease"]
    link.call("SET", lease, "new")
    assert jobs.report(job, Progress(done=9), outcome="done", fence=Fence(lease, "old")) is None
    assert jobs.report(job, Progress(done=1), fence=Fence(lease, "new")) == Controls()
    assert jobs.get(job.id).progress.done == 1


def test_a_name_belongs_to_one_job_of_each_tenant(jobs, link):
    run = added(link, kind="run")
    kept, others, longer = added(link), added(link, tenant="anna"), added(link, "reviews 2")
    assert jobs.get(run.id) is None
    assert jobs.add(heading(), Progress()) == jobs.add(heading(kind="run"), Progress()) == kept.id
    jobs.report(run, Progress())  # its process is still alive
    assert [each.id for each in jobs.named("reviews", "ann")] == [kept.id]
    assert {each.id for each in jobs.named("reviews")} == {kept.id, others.id}
    assert {each.id for each in jobs.newest("ann")} == {run.id, kept.id, longer.id}
    assert [each.id for each in jobs.named(run.id)] == [run.id]
    assert jobs.named(others.id, "ann") == []


def test_a_removed_job_leaves_nothing_and_its_runner_cannot_bring_it_back(jobs, link):
    job = added(link, "a:b {c} *")
    jobs.report(job, Progress(), {"model": "m"})
    jobs.pause(job.id)
    jobs.remove(job.id)
    assert jobs.report(job, Progress()) is None
    assert not (jobs.cancel(job.id) or jobs.reopen(job.id, Progress()))
    assert link.call("KEYS", link.keys["*"]) == []


def test_calls_that_have_ended_do_not_pile_up_or_push_out_other_jobs(jobs, link):
    live, run = added(link, "live", "table"), added(link, "run", "run")
    jobs.report(run, outcome="failed")
    sizes = []
    for number in range(60):
        jobs.report(heading(f"t{number}", "table"), Progress(rows=1, done=1), outcome="done")
        sizes.append(link.call("HLEN", link.keys["jobs:records"]))
    assert sizes[30] == sizes[-1]
    names = {each.heading.name for each in jobs.newest()}
    assert names == {live.name, run.name, *(f"t{number}" for number in range(40, 60))}


def test_an_attached_job_whose_process_is_silent_has_failed_and_then_expires(jobs, link):
    run, kept = added(link, "run", "run"), added(link)
    for job in (run, kept):
        age(link, job, 11)
    assert (jobs.get(run.id).state, jobs.get(kept.id).state) == ("failed", "running")
    assert [each.id for each in jobs.unfinished()] == [kept.id]
    jobs.report(run)
    assert jobs.get(run.id).state == "running"
    jobs.report(kept, outcome="done")
    for job in (run, kept):
        age(link, job, 400 * 86_400)
    assert [each.id for each in jobs.newest()] == [kept.id]
    added(link, "next")
    assert not link.call("HEXISTS", link.keys["jobs:records"], f"{run.id}:heading")


def test_a_record_of_a_later_format_is_refused(jobs):
    with pytest.raises(SetupError, match="upgrade blockq"):
        jobs.get(jobs.add(heading(format=2), Progress()))


def test_stored_list_opens_and_its_jobs_can_be_steered_and_removed(jobs, link):
    for line in SAMPLE.read_text("utf-8").splitlines():
        command, key, *arguments = json.loads(line)
        link.call(command, link.keys[key], *arguments)
    night, done = list_jobs(link)
    assert (night.state, night.why, night.priority) == ("paused", "its first rows failed", "normal")
    assert (night.done, night.deadline) == (100, 4102444800)
    assert (done.state, done.done, done.failures[0].row) == ("done", 9, "line 3")
    assert done.steps[0].answers["counts"][0]["answers"] == {"praise": 9}
    assert jobs.provenance(jobs.named("Köln", "ann")[0].id)["input"]["name"] == "reviews.csv"
    assert jobs.resume(night.id) and jobs.unfinished()[0].unsent == {"": 644}
    jobs.remove(night.id, done.id)
    assert link.call("KEYS", link.keys["*"]) == []
