"""Makes the lines of a batch's finished rows, within its tenant's quota, and counts them."""

import json
import time

import msgspec

from blockq.producer.job.provenance import InputUsed, Provenance
from blockq.producer.openai.batch import batch_line, verdict
from blockq.producer.runner.batch.expansion import check_line_size, expansion_of
from blockq.producer.runner.batch.rows import Answer, ParsedLine
from blockq.producer.runner.batch.validation import problem
from blockq.protocol.catalog import Catalog
from blockq.protocol.errors import Code, InvalidRequest
from blockq.protocol.result import Result, error_result, refusal_result
from blockq.protocol.values import json_line
from blockq.store.batch_api.batches import Batches, OutputLine
from blockq.store.batch_api.record import Batch
from blockq.store.batch_api.transaction import OverQuota
from blockq.store.jobs.record import MOST_FAILURES, RowFailure
from blockq.store.link import Link
from blockq.store.queue.models import read_catalog

_CANCELLED, _EXPIRED, _OVER_QUOTA = "batch_cancelled", "batch_expired", "quota_exceeded"
_ENDINGS = {
    _CANCELLED: "the batch was cancelled before this row was done",
    _EXPIRED: "the completion window ended before this row was done",
    _OVER_QUOTA: "the tenant's quota (--max-stored-mb) had no room for this row",
}


def ending_of(batch: Batch) -> str | None:
    """Why its remaining rows will not run, as their error code."""
    if batch.status == "cancelling":
        return _CANCELLED
    if batch.errors:
        return _OVER_QUOTA
    return _EXPIRED if time.time() >= batch.expires_at else None


def provenance_of(batch: Batch, sha256: str = "") -> Provenance:
    if batch.provenance:
        return Provenance.read(batch.provenance)
    source = InputUsed(batch.input.filename, batch.total, sha256)
    return Provenance.of(source, [{"endpoint": batch.endpoint, **batch.defaults}])


def make_room(batches: Batches, batch: Batch, next_line: int | None = None) -> bool:
    """For all its lines, of which the next has that size. If there is none, `errors` says so."""
    if (needed := batch.needed_bytes(next_line)) <= batch.reserved:
        return True
    for spare in (needed // 16, 0) if next_line else (0,):  # so that not every line has to ask
        try:
            batches.reserve(batch, needed + spare)
        except OverQuota as error:
            message = f"the batch's output of at least {needed / 2**20:.1f} MiB {error}"
        else:
            return True
    batch.errors = [problem(_OVER_QUOTA, message)]
    return False


class LineMaker:
    """Of one round."""

    def __init__(self, link: Link, batch: Batch) -> None:
        self._link, self._batch, self._batches = link, batch, Batches(link)
        self._catalog: Catalog | None = None
        self._results: list[Result] = []

    def line(self, number: int, answer: Answer) -> OutputLine:
        batch, (row, results) = self._batch, answer
        result = verdict(results)
        if result.error_code == Code.CANCELLED and (ending := ending_of(batch)):
            result = error_result(result.id, ending, _ENDINGS[ending])
        elif result.embedding is not None:
            result = self._sized(row, result)
        content = self._content(row, results if result.status == "done" else [result])
        if result.error_code not in _ENDINGS and not self._fits(len(content)):
            result = error_result(result.id, _OVER_QUOTA, _ENDINGS[_OVER_QUOTA])
            content = self._content(row, [result])
        self._count(row, result, len(content))
        batch.prompt_tokens += sum(each.prompt_tokens for each in results)
        self._results += results
        return OutputLine(number, result.status != "done", content)

    def note_what_was_run(self) -> None:
        if self._catalog:
            batch, provenance = self._batch, provenance_of(self._batch)
            provenance.count(self._results, self._catalog)
            if batch.finished == batch.total:
                provenance.finish()
            for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
                setattr(provenance, name, getattr(batch, name))  # an earlier release's are in these
            batch.provenance = provenance.to_dict()

    def _sized(self, row: ParsedLine, result: Result) -> Result:
        """Only a vector tells how long the model's are, and with that what the batch will write."""
        assert row.call and row.first and result.embedding is not None
        if not row.first.dimensions:
            self._batch.dimensions = self._batch.dimensions or len(result.embedding)
        try:
            check_line_size(row.call, expansion_of(row.call, row.first).size(len(result.embedding)))
        except InvalidRequest as error:
            return refusal_result(result.id, error)
        return result

    def _fits(self, size: int) -> bool:
        """Once the quota has ended a batch, a line may still use room that was set aside."""
        batch = self._batch
        if batch.errors:
            return batch.needed_bytes(size) <= batch.reserved
        return make_room(self._batches, batch, size)

    def _content(self, row: ParsedLine, results: list[Result]) -> bytes:
        # Read after the result has come, so that its worker is in it.
        self._catalog = self._catalog or read_catalog(self._link)
        answering = self._catalog.answering(row.first) if results[0].status == "done" else ""
        model = answering or self._batch.model or self._catalog.default_name
        self._batch.model = model or None
        fields = batch_line(row.custom_id, results, row.call, model)
        # An id that was cut from a text may end in half a surrogate pair, which only `json` writes.
        return json_line(fields | {"custom_id": msgspec.Raw(json.dumps(row.custom_id))})

    def _count(self, row: ParsedLine, result: Result, size: int) -> None:
        batch, failed = self._batch, result.status != "done"
        batch.line_bytes += size
        batch.completed += not failed
        batch.failed += failed
        batch.cancelled += result.error_code == _CANCELLED
        batch.cut_short |= result.error_code in _ENDINGS
        if failed and result.error_code != _CANCELLED and len(batch.failures) < MOST_FAILURES:
            batch.failures.append(
                RowFailure.of(f"line {row.line}", result.error_code, result.error)
            )
        batch.cached_tokens += result.cached_tokens
        batch.completion_tokens += result.completion_tokens
        batch.reasoning_tokens += result.reasoning_tokens or 0
