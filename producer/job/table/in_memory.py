"""`Client.table`: a run over a table in memory."""

import logging
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from blockq.producer.job.provenance import HashedRecords, InputUsed, Provenance
from blockq.producer.job.table.answers import describe
from blockq.producer.job.table.backend import QueueBackend, RunBackend, can_chat
from blockq.producer.job.table.journal import Journal
from blockq.producer.job.table.listed import listed
from blockq.producer.job.table.options import TableOptions
from blockq.producer.job.table.recorder import Recorder
from blockq.producer.job.table.run import TableRun
from blockq.producer.job.table.tally import Tally
from blockq.producer.sdk.core import Core
from blockq.producer.tables.cells import json_value
from blockq.producer.tables.frames import Frame, as_frame
from blockq.producer.tables.prompts.asking import Asker
from blockq.producer.tables.prompts.fields import PROMPT_COLUMNS, plain_name
from blockq.producer.tables.prompts.outputs import free_name
from blockq.producer.tables.prompts.read_steps import read_steps
from blockq.producer.tables.prompts.recipe import Recipe
from blockq.producer.tables.prompts.rows import Answer, Finished, Line, Rows
from blockq.producer.tables.read.records import Record
from blockq.producer.tables.write.layout import (
    DETAILS,
    answer_fields,
    asked_for,
    part_of,
    spread_of,
)
from blockq.protocol.errors import BlockqError, InvalidRequest, SetupError, shown
from blockq.protocol.request import KNOWN_NAMES

log = logging.getLogger(__name__)

_READ = KNOWN_NAMES | {*PROMPT_COLUMNS, "system", "custom_id", "method", "url", "body"}


def run_table(core: Core, options: TableOptions, stop: threading.Event | None = None) -> Any:
    """Once `stop` is set, it cancels its requests and raises."""

    def check() -> None:
        core.watcher.guard()
        if stop and stop.is_set():
            raise BlockqError("the call was cancelled")

    frame, backend = as_frame(options.rows), QueueBackend(core, check)
    recipe = frame_recipe(frame, options, backend)
    if next(frame.rows(frame.names[:1]), None) is None or options.limit == 0:
        return frame.extended(range(0), {step.column or "": [] for step in recipe.steps})
    records = HashedRecords(frame_records(frame, recipe))
    rows, lines = frame_rows(records, recipe), list[Line]()

    path = None if options.resume is None else Path(options.resume)
    used = InputUsed(rows.name, rows.count, rows_sha256=records.sha256)
    provenance = Provenance.of(used, recipe.plain())
    with closing(Journal(path)) as journal, journal.explained():
        if journal.began_with_scores():
            rows.prefer_scores()
        recorder = Recorder(provenance, journal, backend)

        def deliver(finished: Finished, model: str) -> None:
            recorder.add(finished)
            for row, _ in finished:
                row.request = row.record = None  # they may be large, and the frame has all of it
            lines.extend(finished)

        run = TableRun(rows, deliver, journal, backend)
        try:
            with listed(run, rows, core.link, provenance.to_dict):
                _warn(run.run(lambda _: check()))
                recorder.finish()
        except BaseException:
            if path is None:
                with suppress(BlockqError):
                    run.abandon()
            raise
        journal.mark_complete(rows.count)
    return extended(frame, rows, lines)


def frame_recipe(frame: Frame, options: TableOptions, backend: RunBackend) -> Recipe:
    has_models = "model" in map(plain_name, frame.names)
    models = backend.names() if has_models else []
    with _as_invalid():
        recipe = Recipe(
            steps=read_steps(options.steps, options.keys),
            listed=options.steps is not None,
            limit=options.limit,
            in_memory=True,
            models=models,
            can_chat=partial(can_chat, backend),
            whole_row=frame.row,
        )
        for step in recipe.steps:
            with recipe.naming(step):
                if step.column is None:
                    raise SetupError("column= must be a name, not None")
                if step.column in frame.names:
                    raise SetupError(
                        f"the table has a column {shown(step.column)}; "
                        "give the answer another with column="
                    )
        if options.limit is not None and options.limit < 0:
            raise SetupError(f"limit= must be at least 0, not {options.limit}")
    return recipe


