"""One kept job in a runner, from its parts to its end. It is a `TableRun`, as `blockq run` is."""

import logging
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import TypeVar

from msgspec.structs import replace

from blockq.producer.job.listed.listing import Listing
from blockq.producer.job.provenance import Provenance
from blockq.producer.job.table.listed import progress_of
from blockq.producer.job.table.recorder import Recorder
from blockq.producer.job.table.run import TableRun
from blockq.producer.kept import trial
from blockq.producer.kept.content import FOR_RUNNING, Content
from blockq.producer.kept.journal import ModelSwapped, RunningBackend, RunningJournal
from blockq.producer.kept.upkeep import withdraw
from blockq.producer.runner.kept.hold import Hold, over_quota
from blockq.producer.runner.kept.slices import Slices
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.image_files import images_from
from blockq.producer.tables.prompts.rows import Rows
from blockq.protocol.errors import BlockqError, QueueFull, SetupError, Unavailable
from blockq.store import leases
from blockq.store.jobs.record import JobRecord, Progress
from blockq.store.jobs.records import Jobs
from blockq.store.kept.parts import Superseded
from blockq.store.queue.models import read_catalog

log = logging.getLogger(__name__)

T = TypeVar("T")

_SLICE_SECONDS, _BRIEF_PAUSE, _IDLE_PAUSE = 0.05, 0.02, 0.25
_STALLED_SECONDS = 10.0  # of waiting for one part


class _Cancelled(BaseException):
    """Past every handler of errors."""


class KeptRun:
    """The pool hosts its `slices`."""

    def __init__(self, core: Core, job_id: str, runner: str, has_store: bool) -> None:
        self._core, self._id, self._runner, self._has_store = core, job_id, runner, has_store
        self.slices = Slices(self._work)

    def _work(self) -> None:
        while True:
            with (
                suppress(Superseded, Unavailable, QueueFull),
                closing(Hold(self._core, self._id, self.slices.pause)) as hold,
            ):
                if leases.holders(self._core.link, [self._id]) == [self._runner]:
                    ledger = hold.take()
                    if not (record := Jobs(self._core.link).get(self._id)) or record.ended:
                        return
                    if not ledger:
                        gone = replace(record.progress, note="its rows have been removed")
                        Jobs(self._core.link).report(record.heading, gone, outcome="failed")
                        return
                    if _Attempt(hold, record, self.slices, self._has_store).run():
                        return
            self.slices.pause(_IDLE_PAUSE)


