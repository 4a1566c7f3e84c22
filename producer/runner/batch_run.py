"""Runs a batch as a Job whose journal is in Redis: each round saves its lines with the record.

A row's id comes from its number. So after a crash, another runner takes up the rows that have no
line, and sends only those that the queue lacks.
"""

import time
from collections import deque

import msgspec

from blockq.producer.job.job import Job
from blockq.producer.job.schedule import WINDOW
from blockq.producer.runner.batch_rows import CANCELLED, EXPIRED, BatchRows, RowPart
from blockq.producer.runner.input_file import problem, validate
from blockq.producer.sdk.core import Core
from blockq.store.batch_api.batches import Batch, Batches, OutputLine, Written
from blockq.store.batch_api.files import ContentLost, Files

# Rows wait in the queue in order of arrival, so each one there delays the tenant's next batch.
# This many keep a worker busy; there are more only while the workers take all they are given.
AHEAD = 256
_WRITTEN_BYTES = 4 << 20  # in one round


class BatchRun:
    """It keeps its job from round to round, unless a round fails or another runner writes rows."""

    def __init__(self, core: Core) -> None:
        self._core, self._batches = core, Batches(core.link)
        self._work: _Work | None = None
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
        self._work = None

    def _round(self, batch: Batch, written: Written) -> bool:
        try:
            if not batch.total:
                self._validate(batch)
            elif batch.rows_in_files < batch.total:
                self._work = self._work or _Work(self._core, batch)
                return self._work.advance(batch, written)
            elif batch.status == "in_progress" and not batch.cut_short:
                batch.enter("finalizing")
            elif batch.status == "cancelling":
                batch.enter("cancelled")
            else:
                batch.enter("completed" if batch.status == "finalizing" else "expired")
        except ContentLost as error:
            self.close()  # its rows have ended early, which would pass for their real end
            batch.errors = [problem("file_lost", str(error))]
            batch.enter("failed")
        return True

    def _validate(self, batch: Batch) -> None:
        total, batch.errors = validate(Files(self._core.link), batch)
        if batch.errors:
            batch.enter("cancelled" if batch.status == "cancelling" else "failed")
            return
        batch.total = total
        if batch.status == "validating":
            batch.enter("in_progress")


class _Work:
    """The job of a batch's remaining rows, and its lines that are yet to be saved."""

    def __init__(self, core: Core, batch: Batch) -> None:
        self._sender, self._rows = core.sender, BatchRows(core.link, batch)
        self._items = self._rows.items()
        self._ready = deque[OutputLine]()
        self.job = Job[RowPart, OutputLine | None](
            lambda: core,
            self._rows.finish,
            planned=not _ending(batch),
            resumed=batch.finished + batch.in_flight > 0,
        )
        self.job.schedule.window = AHEAD

    def advance(self, batch: Batch, written: Written) -> bool:
        job, schedule, unsaved = self.job, self.job.schedule, self._rows.unsaved
        if not (self._ready or unsaved):
            self._rows.begin_round(batch, ending := _ending(batch))
            if ending:
                job.cancel()
            schedule.window = WINDOW if ending else self._window()
            job.read(self._items)
            job.advance()
            self._ready += filter(None, job.ready())
        self._write(batch, written)
        batch.in_flight = len(schedule.in_flight)
        return bool(self._ready or unsaved) or not job.pause()

    def _window(self) -> int:
        schedule = self.job.schedule
        sent = len(schedule.in_flight)
        waits = sent and len(schedule.waiting) and not schedule.queue_is_full
        hungry = waits and self._sender.locate([]).all_taken
        return min(sent + max(sent, AHEAD), WINDOW) if hungry else AHEAD

    def _write(self, batch: Batch, written: Written) -> None:
        """Lines that are next go into the files. The others are held back, but are safe too."""
        unsaved, size = self._rows.unsaved, 0
        while size < _WRITTEN_BYTES and (self._ready or unsaved):
            if self._ready:
                written.lines.append(line := self._ready.popleft())
            else:
                written.held.append(line := next(iter(unsaved.values())).line)
            if answer := unsaved.pop(line.row, None):
                answer.count_in(batch)
                written.spent += answer.spent
            size += len(line.content)


def _ending(batch: Batch) -> str | None:
    if batch.status == "cancelling":
        return CANCELLED
    return EXPIRED if time.time() >= batch.expires_at else None


def _progress(batch: Batch) -> tuple[int, int]:
    return batch.finished, batch.rows_in_files
