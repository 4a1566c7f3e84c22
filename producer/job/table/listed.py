"""A run over a table, as the list of jobs shows it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from blockq.producer.job.listed.attached import AttachedListing, attached_heading
from blockq.producer.job.table.run import TableRun
from blockq.producer.job.table.tally import Tally
from blockq.producer.tables.prompts.rows import Rows
from blockq.store.jobs.record import Progress, StepCount
from blockq.store.link import Link


def progress_of(tally: Tally, rows: int) -> Progress:
    return Progress(
        rows=rows,
        done=tally.finished - tally.failed,
        failed=tally.failed,
        resumed=tally.resumed + tally.refused,
        steps=[
            StepCount(
                column=step.column,
                done=step.done,
                failed=step.failed,
                skipped=step.skipped,
                answers=step.answers.report(),
            )
            for step in tally.steps
        ],
        failures=list(tally.first_failures),
        prompt_tokens=tally.prompt_tokens,
        completion_tokens=tally.completion_tokens,
    )


@contextmanager
def listed(
    run: TableRun,
    rows: Rows,
    link: Link,
    provenance: Callable[[], Mapping[str, Any]] = dict,
    name: str | None = None,
    deadline: float | None = None,
) -> Iterator[None]:
    """Inside, the run is an attached job, and raises JobCancelled if somebody cancels it.

    With a `name` it is a `blockq run`, and otherwise a `table` call.
    """
    heading = attached_heading("table" if name is None else "run", name, rows.steps[0].defaults)
    listing = AttachedListing(link, heading, lambda: progress_of(run.tally, rows.count), provenance)
    if name is not None:
        listing.claim_name(deadline)
    run.on_turn = listing.obey
    with listing.lasting():
        yield