def frame_records(frame: Frame, recipe: Recipe) -> Callable[[], Iterator[Record]]:
    """Of the columns that no step reads, only the names matter. They may hold anything."""
    read = _READ | recipe.used()
    wanted = [name for name in frame.names if plain_name(name) in read] or frame.names[:1]
    for name in wanted:
        if wanted.count(name) > 1:
            raise InvalidRequest(f"two columns are named {shown(name)}")

    def records() -> Iterator[Record]:
        for at, values in enumerate(frame.rows(wanted)):
            unread = {} if at else dict.fromkeys(frame.names)
            if recipe.needs_records:
                values = {name: _for_disk(value) for name, value in values.items()}
            yield Record(at, {**unread, **values}, typed=True, unit="row")

    return records


def frame_rows(records: Callable[[], Iterator[Record]], recipe: Recipe) -> Rows:
    with _as_invalid():
        return Rows("the table", records, recipe)


def extended(frame: Frame, rows: Rows, lines: Finished) -> Any:
    """A copy of the frame, with a row for each line, and the columns of each step."""
    added: dict[str, list[Any]] = {}
    for at, asker in enumerate(rows.steps):
        answers, column, spread = (
            [ln.answers[at] for ln in lines],
            asker.step.column,
            rows.outputs.spread[at],
        )
        answer, *parts = _parts(asker, answers)
        added[column or ""] = [part_of(each, answer) for each in answers]
        fields = [spread_of(each, spread) for each in answers] if spread else []
        for place, name in enumerate(spread.values()):
            added[name] = [values[place] for values in fields]
        for part in parts:
            name = free_name(
                f"{column}_{part}", column or "", {*frame.names, *rows.outputs.columns, *added}
            )
            added[name] = [part_of(each, part) for each in answers]
    numbers = [line.row.number for line in lines]
    in_place = rows.batch or numbers == list(range(len(numbers)))
    return frame.extended(range(len(numbers)) if in_place else numbers, added)


def _for_disk(cell: Any) -> Any:
    """It may be any object. One that cannot wait on disk with its row does so as its text."""
    try:
        if not isinstance(cell, str | bytes | int | float | None):
            pickle.dumps([[[[[cell]]]]])
    except Exception:  # whatever its class raises
        return json_value(cell)
    return cell


def _parts(asker: Asker, answers: Sequence[Answer | None]) -> list[str]:
    """Unlike a file's header, a frame need not have a column that no row has a value for."""

    def some_has(part: str) -> bool:
        return any(part_of(each, part) for each in answers)

    step, (answer, *others) = asker.step, answer_fields(asker)
    unusable = any(part_of(each, "partial_text") is not None for each in answers)
    any_inherited = any(each and not each.asked for each in answers)
    parts = [answer, *filter(some_has, others), *["votes"] * step.vote]
    parts += [name for name in asked_for(asker) if name != "metadata"]
    parts += ["reasoning"] * some_has("reasoning") + [*DETAILS * step.details]
    parts += ["error_code"] * (step.details or unusable or any_inherited)
    parts += ["error"] * (step.details or some_has("error")) + ["partial_text"] * unusable
    return list(dict.fromkeys(parts))


@contextmanager
def _as_invalid() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise InvalidRequest(str(error)) from None


def _warn(tally: Tally) -> None:
    for step in tally.steps:
        # Who gives `gold` wants to see the accuracy, and by default only warnings are shown.
        level = logging.WARNING if "gold" in (report := step.answers.report()) else logging.INFO
        for line in describe(report):
            log.log(level, "%s: %s", step.column, line)
    if tally.failed:
        log.warning(
            "%d of %d rows failed; the first: %s", tally.failed, tally.finished, tally.first_failure
        )
    if tally.truncated:
        log.warning("%d of %d texts were cut to fit the model", tally.truncated, tally.answers)
    if tally.cut_off:
        log.warning("max_tokens cut off %d of %d answers", tally.cut_off, tally.answers)
