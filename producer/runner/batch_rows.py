"""From the lines of a batch's input to requests, and from their results to lines of its output."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import msgspec

from blockq.producer.job.plan import Item
from blockq.producer.openai.batch import batch_line, parse_batch_row, verdict
from blockq.producer.openai.calls import Call, check_expansion
from blockq.producer.openai.tenants import within_tenant
from blockq.producer.runner.input_file import InputLine, read_lines
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol import limits
from blockq.protocol.catalog import Catalog
from blockq.protocol.errors import Code, InvalidRequest
from blockq.protocol.fields import DEFAULT_TTL, over_defaults
from blockq.protocol.request import Request
from blockq.protocol.result import Result, error_result, refusal_result
from blockq.protocol.values import json_line
from blockq.store.batch_api.batches import Batch, Batches, OutputLine
from blockq.store.batch_api.files import ContentLost, Files
from blockq.store.link import Link
from blockq.store.queue.models import read_catalog

CANCELLED, EXPIRED = "batch_cancelled", "batch_expired"
_ENDINGS = {
    CANCELLED: "the batch was cancelled before this row was done",
    EXPIRED: "the completion window ended before this row was done",
}
_REASON_LENGTH = 300
_LOOKED_UP = 16  # rows at a time, among the lines that are held back


class _ParsedLine(NamedTuple):
    line: int
    custom_id: str
    call: Call | None = None  # none for a bad row
    first: Request | None = None


class RowPart(NamedTuple):
    """A row is one request, unless it embeds several texts."""

    number: int
    place: int  # among the row's requests
    row: _ParsedLine | None  # only the first request has it


class Answer(NamedTuple):
    """A row that has finished, with all that its batch's record must learn of it."""

    line: OutputLine
    row: _ParsedLine
    results: list[Result]
    model: str

    @property
    def spent(self) -> list[str]:
        """The ids whose results can leave Redis. A webhook has yet to read its own."""
        first = self.row.first
        return [] if first is None or first.webhook else [result.id for result in self.results]

    def count_in(self, batch: Batch) -> None:
        result = verdict(self.results)
        batch.model = self.model or None
        batch.completed += not self.line.failed
        batch.failed += self.line.failed
        batch.cut_short |= result.error_code in _ENDINGS
        if self.line.failed and not batch.first_failure:
            batch.first_failure = f"line {self.row.line}: {(result.error or '')[:_REASON_LENGTH]}"
        batch.prompt_tokens += sum(each.prompt_tokens for each in self.results)
        batch.cached_tokens += result.cached_tokens
        batch.completion_tokens += result.completion_tokens
        batch.reasoning_tokens += result.reasoning_tokens or 0


class BatchRows:
    """The rows of a batch that are not in its files yet, for a Job whose outputs are lines."""

    def __init__(self, link: Link, batch: Batch) -> None:
        self.unsaved: dict[int, Answer] = {}  # by row
        self._link = link
        self._partial: dict[int, dict[int, Result]] = {}  # by row, and by place in it
        self._rows: dict[int, _ParsedLine] = {}  # of those, once their first request has finished
        self.begin_round(batch, None)

    def begin_round(self, batch: Batch, ending: str | None) -> None:
        """`ending` is the code for the rows that are cancelled."""
        self._batch, self._ending = batch, ending
        self._catalog: Catalog | None = None

    def items(self) -> Iterator[Item[RowPart] | OutputLine]:
        batch = self._batch
        lines = islice(read_lines(Files(self._link), batch), batch.rows_in_files, None)
        held_count = batch.finished - batch.rows_in_files
        while held_count and (some := list(islice(lines, _LOOKED_UP))):
            held_lines = Batches(self._link).held_lines(batch.id, [line.row for line in some])
            held_count -= sum(held is not None for held in held_lines)
            for line, held in zip(some, held_lines, strict=True):
                yield from [held] if held else self._items_of(line)
        if held_count:
            raise ContentLost(batch.output.file_id)
        for line in lines:
            yield from self._items_of(line)

    def finish(self, part: RowPart, result: Result) -> OutputLine | None:
        """The row's line, once its last result has come."""
        if self._ending and result.error_code == Code.CANCELLED:
            result = error_result(result.id, self._ending, _ENDINGS[self._ending])
        results = self._partial.setdefault(part.number, {})
        results[part.place] = result
        if part.row:
            self._rows[part.number] = part.row
        row = self._rows.get(part.number)
        if not (row and row.call and len(results) == len(row.call.requests)):
            return None
        del self._partial[part.number], self._rows[part.number]
        return self._answer(part.number, row, [results[place] for place in sorted(results)])

    def _items_of(self, line: InputLine) -> list[Item[RowPart] | OutputLine]:
        given = line.parse()
        row = _ParsedLine(line.number, given["custom_id"])
        try:
            call = parse_batch_row(given)
            requests = [self._outgoing(call, line.row, at) for at in range(len(call.requests))]
        except InvalidRequest as error:
            refusal = refusal_result(self._batch.request_id(line.row), error)
            return [self._answer(line.row, row, [refusal])]
        row = row._replace(call=call, first=requests[0].request)
        # The texts of one row are no copies, so that they finish close together.
        named = len(requests) > 1
        return [
            Item(RowPart(line.row, place, None if place else row), outgoing, named)
            for place, outgoing in enumerate(requests)
        ]

    def _outgoing(self, call: Call, row: int, place: int) -> Outgoing:
        batch = self._batch
        own = {"id": batch.request_id(row) + (f".{place}" if place else ""), "ttl": DEFAULT_TTL}
        fields = over_defaults(call.requests[place], batch.defaults) | own
        outgoing = Outgoing.of(within_tenant(fields, batch.forced.get("tenant")))
        if call.echo or place == 1:
            check_expansion(call, outgoing.request, limits.REQUEST_BYTES)
        return outgoing

    def _answer(self, number: int, row: _ParsedLine, results: list[Result]) -> OutputLine:
        # Read after the result has come, so that its worker is in it.
        self._catalog = self._catalog or read_catalog(self._link)
        failed = verdict(results).status != "done"
        answering = "" if failed else self._catalog.answering(row.first)
        model = answering or self._batch.model or self._catalog.default_name
        fields = batch_line(row.custom_id, results, row.call, model)
        # An id that was cut from a text may end in half a surrogate pair, which only `json` writes.
        content = json_line(fields | {"custom_id": msgspec.Raw(json.dumps(row.custom_id))})
        line = OutputLine(number, failed, content)
        self.unsaved[number] = Answer(line, row, results, model)
        return line
