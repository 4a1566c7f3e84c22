"""One round of work on a batch. Nothing is kept between rounds, so any runner can do the next.

A row is sent only once the record says that it may be in the queue, and under an id that comes
from its number. So after a crash, what the queue does not know is exactly what is left to send.
"""

import time
from collections.abc import Iterator
from itertools import islice

import msgspec

from blockq.errors import InvalidRequest
from blockq.producer.jobs.rows import Row, problem, read_rows, validate
from blockq.producer.openai_format import Call, batch_line, parse_batch_row
from blockq.producer.sender import Outgoing, Sender
from blockq.request import DEFAULT_TTL
from blockq.result import Result, error_result
from blockq.store.batches import Batch, Batches, BatchStatus
from blockq.store.files import ContentLost, Files

# Rows wait in the queue in order of arrival, so each one there delays the tenant's next batch.
# This many keep a worker busy; there are more only while the workers take all they are given.
AHEAD = 256
_LEAST_SENT = 64  # enough to sort into blocks
_SPAN_ROWS, _SPAN_CHUNKS = 4096, 128  # from head to tail at most
_RESULTS_PER_READ = 64
_WRITTEN_BYTES = 4 << 20

_CANCELLED = ("batch_cancelled", "the batch was cancelled before this row was done")
_EXPIRED = ("batch_expired", "the completion window ended before this row was done")


