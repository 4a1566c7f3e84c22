"""Checks an input as `run` does, and hands it over as a kept job."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from blockq.producer.job.listed.attached import name_after
from blockq.producer.job.provenance import InputUsed, Provenance
from blockq.producer.job.table.backend import QueueBackend, RunBackend, check_models
from blockq.producer.job.table.in_memory import frame_recipe
from blockq.producer.job.table.options import TableOptions
from blockq.producer.kept import originals
from blockq.producer.kept.content import Content, Manifest
from blockq.producer.kept.hand_over import hand_over
from blockq.producer.sdk.core import Core
from blockq.producer.tables.frames import Frame, as_frame
from blockq.producer.tables.prompts.recipe import Recipe
from blockq.producer.tables.prompts.rows import Rows
from blockq.producer.tables.read.inputs import Input
from blockq.producer.tables.read.records import Record
from blockq.protocol.errors import InvalidRequest, SetupError, shown
from blockq.protocol.request import check_name
from blockq.settings.commands import InputSettings
from blockq.settings.deadlines import Deadline, parse_deadline
from blockq.store.jobs.record import DEFAULT_TENANT, Heading, JobRecord
from blockq.store.jobs.records import new_id
from blockq.store.kept.parts import KEPT


def start_table(
    core: Core, options: TableOptions, name: str | None, deadline: Deadline | None
) -> JobRecord:
    """For `Client.start`, whose rows are a table in memory or a path. Raises InvalidRequest."""
    backend = QueueBackend(core)
    try:
        if options.resume is not None:
            raise SetupError("resume= is for `table`: a kept job keeps its results by itself")
        if not isinstance(options.rows, str | os.PathLike):
            frame = as_frame(options.rows)
            recipe = frame_recipe(frame, options, backend)
            return _start_frame(core, options.rows, frame, recipe, name, deadline)
        recipe = frame_recipe(as_frame([]), options, backend)
        with Input(os.fsdecode(options.rows), InputSettings()) as source:
            return start_file(core, source, recipe, name, deadline)
    except SetupError as error:
        raise InvalidRequest(str(error)) from None


def start_file(
    core: Core, source: Input, recipe: Recipe, name: str | None, deadline: Deadline | None
) -> JobRecord:
    def fill(content: Content) -> tuple[Rows, InputUsed]:
        manifest = Manifest(source=source.name, recipe=recipe.to_json())
        # Blank rows too, since some formats of output tell a row only by its place.
        read = recipe.reader(partial(source.reader, keep_blank=True))
        count = content.add_records(read(), recipe)
        content.set_manifest(manifest)
        rows = _checked(content, QueueBackend(core))
        originals.keep_files(source.files, count, content)
        return rows, InputUsed.of(source, rows)

    return _start(core, fill, name, deadline)


def _start_frame(
    core: Core,
    table: object,
    frame: Frame,
    recipe: Recipe,
    name: str | None,
    deadline: Deadline | None,
) -> JobRecord:
    def records() -> Iterator[Record]:
        for at, values in enumerate(frame.rows(frame.names)):
            yield Record(at, values, typed=True, unit="row")

    def fill(content: Content) -> tuple[Rows, InputUsed]:
        stored = recipe.to_json()
        if twice := [each for each in frame.names if frame.names.count(each) > 1]:
            raise SetupError(f"two columns are named {shown(twice[0])}")
        count = content.add_records(records(), recipe) if frame.names and recipe.limit != 0 else 0
        if not count:
            raise SetupError("the table holds no rows")
        originals.keep_frame(table, count, content)
        content.set_manifest(Manifest(source="the table", recipe=stored))
        rows = _checked(content, QueueBackend(core))
        return rows, InputUsed.of_records("the table", rows.count, content.records())

    return _start(core, fill, name, deadline)


def _checked(content: Content, backend: RunBackend) -> Rows:
    """From the very records and recipe that a runner will have."""
    rows = content.rows(backend)
    check_models(backend, rows.recipe)
    return rows


def _start(
    core: Core,
    fill: Callable[[Content], tuple[Rows, InputUsed]],
    name: str | None,
    deadline: Deadline | None,
) -> JobRecord:
    if name is not None:
        check_name("name", name)
    due = None if deadline is None else parse_deadline(deadline)
    core.link.retry(core.link.touch)  # a wrong address fails before a long read
    with Content() as content:
        rows, used = fill(content)
        job_id, fields = new_id(), rows.defaults
        heading = Heading(
            id=job_id,
            kind=KEPT,
            tenant=fields.get("tenant") or DEFAULT_TENANT,
            name=name or name_after(used.name.removeprefix("the "), job_id[-8:]),
            priority=fields.get("priority") or "bulk",
        )
        provenance = Provenance.of(used, rows.recipe.plain()).to_dict()
        with core.link.replicated(core.sender.replicas):
            return hand_over(core.link, heading, content, rows.count, provenance, due)
