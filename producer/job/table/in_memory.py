"""`Client.table`: a run over a table in memory."""

import logging
import os
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from blockq.producer.job.table.backend import QueueBackend, RunBackend, can_chat
from blockq.producer.job.table.journal import Journal
from blockq.producer.job.table.run import TableRun, Tally
from blockq.producer.sdk.core import Core
from blockq.producer.tables.frames import Added, Frame, as_frame
from blockq.producer.tables.prompts.fields import PROMPT_COLUMNS, plain_name
from blockq.producer.tables.prompts.rows import Finished, Recipe, Rows
from blockq.producer.tables.read.records import Record
from blockq.producer.tables.read.source import text_or_file
from blockq.producer.tables.unusable import UNUSABLE
from blockq.producer.tables.write.layout import (
    ANSWERS,
    asked_for,
    free_name,
    parsed_answer,
    schema_fields,
)
from blockq.protocol.errors import BlockqError, InvalidRequest, SetupError, shown
from blockq.protocol.request import KNOWN_NAMES
from blockq.protocol.result import Result
from blockq.settings.commands import ChatSettings

log = logging.getLogger(__name__)

_DETAILS = ("status", "finish_reason", "prompt_tokens", "cached_tokens", "completion_tokens")
_READ = KNOWN_NAMES | {*PROMPT_COLUMNS, "system", "custom_id", "method", "url", "body"}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    template: str | None
    image: str | None
    column: str
    chat: bool | None
    system: str | None
    spread: bool
    details: bool
    data: Collection[str]
    fields: Collection[str]
    limit: int | None
    resume: str | os.PathLike[str] | None
    defaults: Mapping[str, Any]


def run_table(
    core: Core, table: object, options: TableOptions, stop: threading.Event | None = None
) -> Any:
    """Once `stop` is set, it cancels its requests and raises."""

    def check() -> None:
        core.watcher.guard()
        if stop and stop.is_set():
            raise BlockqError("the call was cancelled")

    frame, backend = as_frame(table), QueueBackend(core, check)
    has_models = "model" in map(plain_name, frame.names)
    models = backend.names() if has_models else []
    try:
        _check(frame, options)
        if next(frame.rows(frame.names[:1]), None) is None or options.limit == 0:
            return frame.extended(0, {options.column: []})
        rows = _rows(frame, options, backend, models)
        spread = schema_fields(rows) if options.spread else []
    except SetupError as error:
        raise InvalidRequest(str(error)) from None

    results: list[Result] = []

    def deliver(finished: Finished, model: str) -> None:
        results.extend(result for _, result in finished)

    path = None if options.resume is None else Path(options.resume)
    with closing(Journal(path)) as journal, journal.explained():
        run = TableRun(rows, deliver, journal, backend)
        try:
            _warn(run.run(lambda _: check()))
        except BaseException:
            if path is None:
                with suppress(BlockqError):
                    run.abandon()
            raise
    return frame.extended(len(results), _columns(frame, rows, results, spread, options))


def _check(frame: Frame, options: TableOptions) -> None:
    if not isinstance(options.column, str) or not options.column:
        raise SetupError(f"column= must be a name, not {shown(options.column)}")
    if options.column in frame.names:
        raise SetupError(
            f"the table has a column {shown(options.column)}; give the answer another with column="
        )
    if not isinstance(options.image, str | None):
        raise SetupError("image= must be a template that names a column, as in '{photo}'")
    if options.limit is not None and options.limit < 0:
        raise SetupError(f"limit= must be at least 0, not {options.limit}")


def _rows(
    frame: Frame, options: TableOptions, backend: RunBackend, models: Collection[str]
) -> Rows:
    recipe = Recipe(
        template=text_or_file("template=", options.template),
        image=options.image,
        chat=ChatSettings(chat=options.chat, system=text_or_file("system=", options.system)),
        defaults=options.defaults,
        data=[options.data] if isinstance(options.data, str) else list(options.data),
        fields=[options.fields] if isinstance(options.fields, str) else list(options.fields),
        limit=options.limit,
        in_memory=True,
        models=models,
        can_chat=partial(can_chat, backend),
    )
    used = {plain_name(name) for names in recipe.templates().needed() for name in names}
    # The others may hold anything, and be large. Only their names matter.
    wanted = [name for name in frame.names if plain_name(name) in _READ | used] or frame.names[:1]
    for name in wanted:
        if wanted.count(name) > 1:
            raise SetupError(f"two columns are named {shown(name)}")

    def records() -> Iterator[Record]:
        for at, values in enumerate(frame.rows(wanted)):
            unread = {} if at else dict.fromkeys(frame.names)
            yield Record(at, {**unread, **values}, typed=True, unit="row")

    return Rows("the table", records, recipe)


def _columns(
    frame: Frame, rows: Rows, results: list[Result], spread: list[str], options: TableOptions
) -> Added:
    column = options.column
    added: dict[str, list[Any]] = {}

    def add(name: str, values: list[Any]) -> None:
        added[free_name(name, column, {*frame.names, *added})] = values

    answer, *names = dict.fromkeys(name for kind in rows.kinds for name in ANSWERS[kind])
    add(column, [getattr(each, answer) if each.status == "done" else None for each in results])
    names = [name for name in names if any(getattr(result, name) for result in results)]
    answers = list(map(parsed_answer, results)) if spread else []
    for name in spread:
        add(name, [answer.get(name) for answer in answers])
    names += [name for name in asked_for(rows) if name != "metadata"]
    names += ["reasoning"] * any(result.reasoning for result in results)
    names += _DETAILS * options.details
    unusable = [each.text if each.error_code in UNUSABLE else None for each in results]
    any_unusable = any(text is not None for text in unusable)
    names += ["error_code"] * (options.details or any_unusable)
    names += ["error"] * (options.details or any(result.error for result in results))
    for name in dict.fromkeys(names):
        add(f"{column}_{name}", [getattr(result, name) for result in results])
    if any_unusable:
        add(f"{column}_partial_text", unusable)
    return added


def _warn(tally: Tally) -> None:
    if tally.failed:
        log.warning(
            "%d of %d rows failed; the first: %s", tally.failed, tally.finished, tally.first_failure
        )
    if tally.truncated:
        log.warning("%d of %d texts were cut to fit the model", tally.truncated, tally.finished)
    if tally.cut_off:
        log.warning("max_tokens cut off %d of %d answers", tally.cut_off, tally.finished)
