"""Works on a batch in rounds. Each round is saved whole, so any job can go on from the record.

A row is sent only once the record says that it may be in the queue, and under an id that comes
from its number. So after a crash, what the queue does not know is exactly what is left to send.
"""

import json
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import msgspec

from blockq.producer.job.flight import Flight
from blockq.producer.job.likeness import answer_key, copy_of
from blockq.producer.openai.batch import batch_line, parse_batch_row, verdict
from blockq.producer.openai.calls import EMBEDDINGS, Call, Json, check_expansion
from blockq.producer.openai.tenants import within_tenant
from blockq.producer.runner.batch_plan import BatchPlanner, planned_lines, planned_places
from blockq.producer.runner.input_file import InputLine, problem, read_lines, validate
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import Outgoing
from blockq.producer.sdk.ticket import Ticket
from blockq.protocol import limits
from blockq.protocol.errors import Code, InvalidRequest
from blockq.protocol.json_lines import json_line
from blockq.protocol.kinds import over_defaults
from blockq.protocol.request import DEFAULT_TTL, Request
from blockq.protocol.result import Result, error_result
from blockq.store.batch_api.batches import PLANNED_FORMAT, Batch, Batches, Place, Written
from blockq.store.batch_api.files import ContentLost, Files
from blockq.store.batch_api.plans import HeldLine, Plans
from blockq.store.link import Command
from blockq.store.queue.models import read_catalog

# Rows wait in the queue in order of arrival, so each one there delays the tenant's next batch.
# This many keep a worker busy; there are more only while the workers take all they are given.
AHEAD = 256
_LEAST_SENT = 64  # enough to sort into blocks
_SPAN_ROWS, _SPAN_CHUNKS = 4096, 128  # from head to tail at most
_WRITTEN_BYTES = 4 << 20
_REASON_LENGTH = 300
_PROLONG_ROWS = 256

_CANCELLED = ("batch_cancelled", "the batch was cancelled before this row was done")
_EXPIRED = ("batch_expired", "the completion window ended before this row was done")


class _Unwritten(NamedTuple):
    custom_id: str
    call: Call | None  # none for a bad row
    tickets: list[Ticket]  # one for each of the call's requests
    row: int
    after: Place
    copy: Request | None  # its request, if the ticket is that of an equal row

    @property
    def results(self) -> list[Result]:
        """Empty until all are there."""
        results = [ticket.result for ticket in self.tickets if ticket.result]
        return results if len(results) == len(self.tickets) else []


