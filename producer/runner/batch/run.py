"""Runs a batch as a Job whose journal is in Redis: each round saves its lines with the record.

A row's id comes from its number. So after a crash, another runner takes up the rows that have no
line, and sends only those that the queue lacks.
"""

import time
from collections import deque
from itertools import islice, takewhile

import msgspec

from blockq.producer.job.job import Job
from blockq.producer.job.listed.listing import Listing
from blockq.producer.job.schedule import WINDOW
from blockq.producer.runner.batch.lines import LineMaker, ending_of, make_room, provenance_of
from blockq.producer.runner.batch.rows import BatchRows, RowPart
from blockq.producer.runner.batch.validation import ROUND_SECONDS, Validation, problem
from blockq.producer.sdk.core import Core
from blockq.store.batch_api import listed
from blockq.store.batch_api.batches import Batches, OutputLine, Written
from blockq.store.batch_api.files import ContentLost, Files
from blockq.store.batch_api.record import Batch
from blockq.store.jobs.record import Progress

# Rows wait in the queue in order of arrival, so each one there delays the tenant's next batch.
# This many keep a worker busy; there are more only while the workers take all they are given.
AHEAD = 256
_WRITTEN_BYTES, _WRITTEN_ROWS = 4 << 20, 1024  # in one round


class BatchRun:
    """It keeps its job from round to round, unless a round fails or another runner writes rows."""

    def __init__(self, core: Core) -> None:
        self._core, self._batches = core, Batches(core.link)
        self._validation: Validation | None = None
        self._work: _Work | None = None
        self._listing: Listing | None = None
        self._progress = 0, 0  # of the record, as the job has left it

    def advance(self, batch: Batch) -> bool:
        """One round, on the record as it is stored now. Returns whether to go on at once."""
        if self._progress != _progress(batch):
            self.close()
        before, status, written = msgspec.json.encode(batch), batch.status, Written()
        try:
            busy = self._round(batch, written)
            unchanged = msgspec.json.encode(batch) == before and not written.lines
            saved = unchanged or self._batches.save(batch, written)
        except BaseException:
            self.close()
            raise
        self._progress = _progress(batch)
        if not saved:  # somebody else came first, so none of this has happened
            batch.status = status
            if written.lines or written.held:
                self.close()
        return busy or not saved

    def close(self) -> None:
        if self._work:
            self._work.job.close()
        self._work = self._validation = None

    def _round(self, batch: Batch, written: Written) -> bool:
        try:
            if batch.total > batch.rows_in_files and not self._work:
                self._work = _Work(self._core, batch)
            self._obey(batch)
            if not batch.total:
                self._validate(batch, written)
            elif self._work and batch.rows_in_files < batch.total:
                return self._work.advance(batch, written)
            elif batch.status == "cancelling":
                batch.enter("cancelled")
            elif batch.errors:
                batch.enter("failed")
            elif batch.status == "in_progress" and not batch.cut_short:
                batch.enter("finalizing")
            else:
                batch.enter("completed" if batch.status == "finalizing" else "expired")
        except ContentLost as error:
            self.close()  # its rows have ended early, which would pass for their real end
            batch.errors = [problem("file_lost", str(error))]
            batch.enter("failed")
        return True

    def _obey(self, batch: Batch) -> None:
        """Tell the list of jobs how far it is, and take its controls from there."""
        self._batch, link = batch, self._core.link
        if not self._listing:
            listed.enlist(link, batch)  # its gateway may have died before that
            self._listing = Listing(link, listed.heading_of(batch), self._counts, self._provenance)
        self._listing.turn(self._work.job if self._work else None)
        if self._listing.controls.cancelled and batch.status in ("validating", "in_progress"):
            batch.enter("cancelling")

    def _counts(self) -> Progress:
        progress = listed.progress_of(self._batch)
        progress.resumed = self._work.found_finished if self._work else 0
        return progress

    def _provenance(self) -> dict[str, object]:
        return self._batch.provenance

    def _validate(self, batch: Batch, written: Written) -> None:
        if batch.status == "cancelling":
            return batch.enter("cancelled")
        found = self._validation = self._validation or Validation(Files(self._core.link), batch)
        if not found.advance():
            return None
        self._validation, batch.errors = None, found.errors
        batch.total, batch.expansion, batch.has_lists = found.rows, found.expansion, found.has_lists
        batch.longest = found.longest
        if batch.errors or not make_room(self._batches, batch):
            batch.total = 0
            return batch.enter("failed")
        written.offer, batch.provenance = True, provenance_of(batch, found.sha256).to_dict()
        return batch.enter("in_progress")


class _Work:
    """The job of a batch's remaining rows, and those whose lines are next in its files."""

    def __init__(self, core: Core, batch: Batch) -> None:
        self._core, self._rows = core, BatchRows(core.link, batch)
        self._items = self._rows.items()
        self._ready = deque[int]()
        self.found_finished = batch.finished
        self.job = Job[RowPart, int | None](
            lambda: core,
            self._rows.finish,
            # A plan would scatter the texts of a row, whose vectors wait in memory for its last.
            planned=not (ending_of(batch) or batch.has_lists),
            resumed=True,  # a runner may have been killed between sending rows and saving that
        )
        self.job.schedule.window = AHEAD

    def advance(self, batch: Batch, written: Written) -> bool:
        job, schedule, unsaved = self.job, self.job.schedule, self._rows.unsaved
        if not (self._ready or unsaved):
            self._rows.batch = batch
            if ending := ending_of(batch):
                job.cancel()
            schedule.window = WINDOW if ending else self._window()
            job.read(self._items)
            job.advance()
            self._ready += (row for row in job.ready() if row is not None)
        before = batch.line_bytes
        self._write(batch, written)
        batch.in_flight = len(schedule.in_flight)
        more_may_wait = batch.line_bytes - before >= _WRITTEN_BYTES  # large results come in parts
        return bool(self._ready or unsaved) or more_may_wait or not job.pause()

    def _window(self) -> int:
        schedule = self.job.schedule
        sent = len(schedule.in_flight)
        waits = sent and len(schedule.waiting) and not schedule.queue_is_full
        may_send = waits and not self.job.steering.holds_back
        hungry = may_send and self._core.sender.locate([]).all_taken
        return min(sent + max(sent, AHEAD), WINDOW) if hungry else AHEAD

    def _write(self, batch: Batch, written: Written) -> None:
        """Lines that are next go into the files. The others are held back, but are safe too."""
        ready, unsaved, maker = self._ready, self._rows.unsaved, LineMaker(self._core.link, batch)
        room, until = _WRITTEN_BYTES, time.monotonic() + ROUND_SECONDS
        while (ready or unsaved) and room > 0 and time.monotonic() < until:
            row = ready[0] if ready else next(iter(unsaved))
            if answer := unsaved.pop(row, None):
                lines = [maker.line(row, answer)]
                # A webhook has yet to read its result.
                if answer.row.first and not answer.row.first.webhook:
                    written.spent += [result.id for result in answer.results]
            else:
                lines = self._held_lines(batch, room)
            (written.lines if ready else written.held).extend(lines)
            for line in lines:
                room -= len(line.content)
                if ready:
                    ready.popleft()
        maker.note_what_was_run()

    def _held_lines(self, batch: Batch, room: int) -> list[OutputLine]:
        rows = takewhile(lambda row: row not in self._rows.unsaved, self._ready)
        return Batches(self._core.link).held_lines(batch, list(islice(rows, _WRITTEN_ROWS)), room)


def _progress(batch: Batch) -> tuple[int, int]:
    return batch.finished, batch.rows_in_files
