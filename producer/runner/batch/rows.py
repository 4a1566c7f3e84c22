"""From the lines of a batch's input to requests, and from their results to finished rows."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from blockq.producer.job.plan import Item
from blockq.producer.openai.batch import parse_batch_row
from blockq.producer.openai.calls import Call, check_expansion
from blockq.producer.openai.tenants import within_tenant
from blockq.producer.runner.batch.expansion import EXPANDING, check_line_size, expansion_of
from blockq.producer.runner.batch.input_file import InputLine, read_chunks, read_lines
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol import limits
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.fields import DEFAULT_TTL, over_defaults
from blockq.protocol.request import Request
from blockq.protocol.result import Result, refusal_result
from blockq.store.batch_api.batches import Batches
from blockq.store.batch_api.files import ContentLost, Files
from blockq.store.batch_api.record import Batch
from blockq.store.link import Link

_LOOKED_UP = 256  # rows at a time, among the lines that are held back


class ParsedLine(NamedTuple):
    line: int
    custom_id: str
    call: Call | None = None  # none for a bad row
    first: Request | None = None


class RowPart(NamedTuple):
    """A row is one request, unless it embeds several texts."""

    number: int
    place: int  # among the row's requests
    row: ParsedLine | None  # only the first request has it


class Answer(NamedTuple):
    """A row that has finished."""

    row: ParsedLine
    results: list[Result]


class BatchRows:
    """The rows of a batch that are not in its files yet, for a Job whose outputs are their numbers.

    A line may be a thousand times the size of its row, so it is made only when it is saved.
    """

    def __init__(self, link: Link, batch: Batch) -> None:
        self.batch = batch  # as it was last read
        self.unsaved: dict[int, Answer] = {}  # by row
        self._link = link
        self._partial: dict[int, dict[int, Result]] = {}  # by row, and by place in it
        self._rows: dict[int, ParsedLine] = {}  # of those, once their first request has finished

    def items(self) -> Iterator[Item[RowPart] | int]:
        lines = chain.from_iterable(read_lines(read_chunks(Files(self._link), self.batch.input)))
        start, held = self.batch.rows_in_files, self._held(self.batch)
        for line in islice(lines, start, None):
            yield from [line.row] if next(held, False) else self._items_of(line)

    def finish(self, part: RowPart, result: Result) -> int | None:
        """The row's number, once its last result has come."""
        results = self._partial.setdefault(part.number, {})
        results[part.place] = result
        if part.row:
            self._rows[part.number] = part.row
        row = self._rows.get(part.number)
        if not (row and row.call and len(results) == len(row.call.requests)):
            return None
        del self._partial[part.number], self._rows[part.number]
        self.unsaved[part.number] = Answer(row, [results[place] for place in sorted(results)])
        return part.number

    def _held(self, batch: Batch) -> Iterator[bool]:
        """For each row that is not in a file, whether it has a line. It ends with the last such."""
        batches, left = Batches(self._link), batch.finished - batch.rows_in_files
        if left and batches.held_count(batch.id) != left:
            raise ContentLost(batch.output.file_id)
        for start in range(batch.rows_in_files, batch.total, _LOOKED_UP):
            if left:
                found = batches.are_held(batch.id, range(start, start + _LOOKED_UP))
                left -= sum(found)
                yield from found

    def _items_of(self, line: InputLine) -> list[Item[RowPart] | int]:
        given = line.parse()
        row = ParsedLine(line.number, given["custom_id"])
        try:
            call = parse_batch_row(given)
            first = self._outgoing(call, line.row, 0)
            if not EXPANDING.isdisjoint(given["body"]):
                check_line_size(call, expansion_of(call, first.request).size(self.batch.dimensions))
            others = [self._outgoing(call, line.row, at) for at in range(1, len(call.requests))]
        except InvalidRequest as error:
            refusal = refusal_result(self.batch.request_id(line.row), error)
            self.unsaved[line.row] = Answer(row, [refusal])
            return [line.row]
        row = row._replace(call=call, first=first.request)
        return [
            Item(RowPart(line.row, place, None if place else row), outgoing)
            for place, outgoing in enumerate([first, *others])
        ]

    def _outgoing(self, call: Call, row: int, place: int) -> Outgoing:
        batch = self.batch
        own = {"id": batch.request_id(row) + (f".{place}" if place else ""), "ttl": DEFAULT_TTL}
        fields = over_defaults(call.requests[place], batch.defaults) | own
        outgoing = Outgoing.of(within_tenant(fields, batch.forced.get("tenant")))
        if call.echo or place == 1:
            check_expansion(call, outgoing.request, limits.REQUEST_BYTES)
        return outgoing
