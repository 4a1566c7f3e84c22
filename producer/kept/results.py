"""A kept job's results, as any process gets them back: its rows again, with the stored answers."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace as with_fields
from typing import Any

from msgspec.structs import replace

from blockq.producer.job.table.in_memory import extended
from blockq.producer.job.table.run import Deliver, replay
from blockq.producer.job.table.tally import Tally
from blockq.producer.kept import originals
from blockq.producer.kept.content import FOR_RUNNING, SERIES, Content
from blockq.producer.kept.fetch import for_a_while
from blockq.producer.kept.journal import KeptJournal, PastBackend
from blockq.producer.kept.upkeep import ledger_of
from blockq.producer.sdk.image_files import images_from
from blockq.producer.tables.frames import as_frame
from blockq.producer.tables.prompts.outputs import free_name
from blockq.producer.tables.prompts.rows import Finished, Line, Rows
from blockq.protocol.errors import Code, SetupError, shown
from blockq.protocol.result import error_result
from blockq.store.jobs.record import JobRecord
from blockq.store.kept.parts import Parts
from blockq.store.link import Link

log = logging.getLogger(__name__)

_UNFINISHED = error_result("", Code.NOT_FOUND, "the job has not come to this row")


class Results:
    """As they were when they were fetched."""

    def __init__(self, content: Content, journal: KeptJournal, partial: bool) -> None:
        self.content, self.backend = content, PastBackend(journal.setting)
        self._journal, self._partial = journal, partial

    def replay(self, rows: Rows, deliver: Deliver, keep_places: bool = False) -> Tally:
        """Rows that are not finished are left out, unless they must keep their places."""
        in_calls = rows.batch and "embed" in rows.kinds  # several rows make one line
        gap = _UNFINISHED if self._partial and (keep_places or in_calls) else None
        tally = replay(rows, deliver, self._journal, self.backend, gap)
        if tally.finished < rows.count and not self._partial:
            raise SetupError(
                f"only {tally.finished:,} of the job's {rows.count:,} rows have a result; "
                "`blockq job retry` runs the others"
            )
        return tally


@contextmanager
def open_results(
    link: Link, record: JobRecord, partial: bool, with_types: bool = True
) -> Iterator[Results]:
    ledger = ledger_of(link, record)
    if not partial and record.state not in ("done", "failed"):
        progress, name = record.progress, shown(record.heading.name)
        way_out = "" if record.state == "cancelled" else "`blockq job wait` waits for it, and "
        raise SetupError(
            f"job {name} is {record.state}, at {progress.done + progress.failed:,} of "
            f"{progress.rows:,} rows: {way_out}--partial gives the rows that are finished"
        )
    with (
        closing(KeptJournal(record.id, ledger.retries)) as journal,
        journal.explained(),
        Content() as content,
    ):
        series = SERIES if with_types else FOR_RUNNING
        content.download(Parts(link, record.id), series, journal, for_a_while())
        with images_from(content.image):
            yield Results(content, journal, partial)


def job_table(link: Link, record: JobRecord, partial: bool) -> Any:
    """As `table` would have returned it. For a job that came from a file, a list of dicts."""
    lines = list[Line]()

    def deliver(finished: Finished, model: str) -> None:
        for row, _ in finished:
            row.request = row.record = None  # they may be large, and the table has all of it
        lines.extend(finished)

    with open_results(link, record, partial) as results:
        content = results.content
        recipe = content.recipe(results.backend)
        records = [each.values for each in content.records(recipe.embeds_prompts)]
        if (first := recipe.steps[0]).column is None:
            column = free_name("answer", "answer", {name for each in records for name in each})
            recipe = with_fields(recipe, steps=(replace(first, column=column),))
        rows = content.rows(results.backend, recipe)
        if (tally := results.replay(rows, deliver)).failed:
            counts = tally.failed, tally.finished, tally.first_failure
            log.warning("%d of %d rows failed; the first: %s", *counts)
        table = originals.restored(content, records)
    return extended(as_frame(table), rows, lines)
