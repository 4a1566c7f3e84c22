"""Jobs in a status and in the metrics."""

from blockq.monitor.metrics import render_metrics
from blockq.monitor.status import read_status
from blockq.store.jobs.record import Progress
from blockq.store.queue import roster
from tests.job_list.made_up import added
from tests.monitor.states import bury
from tests.monitor.test_metrics import value


def problems(link, tenant=None):
    return {each.code: each for each in read_status(link, tenant).problems}


def test_queue_is_not_idle_while_a_job_has_rows_left(link, jobs):
    job = added(link, rows=1000)
    assert [problems(link)[code].severity for code in ("no_job_runner", "no_worker")] == [
        "critical"
    ] * 2
    assert read_status(link).summary.startswith("1,000 requests to go")
    jobs.pause(job.id)
    status = read_status(link)
    assert (status.summary, status.drain_seconds) == (
        "1 job is paused, with 1,000 rows left.",
        None,
    )
    assert status.backlog.unsent_rows == 0 and "no_job_runner" not in problems(link)
    jobs.report(job, outcome="cancelled")
    assert read_status(link).summary.startswith("Idle")


def test_tenant_is_alarmed_only_by_its_own_jobs_and_dead_letters(link, jobs):
    roster.runner_is_here(link, "r")
    added(link, "night", note="the job store is full", stuck=True)
    jobs.pause(added(link, "typo").id, "its first rows failed")
    bury(link, id="letter", tenant="ann", prompt="x")
    alarms = {"job_stuck", "job_paused", "dead_letters"}
    assert alarms <= problems(link).keys() & problems(link, "ann").keys()
    assert problems(link)["job_stuck"].message == "Job 'night' waits: the job store is full."
    assert not alarms & problems(link, "bob").keys()
    status, metrics = read_status(link, "bob"), render_metrics(link, "bob").decode()
    assert (status.jobs, status.unfinished_jobs, status.dead_letters) == ([], 0, 0)
    assert "night" not in metrics and value(metrics, "blockq_dead_letters") == 0


def test_large_job_and_failed_one_stay_in_sight_when_they_end(link, jobs):
    large = added(link, "large", "batch", rows=1000)
    for number in range(60):
        added(link, f"early-{number}", "batch", outcome="done", done=10)
    jobs.report(large, Progress(rows=1000, done=1000), outcome="done")
    added(link, "bad", "batch", outcome="failed", failed=10)
    for number in range(30):
        added(link, f"late-{number}", "batch", outcome="done", done=10)
    shown = {job.name: job for job in read_status(link).jobs}
    assert {"large", "bad", "late-29"} <= shown.keys() and len(shown) <= 12
    assert (shown["bad"].state, shown["bad"].why) == ("failed", "every row failed")


def test_metrics_name_only_the_largest_jobs(link, jobs):
    odd = 'a"b\\c{} é'
    jobs.pause(added(link, odd, rows=500, done=7).id)
    for number in range(30):
        added(link, f"small-{number}", "table")
    text = render_metrics(link).decode()
    assert text.count("blockq_job_rows{") == 20
    assert value(text, "blockq_job_done_rows", tenant="ann", name=odd) == 7
    assert value(text, "blockq_unfinished_jobs", kind="table", state="running") == 30
    assert value(text, "blockq_unfinished_jobs", kind="kept", state="paused") == 1
    assert value(text, "blockq_unsent_rows") == 300
