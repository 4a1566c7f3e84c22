"""A run over a table: its rows go through the plan, and their results into the journal."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from msgspec.structs import replace

from blockq.producer.job.job import Job
from blockq.producer.job.plan import Item, NoteForm
from blockq.producer.job.schedule import WINDOW, GoesOn
from blockq.producer.job.sorting.reorder import TURN_BYTES
from blockq.producer.job.steps.stepper import RowState, Stepper
from blockq.producer.job.steps.window import Window
from blockq.producer.job.table.backend import RunBackend, check_models, crowds
from blockq.producer.job.table.journal import Journal
from blockq.producer.job.table.resume import Asked, Ledger
from blockq.producer.job.table.tally import Tally
from blockq.producer.sdk.core import Core
from blockq.producer.tables.prompts.rows import Finished, Line, Rows
from blockq.protocol.errors import SetupError, Unavailable
from blockq.protocol.fields import Priority
from blockq.protocol.result import Result

_OUTAGE_PAUSE, _LOOK_SECONDS = 0.1, 1.0

Deliver = Callable[[Finished, str], None]
TableJob = Job[RowState, list[Line]]


class TableRun:
    """Call `turn`, with the pause that it returns, until it is `done`. `run` does so.

    `deliver` gets the finished rows in input order, with the name of the model. It gets none
    before a first answer has borne out what the catalog said of the model. With a `refusal`, the
    run raises that rather than ask a model anything.
    """

    def __init__(
        self,
        rows: Rows,
        deliver: Deliver,
        journal: Journal,
        backend: RunBackend,
        refusal: SetupError | None = None,
    ) -> None:
        self.tally = Tally.of(rows)
        self.done = False
        self.job: TableJob | None = None
        self.most_rows: int | None = None  # that may have been started
        self.on_turn: Callable[[TableJob | None], object] = lambda job: None  # before any send
        self._rows, self._deliver, self._journal, self._backend = rows, deliver, journal, backend
        self._refusal = refusal
        self._window, self._look_at = Window(), 0.0
        self._lane: tuple[Priority, str] = "bulk", ""  # of the last row that was read

    def run(self, report: Callable[[Tally], None]) -> Tally:
        with closing(self):
            while not self.done:
                pause = self.turn()
                report(self.tally)
                time.sleep(pause)
        return self.tally

    def turn(self) -> float:
        """Once it has begun, an outage of any length only makes turns in which nothing happens."""
        self._backend.check()
        job = self.job or self._begin()
        job.read(self._items)
        try:
            self._ledger.tidy(job.schedule.all_read)
            self.on_turn(job)
            self._fit_window(job)
            job.advance()
            if not self._ledger.bears_out():  # its rows stay in the queue
                self.close()
                self.job, self.tally = None, Tally.of(self._rows)
                return 0.0
            self._ledger.store()
            if job.all_finished:
                self._ledger.end()
        except Unavailable:
            return _OUTAGE_PAUSE
        ready = job.ready(WINDOW if self._ledger.confirmed or job.all_finished else 0)
        _give([line for lines in ready for line in lines], self._deliver, self._backend)
        self.done = job.done
        return job.pause()

    def abandon(self) -> None:
        """Cancel what is under way, for a run that nobody will resume."""
        if self.job:
            self.job.abandon()

    def close(self) -> None:
        if self.job:
            self.job.close()

    def _begin(self) -> TableJob:
        self.on_turn(None)
        rows, self._ledger = self._rows, Ledger(self._journal, self._backend)
        self._ledger.open(_first_steps(rows))
        check_models(self._backend, rows.recipe)
        if any("prefix" in asker.fields for asker in rows.steps):
            self._backend.prefix_digest("")  # now, since an outage must not break into a row
        self._stepper = Stepper(rows, self._ledger, self.tally)
        self._items = map(self._item, map(self._stepper.begin, rows))
        has_several = len(rows.steps) > 1
        self.job = Job(
            self._connect,
            self._finish,
            beside=RowState.take_unsent if has_several else None,
            note_form=NoteForm(RowState.flat, RowState.of_flat),
            resumed=self._ledger.left_in_queue,
            total=rows.count,
            on_send=self._ledger.in_flight.note if self._ledger.in_flight else None,
        )
        return self.job

    def _connect(self) -> Core:
        if self._refusal:
            raise self._refusal
        core = self._backend.connect()
        self.tally.started_at = time.monotonic()
        return core

    def _item(self, state: RowState) -> Item[RowState] | list[Line]:
        if not state.open:
            return self._stepper.lines(state)
        first = state.unsent.pop(0)
        if state.places:  # it has later steps
            self._window.expect(len(first.packed))
            self._lane = first.request.priority, first.request.tenant
        return Item(state, first)

    def _finish(self, state: RowState, result: Result) -> list[Line] | GoesOn:
        if state.places:
            self._window.note(result, state.open[result.id].shared)
        self._stepper.land(state, result)
        return GoesOn(state.take_unsent()) if state.open else self._stepper.lines(state)

    def _fit_window(self, job: TableJob) -> None:
        schedule, branches = job.schedule, self._stepper.branches
        schedule.most_started = math.inf if self.most_rows is None else self.most_rows
        if len(branches.roots) > 1:
            schedule.most_open = WINDOW // len(branches.roots)
        if any(branches.waits):
            if self.tally.started_at is not None and time.monotonic() >= self._look_at:
                self._look_around(job)
            self._window.open_rows = schedule.open_rows
            schedule.most_open = min(self._window.rows, WINDOW // len(branches.roots))

    def _look_around(self, job: TableJob) -> None:
        priority, tenant = self._lane
        found = crowds(self._backend, self._rows.recipe, job.steering.priority or priority, tenant)
        self._window.see(found, len(job.schedule.in_flight))
        self._look_at = time.monotonic() + _LOOK_SECONDS


def replay(
    rows: Rows,
    deliver: Deliver,
    journal: Journal,
    backend: RunBackend,
    unfinished: Result | None = None,
) -> Tally:
    """Delivers what the journal has, and asks no model.

    A row that lacks an answer is left out, unless `unfinished` is given to stand for those.
    """
    tally, ledger = Tally.of(rows), Ledger(journal, backend)
    ledger.open(_first_steps(rows), sends=False)
    stepper = Stepper(rows, ledger, tally, replay=True)
    lines, size = list[Line](), 0
    for state in map(stepper.begin, rows):
        while unfinished and state.open:
            stepper.land(state, replace(unfinished, id=next(iter(state.open))))
        if not state.open:
            lines += stepper.lines(state)
            size += state.row.size
        if len(lines) >= WINDOW or size >= TURN_BYTES:
            _give(lines, deliver, backend)
            lines, size = [], 0
    _give(lines, deliver, backend)
    return tally


def _first_steps(rows: Rows) -> Iterator[Asked]:
    for row in rows:
        if row.request:
            yield Asked(row.request, row.id if row.named else "", row.overruled_model)


def _give(lines: list[Line], deliver: Deliver, backend: RunBackend) -> None:
    if lines:
        catalog = backend.catalog()
        for row, _ in lines:
            row.model = catalog.answering(row.request) if row.call else ""
        deliver(lines, backend.model())
