"""What keeps jobs from their end, in words. A tenant is told of no other tenant's job."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from blockq.monitor.jobs import job_status
from blockq.monitor.snapshot import QueueSnapshot
from blockq.monitor.words import Problem, counted, duration
from blockq.protocol.errors import shown

_UNTAKEN_SECONDS = 20  # a job runner takes up a job within a second or two
_MOST_NAMED = 5


def runner_problems(snapshot: QueueSnapshot) -> Iterator[Problem]:
    hosted = [job for job in snapshot.active_jobs if not job.is_attached]
    kinds, since = Counter(job.heading.kind for job in hosted), [job.seen_at for job in hosted]
    now = snapshot.total.now.time
    if not snapshot.runners:
        waiting = {
            "kept job": kinds["kept"],
            "batch": kinds["batch"],
            "webhook": snapshot.waiting_webhooks,
        }
        if work := " and ".join(counted(count, kind) for kind, count in waiting.items() if count):
            message = f"No job runner is running, so {work} cannot go on: start `blockq jobs`."
            yield Problem("critical" if since else "warning", "no_job_runner", message)
    elif not snapshot.jobs_are_held and any(now - at > _UNTAKEN_SECONDS for at in since):
        message = "A job runner is running, but takes up no job: read the log of `blockq jobs`."
        yield Problem("critical", "no_job_runner", message)


def job_problems(snapshot: QueueSnapshot, tenant: str | None) -> Iterator[Problem]:
    return islice(_each_job(snapshot, tenant), _MOST_NAMED)


def _each_job(snapshot: QueueSnapshot, tenant: str | None) -> Iterator[Problem]:
    staff = snapshot.staff
    for record in sorted(snapshot.jobs_of(tenant), key=lambda job: not job.progress.stuck):
        job, name = job_status(record, staff), f"Job {shown(record.heading.name)}"
        if job.state == "running" and record.progress.stuck:
            yield Problem("critical", "job_stuck", f"{name} waits: {record.progress.note}.")
        elif job.state == "paused" and job.why:
            advice = "see `blockq job show`, then `resume` or `cancel`"
            yield Problem(
                "warning", "job_paused", f"{name} has paused itself ({job.why}): {advice}."
            )
        elif job.deadline and job.meets_deadline is False and job.state != "cancelled":
            late = duration(record.read_at + (job.seconds_left or 0) - job.deadline)
            message = f"{name} misses its deadline by {late} or more: add workers."
            yield Problem("warning", "job_late", message)
