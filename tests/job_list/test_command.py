"""`blockq job` and the SDK's handle, on jobs that no driver runs."""

import json
import time

import pytest

from blockq.store.jobs.record import Progress, RowFailure
from blockq.store.queue import roster
from tests.job_list.made_up import added, age


def shown(blockq, name="reviews", *flags):
    return json.loads(blockq("job", "show", name, "--json", *flags).out)


def test_controls_change_what_show_says(blockq, link):
    added(link)
    assert "no job runner" in shown(blockq)["why"]
    assert blockq("job", "pause", "reviews").status == 0
    assert blockq("job", "set", "reviews", "--priority", "normal", "--deadline", "2h").status == 0
    job = shown(blockq)
    assert (job["state"], job["priority"], job["rows"]) == ("paused", "normal", 10)
    assert job["deadline"] == pytest.approx(time.time() + 7200, abs=600)
    blockq("job", "set", "reviews", "--deadline", "none")
    job = json.loads(blockq("job", "resume", "reviews", "--json").out)
    assert (job["state"], job["priority"], job["deadline"]) == ("running", "normal", None)
    assert [blockq("job", each, "reviews").status for each in ("cancel", "cancel")] == [0, 0]
    refused = blockq("job", "resume", "reviews")
    assert refused.status == 1 and "is cancelled" in refused.err


@pytest.mark.parametrize(
    ("deadline", "meets", "words"), [("20m", True, "will be met"), ("10m", False, "will be missed")]
)
def test_show_says_whether_a_deadline_will_be_met(
    blockq, link, echo_pipeline, deadline, meets, words
):
    added(link, rows=1000, done=90, failed=10, rate=1.0)
    blockq("job", "set", "reviews", "--deadline", deadline)
    assert (shown(blockq)["seconds_left"], shown(blockq)["meets_deadline"]) == (None, None)
    roster.runner_is_here(link, "r")
    assert (shown(blockq)["seconds_left"], shown(blockq)["meets_deadline"]) == (900, meets)
    assert words in blockq("job", "show", "reviews").out
    assert ("misses its deadline" in blockq("status").out) != meets


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ({"outcome": "done", "done": 10}, 0),
        ({"outcome": "done", "done": 9, "failed": 1}, 1),
        ({"outcome": "failed", "failed": 10}, 1),
        ({"outcome": "cancelled", "done": 3}, 1),
        ({"outcome": "failed", "done": 3}, 2),
    ],
)
def test_wait_exits_as_run_would_have(blockq, link, ending, status):
    added(link, **ending)
    assert blockq("job", "wait", "reviews").status == status


def test_wait_outlasts_a_pause_unless_the_job_has_paused_itself(blockq, link, jobs):
    job = added(link, failed=1)
    jobs.pause(job.id)
    late = blockq("job", "wait", "reviews", "--timeout", 0.05)
    assert late.status == 1 and "has not ended within 0.05 s: it is paused" in late.err
    jobs.pause(job.id, "its first rows failed")
    stopped = blockq("job", "wait", "reviews")
    assert stopped.status == 1 and "its first rows failed" in stopped.err


def test_run_whose_process_has_gone_says_so_and_can_be_removed(blockq, link):
    job = added(link, kind="run")
    assert "cancel it first" in blockq("job", "rm", "reviews").err
    age(link, job, 11)
    assert "has gone" in blockq("job", "wait", "reviews").err
    assert blockq("job", "rm", "reviews").status == 0
    assert blockq("job", "list", "--json").out == "[]\n"


def test_tenant_sees_and_steers_only_its_own_jobs(blockq, link):
    ann, _ = added(link), added(link, tenant="bob")
    assert "'ann', 'bob' each have" in blockq("job", "pause", "reviews").err
    assert blockq("job", "cancel", ann.id, "--tenant", "bob").status == 2
    blockq("job", "pause", "reviews", "--tenant", "bob")
    listed = json.loads(blockq("job", "list", "--json", "--tenant", "ann").out)
    assert [(job["id"], job["state"]) for job in listed] == [(ann.id, "running")]
    assert len(json.loads(blockq("job", "list", "--json").out)) == 2


def test_users_text_stays_text(blockq, link, jobs):
    name, failure = "[red]x[/] \u202e", RowFailure.of("line 1", "bad", "\x1b[2J[bold]\nforged")
    job = added(link, name)
    record = {"steps": [{"template": "\x1b]0;{text}"}], "input": {"sha256": "abc"}}
    jobs.report(job, Progress(rows=2, failed=1, failures=[failure]), record)
    for words in (("job", "list"), ("job", "show", name), ("status",)):
        out = blockq(*words).out
        assert "[red]x[/] \\u202e" in out and "\\x1b[2J[bold]\\nforged" in out
        assert "\x1b" not in out
    assert "\\x1b]0;{text}" in blockq("job", "show", name).out
    assert shown(blockq, name)["provenance"] == record


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["show"], "usage: blockq job show NAME"),
        (["show", "other"], "has no job 'other'"),
        (["show", "\udcff\t"], "has no job"),
        (["set", "reviews"], "give --priority or --deadline"),
        (["set", "reviews", "--priority", "high"], "interactive, normal, bulk"),
        (["set", "reviews", "--priority", "normal", "--deadline", "soon"], "a duration"),
        (["pause", "reviews", "--deadline", "1h"], "is for `blockq job set`"),
        (["pause", "reviews", "other"], "has no job 'other'"),
    ],
)
def test_wrong_call_names_its_fault_and_changes_nothing(blockq, link, words, complaint):
    added(link)
    before, outcome = shown(blockq), blockq("job", *words)
    assert outcome.status == 2 and complaint in outcome.err
    assert shown(blockq) == before