class _Attempt:
    """It starts from what is stored, as it would in any other runner."""

    def __init__(self, hold: Hold, record: JobRecord, slices: Slices, has_store: bool) -> None:
        self._hold, self._record, self._slices, self._has_store = hold, record, slices, has_store
        self._jobs = Jobs(hold.link)
        self._listing = Listing.of(hold.link, record, self._progress, self._told, hold.fence)
        self._run: TableRun | None = None
        self._provenance: Provenance | None = None
        self._rows = record.progress.rows
        self._doing = self._problem = ""
        self._slice_ends = 0.0

    def run(self) -> bool:
        """Returns whether the job has ended. If not, it has paused itself."""
        hold, listing = self._hold, self._listing
        try:
            self._run_to_end()
            self._store_the_rest()
            hold.persist(self._end)
        except _Cancelled:
            hold.persist(lambda: withdraw(hold.core.sender, hold.in_flight()))
            hold.set_in_flight({})
            hold.seal()
            hold.persist(lambda: listing.end("cancelled"))
        except (Superseded, Unavailable, QueueFull):
            raise
        except Exception as error:
            if _is_the_machines(error):
                raise
            if not isinstance(error, BlockqError):
                log.exception("job %r cannot go on", self._record.heading.name)
            self._pause_itself(str(error) or type(error).__name__)
            if isinstance(error, ModelSwapped):
                self._journal.change(swap_told=True)
            hold.persist(lambda: withdraw(hold.core.sender, hold.in_flight()))
            return False
        if listing.lost:
            raise Superseded
        log.info("job %r has ended", self._record.heading.name)
        return True

    def _run_to_end(self) -> None:
        hold = self._hold
        self._tell()
        while self._listing.controls.paused or not self._has_model():
            self._wait(_IDLE_PAUSE)
        self._doing = "reading its rows"
        self._journal = RunningJournal(self._record.id, hold.ledger().retries, hold)
        with closing(journal := self._journal), journal.explained(), Content() as content:
            content.download(hold.parts, FOR_RUNNING, journal, self._waiting, self._in_slices)
            backend = RunningBackend(hold.core, journal)
            self._check_models(backend)
            with images_from(content.image):
                rows = content.rows(backend, through=self._in_slices)
                recorder = Recorder(self._fresh_provenance(), journal, backend)
                run = TableRun(rows, lambda lines, _: recorder.add(lines), journal, backend)
                with closing(run):
                    self._drive(run, rows, backend)
                recorder.finish()

    def _drive(self, run: TableRun, rows: Rows, backend: RunningBackend) -> None:
        hold, listing = self._hold, self._listing
        self._run, self._rows, self._doing = run, rows.count, ""
        run.most_rows = trial.TRIAL_ROWS if self._journal.setting.on_trial else None
        while not run.done:
            hold.seal_if_due()
            ledger = hold.ledger()
            self._problem = hold.store_problem(ledger, not ledger.has_room) or over_quota(ledger)
            self._tell()
            if listing.controls.paused or self._problem:  # its rows come out of the queue
                goes_on, pause = bool(run.job and run.job.any_in_queue), _IDLE_PAUSE
            else:
                goes_on, pause = ledger.has_room, _BRIEF_PAUSE
            if goes_on:
                pause = self._turn(run, backend)
            self._slices.pause(pause)
        while listing.controls.why_paused:  # even with no row left, its owner is to see why
            self._wait(_IDLE_PAUSE)

    def _turn(self, run: TableRun, backend: RunningBackend) -> float:
        try:
            pause = run.turn()
        except SetupError as error:
            if not isinstance(error, ModelSwapped):
                backend.catalog(fresh=True)  # which has better words for a model that has changed
            raise
        if run.most_rows is not None and run.job:
            why = trial.verdict(run.tally, self._rows, run.job.schedule.all_read)
            if why:
                self._pause_itself(why)
            if why is not None:
                self._journal.change(on_trial=False)
                run.most_rows, pause = None, 0.0
        return pause

    def _check_models(self, backend: RunningBackend) -> None:
        """After a swap it pauses once. Whoever resumes it has chosen the models that are there."""
        journal = self._journal
        try:
            backend.catalog(fresh=True)
        except ModelSwapped:
            if not journal.setting.swap_told:
                raise
            journal.change(answering=frozenset(), swap_told=False)
            self._jobs.report(self._record.heading, Progress(rows=self._rows))
            raise Superseded from None  # so that it starts over, and counts from nothing
        journal.change(swap_told=False)
        backend.note_setting()

    def _store_the_rest(self) -> None:
        """Where no runner has a job store, it stays in Redis until one has."""
        hold = self._hold
        hold.seal()
        while (ledger := hold.ledger()).staged and (self._has_store or ledger.store):
            self._problem = hold.store_problem(ledger, is_behind=True)
            self._wait(_IDLE_PAUSE if self._problem else _BRIEF_PAUSE)

    def _end(self) -> None:
        self._hold.check()
        self._listing.end()

    def _has_model(self) -> bool:
        """What a template sends depends on it."""
        catalog = self._hold.persist(lambda: read_catalog(self._hold.link))
        return any(model.kinds for model in catalog.models.values())

    def _pause_itself(self, why: str) -> None:
        log.warning("job %r is paused: %s", self._record.heading.name, why)
        self._hold.persist(lambda: self._jobs.pause(self._record.id, why))
        self._listing.controls = replace(self._listing.controls, paused=True, why_paused=why)

    def _in_slices(self, items: Iterable[T]) -> Iterator[T]:
        """For the reading that comes before the first turn."""
        for item in items:
            if not self._run and time.monotonic() >= self._slice_ends:
                self._problem = ""
                self._wait(0)
                self._slice_ends = time.monotonic() + _SLICE_SECONDS
            yield item

    def _waiting(self, problem: str, seconds: float) -> None:
        self._problem = problem
        # A pause lets the pool give its place to another job, and all that was read would be lost.
        self._wait(_IDLE_PAUSE if seconds >= _STALLED_SECONDS else 0)

    def _wait(self, seconds: float) -> None:
        self._tell()
        self._slices.pause(seconds)

    def _tell(self) -> None:
        listing = self._listing
        listing.turn(self._run.job if self._run else None, self._problem)
        if listing.lost:
            raise Superseded
        if listing.controls.cancelled:
            raise _Cancelled

    def _progress(self) -> Progress:
        progress = Progress(rows=self._rows)
        if self._run:
            progress = progress_of(self._run.tally, self._rows)
            progress.prompt_tokens = self._journal.prompt_tokens
            progress.completion_tokens = self._journal.completion_tokens
        progress.note, progress.stuck = self._problem or self._doing, bool(self._problem)
        return progress

    def _fresh_provenance(self) -> Provenance:
        """Its tokens are counted anew, as every row is delivered again."""
        stored = self._hold.persist(lambda: self._jobs.provenance(self._record.id))
        counts = dict.fromkeys(("prompt_tokens", "cached_tokens", "completion_tokens"), 0)
        self._provenance = Provenance.read(stored | counts | {"models": [], "finished_at": ""})
        return self._provenance

    def _told(self) -> dict[str, object]:
        return self._provenance.to_dict() if self._provenance else {}


def _is_the_machines(error: BaseException | None) -> bool:
    """As when TMPDIR is full. Then the job is not at fault, and any runner may try again."""
    passing = OSError | MemoryError | sqlite3.OperationalError
    return error is not None and (isinstance(error, passing) or _is_the_machines(error.__context__))