class BatchRun:
    """Between rounds it keeps the rows from head to tail, unless somebody else saves the batch."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._batches, self._files = Batches(core.link), Files(core.link)
        self._revision: int | None = None

    def advance(self, batch: Batch) -> bool:
        """One round, on the record as it is stored now. Returns whether there is more to do."""
        resumed = batch.revision != self._revision
        if resumed:
            self._flight, self._rows = Flight(self._core), deque[_Unwritten]()
            self._widest = 0  # the most requests that a row has had
            self._original: tuple[str, Ticket] | None = None  # the last row sent, by `answer_key`
        self._plans, self._of_plan = Plans(self._core.link, batch.id, batch.input), list[Command]()
        self._batch, self._written, self._revision = batch, Written([], [], [], self._of_plan), None
        before, status = msgspec.json.encode(batch), batch.status
        head, tail = batch.head, batch.tail
        try:
            if not batch.total:
                self._validate()
            elif batch.rows_in_files < batch.total:
                self._run(resumed)
            elif batch.status == "cancelling":
                batch.enter("cancelled")
            else:
                batch.enter("completed" if batch.status == "finalizing" else "expired")
        except ContentLost as error:
            batch.errors = [problem("file_lost", str(error))]
            batch.enter("failed")
        changed = self._of_plan or msgspec.json.encode(batch) != before
        if changed and not self._batches.save(batch, self._written):
            batch.status = status  # somebody else came first, so none of this has happened
            return True
        self._revision = batch.revision
        written = max(batch.head.row - head.row, self._lines_written())
        moved = batch.status != status or batch.tail != tail or batch.head.row == batch.total
        return moved or written >= _LEAST_SENT or bool(written and self._ending())

    def _lines_written(self) -> int:
        return len(self._written.output) + len(self._written.error_output)

    def _ending(self) -> tuple[str, str] | None:
        if self._batch.status == "cancelling":
            return _CANCELLED
        return _EXPIRED if time.time() >= self._batch.expires_at else None

    def _validate(self) -> None:
        batch = self._batch

        def accept(line: InputLine, given: Json) -> None:
            try:
                planner.add(line, self._outgoing(parse_batch_row(given), line.row, 0).request)
            except InvalidRequest:  # it gets its error when its turn comes
                planner.add(line, None)
            if not line.row % _PROLONG_ROWS:
                self._batches.prolong(batch.id)

        with closing(BatchPlanner()) as planner:
            total, batch.errors = validate(self._files, batch, accept)
            if not batch.errors and (order := planner.plan()):
                batch.format = PLANNED_FORMAT
                self._of_plan.append(self._plans.storing(order))
        if batch.errors:
            batch.enter("cancelled" if batch.status == "cancelling" else "failed")
            return
        batch.total = total
        if batch.status == "validating":
            batch.enter("in_progress")

    def _run(self, resumed: bool) -> None:
        batch, flight, ending = self._batch, self._flight, self._ending()
        if batch.planned:
            self._release()
        known = len(self._rows)
        self._board(resumed)
        sending = len(self._rows) > known
        if resumed:
            flight.recover()
        if ending:
            flight.cancel()
        flight.advance(more_to_come=False)  # more come only as these finish
        self._collect(ending)
        statuses = [verdict(results).status for row in self._rows if (results := row.results)]
        done = statuses.count("done")
        failed = batch.error_output.rows + len(self._written.error_output) + batch.held_failures
        batch.completed = batch.head.row - failed + done
        batch.failed = failed + len(statuses) - done
        hungry = not (sending or flight.full) and self._core.sender.locate([]).all_taken
        if ending:
            self._extend(_SPAN_ROWS)
        elif (room := max(AHEAD, len(flight)) if hungry else AHEAD - len(flight)) >= _LEAST_SENT:
            self._extend(room)
        if batch.head.row == batch.total and batch.status == "in_progress" and not batch.cut_short:
            batch.enter("finalizing")

    def _board(self, resumed: bool) -> None:
        """Take on the rows that the record has reached."""
        batch = self._batch
        start = self._rows[-1].after if self._rows else batch.head
        if batch.planned:
            lines = planned_lines(self._plans, start, batch.tail.row)
        else:
            lines = islice(read_lines(self._files, batch, start), batch.tail.row - start.row)
        for line in lines:
            given, call, copy = line.parse(), None, None
            try:
                call = parse_batch_row(given)
                requests = [self._outgoing(call, line.row, at) for at in range(len(call.requests))]
                first, alone = requests[0].request, len(requests) == 1
                answer = answer_key(first) if batch.planned and alone else ""
                if answer and self._original and self._original[0] == answer:
                    tickets, copy = [self._original[1]], first
                else:
                    tickets = [self._flight.add(outgoing, sent=resumed) for outgoing in requests]
                    self._original = answer, tickets[0]
            except InvalidRequest as error:
                tickets = [self._core.ticket(batch.request_id(line.row))]
                tickets[0].end(error.error_code, str(error), error.field)
            row = _Unwritten(given["custom_id"], call, tickets, line.row, line.after, copy)
            self._rows.append(row)
            self._widest = max(self._widest, len(tickets))

    def _outgoing(self, call: Call, row: int, index: int) -> Outgoing:
        batch = self._batch
        own = {"id": batch.request_id(row) + (f".{index}" if index else ""), "ttl": DEFAULT_TTL}
        fields = over_defaults(call.requests[index], batch.defaults) | own
        outgoing = Outgoing.of(within_tenant(fields, batch.forced.get("tenant")))
        if call.echo or index == 1:
            check_expansion(call, outgoing.request, limits.REQUEST_BYTES)
        return outgoing

    def _collect(self, ending: tuple[str, str] | None) -> None:
        """Turn the finished rows at the head into lines."""
        batch, size = self._batch, 0
        while size < _WRITTEN_BYTES and self._rows and (results := self._rows[0].results):
            if not size:
                self._catalog = read_catalog(self._core.link)
                batch.model = batch.model or self._catalog.first or None
            for at, result in enumerate(results):
                if ending and result.error_code == Code.CANCELLED:
                    results[at], batch.cut_short = error_result(result.id, *ending), True
            size += self._write(self._rows.popleft(), results)

    def _write(self, row: _Unwritten, results: list[Result]) -> int:
        batch, written = self._batch, self._written
        batch.head = row.after
        results = [copy_of(results[0], row.copy)] if row.copy else results
        result = verdict(results)
        if result.status != "done" and not batch.first_failure:
            batch.first_failure = (
                f"line {row.after.line - 1}: {(result.error or '')[:_REASON_LENGTH]}"
            )
        batch.prompt_tokens += sum(each.prompt_tokens for each in results)
        batch.cached_tokens += result.cached_tokens
        batch.completion_tokens += result.completion_tokens
        batch.reasoning_tokens += result.reasoning_tokens or 0
        if (sent := row.tickets[0].outgoing) and result.status == "done":
            batch.model = self._catalog.answering(sent.request) or batch.model
        line = batch_line(row.custom_id, results, row.call, batch.model or "")
        # An id that was cut from a text may end in half a surrogate pair, which only `json` writes.
        content = json_line(line | {"custom_id": msgspec.Raw(json.dumps(row.custom_id))})
        failed = result.status != "done"
        if batch.planned:
            self._of_plan.append(self._plans.holding(HeldLine(row.row, failed, content)))
            batch.held_failures += failed
        else:
            (written.error_output if failed else written.output).append(content)
        if not (row.call and row.call.requests[0].get("webhook")):  # which has yet to read it
            written.spent.extend(each.id for each in results)
        return len(content)

    def _release(self) -> None:
        """Move the held lines that are next into the files, which so keep the input's order."""
        batch, written, size = self._batch, self._written, 0
        for line in islice(self._plans.held(batch.rows_in_files), _SPAN_ROWS):
            (written.error_output if line.failed else written.output).append(line.content)
            self._of_plan.append(self._plans.releasing(line.row))
            batch.held_failures -= line.failed
            if (size := size + len(line.content)) >= _WRITTEN_BYTES:
                break
        if not size and batch.head.row == batch.total:
            raise ContentLost(batch.output.file_id)

    def _extend(self, count: int) -> None:
        batch = self._batch
        # Rows are counted as requests. Until some have been seen, one row may be a thousand.
        if batch.endpoint == EMBEDDINGS and not self._ending():
            count = -(-count // self._widest) if self._widest else int(batch.tail == batch.head)
        count = min(count, min(batch.head.row + _SPAN_ROWS, batch.total) - batch.tail.row)
        if batch.tail.chunk - batch.head.chunk < _SPAN_CHUNKS:
            for place in self._places(count):
                batch.tail = place
                if batch.tail.chunk - batch.head.chunk >= _SPAN_CHUNKS:
                    break

    def _places(self, most: int) -> Iterator[Place]:
        batch = self._batch
        if batch.planned:
            return planned_places(self._plans, batch.tail, most, batch.total)
        return (line.after for line in islice(read_lines(self._files, batch, batch.tail), most))
