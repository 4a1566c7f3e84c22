"""`blockq run FILE`: this process drives the rows, and writes the output."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack

from blockq.cli.backends import Private, Shared
from blockq.cli.commands.up import say_default_model
from blockq.cli.parser import Arguments
from blockq.cli.progress import progress, summarise
from blockq.producer.job.listed.attached import JobCancelled, name_after
from blockq.producer.job.output.output import Output
from blockq.producer.job.provenance import InputUsed, Provenance
from blockq.producer.job.table.listed import listed
from blockq.producer.job.table.recorder import Recorder
from blockq.producer.job.table.run import TableRun
from blockq.producer.job.table.tally import Tally
from blockq.producer.tables.prompts.rows import Finished, Rows
from blockq.producer.tables.read.inputs import Input
from blockq.protocol.errors import SetupError
from blockq.settings.commands import InputSettings, JobSettings, LogSettings, OutputSettings
from blockq.settings.deadlines import parse_deadline
from blockq.settings.queue import QueueSettings

log = logging.getLogger(__name__)


def answer_file(
    arguments: Arguments, source: Input, read: Callable[..., Rows], backend: Private | Shared
) -> int:
    try:
        tally = _run(arguments, source, read, backend)
    except JobCancelled as error:
        log.warning("%s; the same command goes on", error)
        return 1
    summarise(tally)
    return 1 if tally.failed else 0


def say_model(arguments: Arguments) -> None:
    if not arguments.read(QueueSettings).redis:
        say_default_model(arguments)


def _run(
    arguments: Arguments, source: Input, read: Callable[..., Rows], backend: Private | Shared
) -> Tally:
    job = arguments.read(JobSettings)
    deadline = parse_deadline(job.deadline) if job.deadline else None
    settings, rows, refusal = arguments.read(OutputSettings), read(), None
    provenance = Provenance.of(InputUsed.of(source, rows), rows.recipe.plain())
    output = Output(settings, rows, source, provenance, backend.circumstances)
    say_model(arguments)
    # The job ends after the output, so that who waits for it finds a whole file.
    with ExitStack() as listing, output.opened():
        finished_rows, limit = output.journal.finished_rows, arguments.read(InputSettings).limit
        if limit and limit <= rows.count < finished_rows and not settings.overwrite:
            # A finished output is never shortened. It can stay only if it is this command's own.
            kept = f"{output.name} is finished, with {finished_rows:,} rows"
            log.info("%s, which --limit leaves in place", kept)
            refusal = SetupError(f"{kept}; for a trial of fewer, give another name, or --overwrite")
            output.expect(rows := read(limit=finished_rows))
            provenance.input = InputUsed.of(source, rows)
        if output.journal.began_with_scores():
            rows.prefer_scores()
            output.expect(rows)
        recorder = Recorder(provenance, output.journal, backend)

        def deliver(finished: Finished, model: str) -> None:
            recorder.add(finished)
            output.add(finished, model)

        run = TableRun(rows, deliver, output.journal, backend, refusal)
        if isinstance(backend, Shared):
            name = job.name or name_after(source.name, output.journal.nonce[:6])
            link = backend.connect().link
            listing.enter_context(listed(run, rows, link, provenance.to_dict, name, deadline))
        _drive(run, rows, _shows_bar(arguments))
        recorder.finish()
    return run.tally


def _drive(run: TableRun, rows: Rows, bar: bool) -> None:
    try:
        with progress(rows.count, bar) as report:
            run.run(report)
    except BrokenPipeError:
        run.abandon()
        raise
    except KeyboardInterrupt:
        stopped = "stopped at %d of %d rows; the same command goes on"
        log.warning(stopped, run.tally.finished, rows.count)
        raise


def _shows_bar(arguments: Arguments) -> bool:
    """Lines that go to the terminal would tear it, and show the progress by themselves."""
    is_free = bool(arguments.read(OutputSettings).output) or not sys.stdout.isatty()
    return is_free and sys.stderr.isatty() and arguments.read(LogSettings).log_format == "text"
