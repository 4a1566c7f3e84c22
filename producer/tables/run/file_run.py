"""A run over a table: its rows go through the plan, and their results into the journal."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from blockq import codec
from blockq.catalog import Catalog
from blockq.errors import InvalidRequest, Unavailable
from blockq.producer.core import Core
from blockq.producer.plan.job import Item, Job
from blockq.producer.sender import Outgoing
from blockq.producer.tables.prompts.rows import Finished, Row, Rows
from blockq.producer.tables.run.journal import Journal
from blockq.producer.tables.run.resume import is_cut_off, look_up
from blockq.request import DEFAULT_TTL, Request
from blockq.result import Result, refusal_result

T = TypeVar("T")


class Backend(Protocol):
    def connect(self) -> Core:
        """The same each time. First called at the first row that needs a model."""

    def check(self) -> None:
        """Raises if waiting has become pointless."""

    def model(self) -> str:
        """Empty while it is not known."""

    def catalog(self) -> Catalog:
        """Empty while it is not known."""

    def prefix_digest(self, name: str) -> str: ...


@dataclass(slots=True)
class Tally:
    finished: int = 0
    failed: int = 0
    resumed: int = 0  # of the finished, those that an earlier run had answered
    cut_off: int = 0  # by `max_tokens`
    broken_json: int = 0  # of those, the answers that were to follow a schema
    truncated: int = 0  # texts that were cut to fit a model that pools
    prompt_tokens: int = 0  # in this run
    completion_tokens: int = 0
    started_at: float | None = None  # once the model was ready
    first_failure: str = ""


class _Note(NamedTuple):
    row: Row
    key: str = ""  # in the journal


class FileRun:
    """`deliver` gets the finished rows in input order, with the name of the model."""

    def __init__(
        self,
        rows: Rows,
        deliver: Callable[[Finished, str], None],
        journal: Journal,
        backend: Backend,
    ) -> None:
        self.tally = Tally()
        self._deliver, self._journal, self._backend = deliver, journal, backend
        self._catalog = backend.catalog()  # one for all rows
        self._job = Job(map(self._item, rows), rows.count, self._connect)

    def run(self, report: Callable[[Tally], None]) -> Tally:
        self._journal.resume(self._backend.model())
        with closing(self._job) as job:
            while not job.done:
                job.read()
                if job.planned:
                    self._store(self._persist(job.advance))
                    self._persist(job.planned.stored)
                if ready := [(note.row, result) for note, result in job.ready()]:
                    catalog = self._backend.catalog()
                    for row, _ in ready:
                        row.model = catalog.answering(row.request) if row.call else ""
                    self._deliver(ready, self._backend.model())
                report(self.tally)
                time.sleep(job.pause())
        return self.tally

    def abandon(self) -> None:
        """Cancel what is under way, for a run that nobody will resume."""
        if self._job.planned:
            self._job.planned.cancel()

    def _connect(self) -> Core:
        core = self._backend.connect()
        self.tally.started_at = time.monotonic()
        return core

    def _item(self, row: Row) -> Item[_Note]:
        key, work = self._work(row, row.request) if row.request else ("", row.result)
        assert work
        if isinstance(work, Result):
            self._count(row, work)
        return Item(_Note(row, key), work)

    def _work(self, row: Row, request: Request) -> tuple[str, Outgoing | Result]:
        """The row's key, and what to send for it, unless it has a result without that."""
        prefix = self._backend.prefix_digest(request.prefix) if request.prefix else ""
        name = row.id if row.named else ""
        if self._catalog.several:  # so that no other model's answer is taken for this one's
            with suppress(InvalidRequest):  # the queue gives the row its error
                if (route := self._catalog.route(request)).place:
                    request = msgspec.structs.replace(request, model=route.name)
        key, request_id, earlier = look_up(self._journal, request, name, prefix)
        if earlier:
            self.tally.resumed += 1
            return key, earlier
        # A result must stay until it is stored, and is deleted then.
        request = msgspec.structs.replace(request, id=request_id, ttl=max(request.ttl, DEFAULT_TTL))
        try:
            return key, Outgoing(request_id, request, codec.encode_entry(request))
        except InvalidRequest as error:
            return key, refusal_result(request_id, error)

    def _store(self, finished: list[tuple[int, Result]]) -> None:
        kept = []
        for number, result in finished:
            row, key = self._job.note(number)
            assert row.request
            self._count(row, result)
            self.tally.prompt_tokens += result.prompt_tokens
            self.tally.completion_tokens += result.completion_tokens
            # The next run tries a failed row again: under a new id, if the queue keeps this result.
            if result.status == "done" or row.request.webhook:
                kept.append((key, result, row.request.output_limit))
        if kept:
            self._journal.add_results(kept, self._backend.model())

    def _persist(self, action: Callable[[], T]) -> T:
        """A run of a whole night outlasts an outage of any length."""
        while True:
            self._backend.check()
            with suppress(Unavailable):
                return action()

    def _count(self, row: Row, result: Result) -> None:
        self.tally.finished += 1
        self.tally.truncated += bool(result.truncated)
        if result.status != "done":
            self.tally.failed += 1
            failure = f"{row.place}: {result.error}"
            self.tally.first_failure = self.tally.first_failure or failure
        elif is_cut_off(result) and not (row.request and row.request.output_limit == 0):
            self.tally.cut_off += 1
            request = row.request
            self.tally.broken_json += bool(request and _breaks_json(request, result))


def _breaks_json(request: Request, result: Result) -> bool:
    if request.json_schema is None:
        return False
    try:
        for text in [choice["text"] for choice in result.choices or ()] or [result.text]:
            msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return True
    return False