class Round:
    def __init__(self, sender: Sender, batch: Batch) -> None:
        self._sender, self._link, self._batch = sender, sender.link, batch
        self._batches, self._files = Batches(self._link), Files(self._link)
        self._output: list[bytes] = []
        self._error_output: list[bytes] = []
        self._spent: list[str] = []
        self._ending: tuple[str, str] | None = None
        if batch.status == "cancelling":
            self._ending = _CANCELLED
        elif time.time() >= batch.expires_at:
            self._ending = _EXPIRED

    def run(self) -> bool:
        """Whether there is more to do at once."""
        batch = self._batch
        before, status, tail = msgspec.json.encode(batch), batch.status, batch.tail
        try:
            if not batch.total:
                self._validate()
            elif batch.head.row < batch.total:
                self._advance()
            else:
                batch.enter(self._outcome())
        except ContentLost as error:
            batch.errors = [problem("file_lost", str(error))]
            batch.enter("failed")
        if msgspec.json.encode(batch) == before:
            return False
        if not self._batches.save(batch, self._output, self._error_output, self._spent):
            batch.status = status  # somebody else came first, so none of this has happened
            return True
        written = len(self._output) + len(self._error_output)
        moved = batch.status != status or batch.tail != tail or batch.head.row == batch.total
        return moved or written >= _RESULTS_PER_READ or bool(written and self._ending)

    def _outcome(self) -> BatchStatus:
        if self._batch.status == "cancelling":
            return "cancelled"
        return "completed" if self._batch.status == "finalizing" else "expired"

    def _validate(self) -> None:
        batch = self._batch
        total, batch.errors = validate(self._files, batch)
        if batch.errors:
            batch.enter("cancelled" if batch.status == "cancelling" else "failed")
            return
        batch.total = total
        if batch.status == "validating":
            batch.enter("in_progress")

    def _advance(self) -> None:
        batch = self._batch
        numbers = range(batch.head.row, batch.tail.row)
        letters, hungry = self._batches.survey([batch.request_id(number) for number in numbers])
        states = dict(zip(numbers, letters, strict=True)) | dict.fromkeys(batch.refused, "f")
        if self._ending:
            self._withdraw(states, self._ending)
        else:
            hungry = not self._send(states) and hungry
        self._collect(states)
        letters = "".join(states.values())
        batch.completed = batch.output.rows + len(self._output) + letters.count("d")
        batch.failed = batch.error_output.rows + len(self._error_output) + letters.count("f")
        waiting = letters.count("w") + letters.count("u")
        if self._ending:
            self._extend(_SPAN_ROWS)
        elif (room := max(AHEAD, waiting) if hungry else AHEAD - waiting) >= _LEAST_SENT:
            self._extend(room)
        if batch.head.row == batch.total and batch.status == "in_progress" and not batch.cut_short:
            batch.enter("finalizing")

    def _send(self, states: dict[int, str]) -> bool:
        """Send the rows that the queue does not know. Returns whether there were any."""
        requests = self._requests(states, "u")
        refusals = self._sender.send(list(requests.values()))
        for number, refusal in zip(requests, refusals, strict=True):
            if isinstance(refusal, InvalidRequest):  # a QueueFull is tried again next round
                self._refuse(states, number, refusal.error_code, str(refusal))
        if None in refusals:
            self._sender.flush()  # more come only as these finish, so `static` must not wait
        return bool(requests)

    def _withdraw(self, states: dict[int, str], ending: tuple[str, str]) -> None:
        """Cancelled rows have a result by the next round."""
        self._sender.cancel_sent(list(self._requests(states, "w").values()))
        for number in [number for number, state in states.items() if state == "u"]:
            self._refuse(states, number, *ending)

    def _requests(self, states: dict[int, str], state: str) -> dict[int, Outgoing]:
        batch, requests = self._batch, {}
        count = max(
            (at for at, found in enumerate(states.values(), 1) if found == state), default=0
        )
        for row in self._rows(count):
            if states[row.number] == state:
                forced = batch.forced | {"id": batch.request_id(row.number), "ttl": DEFAULT_TTL}
                try:
                    (fields,) = parse_batch_row(row.parse()).requests
                    requests[row.number] = Outgoing.of(batch.defaults | fields | forced)
                except InvalidRequest as error:
                    self._refuse(states, row.number, error.error_code, str(error))
        return requests

    def _refuse(self, states: dict[int, str], number: int, code: str, message: str) -> None:
        self._batch.refused[number] = (code, message)
        states[number] = "f"

    def _collect(self, states: dict[int, str]) -> None:
        """Move the finished rows at the head into the files, which so keep the input's order."""
        batch, letters = self._batch, "".join(states.values())
        rows, size = self._rows(len(letters) - len(letters.lstrip("df"))), 0
        if "d" in letters and (model := self._link.call("HGET", self._link.keys["meta"], "model")):
            batch.model = model.decode()
        while size < _WRITTEN_BYTES and (group := list(islice(rows, _RESULTS_PER_READ))):
            results = self._sender.results([batch.request_id(row.number) for row in group])
            for row, result in zip(group, results, strict=True):
                if refusal := batch.refused.pop(row.number, None):
                    result = error_result(batch.request_id(row.number), *refusal)
                if result is None:  # gone since the survey
                    return
                size += self._write(row, result)
                batch.head = row.after
                del states[row.number]

    def _write(self, row: Row, result: Result) -> int:
        batch, given = self._batch, row.parse()
        call: Call | None = None
        if self._ending and result.error_code in ("cancelled", self._ending[0]):
            result, batch.cut_short = error_result(result.id, *self._ending), True
        elif result.status == "done":
            call = parse_batch_row(given)
            batch.prompt_tokens += result.prompt_tokens
            batch.cached_tokens += result.cached_tokens
            batch.completion_tokens += result.completion_tokens
        line = batch_line(given["custom_id"], result, call, batch.model or "")
        content = msgspec.json.encode(line) + b"\n"
        (self._output if call else self._error_output).append(content)
        if not given["body"].get("webhook"):  # which has yet to read the result
            self._spent.append(result.id)
        return len(content)

    def _extend(self, count: int) -> None:
        batch = self._batch
        count = min(count, min(batch.head.row + _SPAN_ROWS, batch.total) - batch.tail.row)
        if batch.tail.chunk - batch.head.chunk < _SPAN_CHUNKS:
            for row in islice(read_rows(self._files, batch, batch.tail), count):
                batch.tail = row.after
                if batch.tail.chunk - batch.head.chunk >= _SPAN_CHUNKS:
                    break

    def _rows(self, count: int) -> Iterator[Row]:
        return islice(read_rows(self._files, self._batch, self._batch.head), count)
