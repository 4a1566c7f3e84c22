"""A kept job's two ends in the shell: `run --detach`, and `job get`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from blockq.cli.output import print_text
from blockq.cli.parser import Arguments
from blockq.cli.rows import recipe_of
from blockq.monitor.jobs import Staff
from blockq.producer.job.output.output import Output
from blockq.producer.job.provenance import Provenance
from blockq.producer.job.table.backend import RunBackend
from blockq.producer.kept import originals
from blockq.producer.kept.results import open_results
from blockq.producer.kept.start import start_file
from blockq.producer.tables.prompts.recipe import Recipe
from blockq.producer.tables.read.inputs import Input
from blockq.producer.tables.write.writers import choose_format
from blockq.protocol.errors import SetupError
from blockq.settings.commands import InputSettings, JobSettings, OutputSettings
from blockq.settings.folders import running_up_url
from blockq.settings.queue import QueueSettings
from blockq.settings.temporary import TemporaryFolder
from blockq.settings.variables import flag
from blockq.store.jobs.record import JobRecord
from blockq.store.jobs.records import Jobs
from blockq.store.link import Link

log = logging.getLogger(__name__)


def prepare_to_detach(arguments: Arguments) -> None:
    """Refuses what cannot go with --detach. Without --redis, it fills in the running `up`."""
    output = arguments.read(OutputSettings)
    if output.output:
        raise SetupError("--detach writes no file: give -o to `blockq job get` instead")
    if output.dry_run:
        raise SetupError("--dry-run starts no job: give it without --detach first")
    if not (url := arguments.read(QueueSettings).redis or running_up_url()):
        raise SetupError(
            "--detach needs a queue that outlives this command: start `blockq up`, or give --redis"
        )
    setattr(arguments, flag("redis"), [url])


def detach(
    arguments: Arguments, source: Input, fields: Mapping[str, Any], backend: RunBackend
) -> int:
    job, core = arguments.read(JobSettings), backend.connect()
    record = start_file(core, source, recipe_of(arguments, fields, backend), job.name, job.deadline)
    print_text(record.heading.name)
    if not record.ended and (lack := Staff.read(core.link).lack(record)):
        log.warning("the job is safe, and waits: %s", lack)
    return 0


def write_job(arguments: Arguments, link: Link, record: JobRecord, partial: bool) -> int:
    """Returns the exit status. Failed rows do not count here, as `job wait` tells of them."""
    settings = arguments.read(OutputSettings)
    form = choose_format(settings)
    with (
        open_results(link, record, partial, with_types=form.library == "pyarrow") as results,
        TemporaryFolder() as folder,
    ):
        content, backend = results.content, results.backend
        recipe = _for_output(content.recipe(backend), settings)
        rows = content.rows(backend, recipe, keep_blank=form.numbers_only)
        provenance = Provenance.read(link.retry(lambda: Jobs(link).provenance(record.id)))
        files = originals.arrow_files(content, folder)
        with Input(files or b"-", InputSettings()) as source:
            source.name, source.path, source.urls = rows.name, None, [f"job://{record.id}"]
            output = Output(settings, rows, source, provenance)
            with output.opened(resumes=False):
                tally = results.replay(rows, output.add, keep_places=form.numbers_only)
    if tally.failed:
        log.warning("the first failure: %s", tally.first_failure)
    log.info(
        "%s of %s rows, %s failed", *map("{:,}".format, (tally.finished, rows.count, tally.failed))
    )
    return 0


def _for_output(recipe: Recipe, settings: OutputSettings) -> Recipe:
    """With all columns of the input, and the answer's as the flags have them."""
    first, *others = recipe.steps
    if recipe.listed and (settings.column is not None or settings.spread):
        raise SetupError("--column and --spread are not for a job with steps, which have their own")
    column = first.column if settings.column is None else settings.column
    first = msgspec.structs.replace(first, column=column, spread=first.spread or settings.spread)
    return replace(recipe, steps=(first, *others), in_memory=False)
