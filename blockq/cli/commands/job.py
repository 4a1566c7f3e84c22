"""`blockq job`: the list of jobs, and their controls."""

import logging

from blockq.cli.connect import open_link
from blockq.cli.job_view import answer_lines, job_view, jobs_view
from blockq.cli.output import print_json
from blockq.cli.parser import Arguments, Only, Positional, command
from blockq.cli.signals import interrupt_on_sigterm
from blockq.cli.views import print_view
from blockq.monitor.jobs import JobStatus, find_job, list_jobs
from blockq.producer.sdk.job_handle import JobHandle, job_handle
from blockq.protocol.errors import SetupError, shown
from blockq.protocol.request import check_name
from blockq.settings.commands import OutputSettings
from blockq.settings.job_command import ControlSettings
from blockq.settings.variables import flag
from blockq.store.link import Link

log = logging.getLogger(__name__)

_CONTROLS = {
    "pause": "is paused",
    "resume": "goes on",
    "retry": "runs its failed rows again",
    "cancel": "is cancelled",
    "rm": "is removed",
    "set": "is changed",
}
_OF_GET = ("output", "output_format", "overwrite", "column", "spread", "shard_rows")
_OWN_FLAGS = {"set": ("priority", "deadline"), "wait": ("timeout",), "get": ("partial", *_OF_GET)}


@command(
    Positional("action", choices=("list", "show", "wait", "get", *_CONTROLS)),
    Positional("names", "NAME", "*", "as `blockq job list` shows it; a control takes several"),
    ControlSettings,
    Only(OutputSettings, _OF_GET),
    usage="blockq job list | show|wait|get|pause|resume|retry|cancel|rm|set NAME [flags]",
)
def job_command(arguments: Arguments) -> int:
    _check(arguments)
    interrupt_on_sigterm()
    link, settings, action = open_link(arguments), arguments.read(ControlSettings), arguments.action
    if settings.tenant is not None:
        check_name("tenant", settings.tenant)
    if action == "list":
        return _list(link, settings)
    if action == "get":
        from blockq.cli.kept import write_job

        record = link.retry(lambda: find_job(link, arguments.names[0], settings.tenant))
        return int(write_job(arguments, link, record, settings.partial))
    jobs = [job_handle(link, name, settings.tenant) for name in dict.fromkeys(arguments.names)]
    if action == "wait":
        return _wait(jobs[0], settings)
    if action != "show":
        return max([_control(job, action, settings) for job in jobs])
    if settings.json:
        print_json(jobs[0].status().to_dict())
    else:
        print_view(job_view(jobs[0].status()))
    return 0


def _check(arguments: Arguments) -> None:
    action, count = arguments.action, len(arguments.names)
    for owner, names in _OWN_FLAGS.items():
        for name in names:
            if owner != action and getattr(arguments, flag(name)):
                raise SetupError(f"{flag(name)} is for `blockq job {owner}`")
    if action == "list" and count:
        raise SetupError("`blockq job list` takes no name; see `blockq job show`")
    if action != "list" and (not count or (count > 1 and action not in _CONTROLS)):
        raise SetupError(f"usage: blockq job {action} NAME; `blockq job list` has the names")
    if action == "set" and not {"priority", "deadline"} & {*arguments.given(ControlSettings)}:
        raise SetupError("give --priority or --deadline")


def _list(link: Link, settings: ControlSettings) -> int:
    jobs = link.retry(lambda: list_jobs(link, settings.tenant))
    if settings.json:
        print_json([job.to_dict() for job in jobs])
    elif jobs:
        print_view(jobs_view(jobs))
    else:
        log.info("there are no jobs; `blockq run FILE --detach` starts one")
    return 0


def _wait(job: JobHandle, settings: ControlSettings) -> int:
    status = job.wait(settings.timeout)
    if settings.json:
        print_json(status.to_dict())
    for failure in status.failures[:1]:
        log.warning("the first failure: %s: %s", failure.row, failure.error)
    for line in (*answer_lines(status), _verdict(status)):
        log.info("%s", line)
    if status.failed or status.state == "cancelled":
        return 1
    return 0 if status.state == "done" else 2  # it could not go on, through no fault of a row


def _control(job: JobHandle, action: str, settings: ControlSettings) -> int:
    if action == "set":
        taken = job.set(priority=settings.priority, deadline=settings.deadline)
    else:  # `retry` and `remove` raise, and have no answer
        taken = getattr(job, "remove" if action == "rm" else action)() is not False
    if not taken:
        log.error("it has ended, and takes no controls: %s", _verdict(job.status()))
        return 1
    log.info("job %s %s", shown(job.name), _CONTROLS[action])
    if settings.json and action != "rm":
        print_json(job.status().to_dict())
    return 0


def _verdict(job: JobStatus) -> str:
    state = "has failed" if job.state == "failed" else f"is {job.state}"
    counts = f"{job.done:,} done and {job.failed:,} failed of {job.rows:,} rows"
    return f"job {shown(job.name)} {state}, with {counts}" + (f": {job.why}" if job.why else "")
