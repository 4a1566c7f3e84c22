"""A run over a table: its rows go through the plan, and their results into the journal."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec

from blockq.producer.job.job import Job
from blockq.producer.job.plan import Item
from blockq.producer.job.table.backend import RunBackend, route_of
from blockq.producer.job.table.content import RowContent
from blockq.producer.job.table.in_flight import InFlight
from blockq.producer.job.table.journal import Journal, Stored
from blockq.producer.job.table.resume import look_up
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import Outgoing
from blockq.producer.tables.prompts.rows import Finished, Row, Rows
from blockq.producer.tables.unusable import UNUSABLE, is_cut_off, judged
from blockq.protocol import codec
from blockq.protocol.catalog import Catalog, Route
from blockq.protocol.errors import InvalidRequest, SetupError, Unavailable
from blockq.protocol.fields import DEFAULT_TTL
from blockq.protocol.request import Request
from blockq.protocol.result import Result, refusal_result

T = TypeVar("T")


@dataclass(slots=True)
class Tally:
    finished: int = 0
    failed: int = 0
    resumed: int = 0  # of the finished, those that an earlier run had answered
    cut_off: int = 0  # plain text, by `max_tokens`
    truncated: int = 0  # texts that were cut to fit a model that pools
    prompt_tokens: int = 0  # in this run
    completion_tokens: int = 0
    started_at: float | None = None  # once the model was ready
    first_failure: str = ""


class _KeyedRow(NamedTuple):
    row: Row
    key: str  # in the journal


_Answered = tuple[Row, Result]


class TableRun:
    """`deliver` gets the finished rows in input order, with the name of the model.

    What a template sends, and which earlier results hold, depend on the model. Its worker may not
    have come yet, so the run goes by what the catalog says, and delivers nothing until a first
    answer bears that out. With a `refusal`, it raises that rather than ask a model anything.
    """

    def __init__(
        self,
        rows: Rows,
        deliver: Callable[[Finished, str], None],
        journal: Journal,
        backend: RunBackend,
        refusal: SetupError | None = None,
    ) -> None:
        self.tally = Tally()
        self._rows, self._deliver, self._journal, self._backend = rows, deliver, journal, backend
        self._refusal = refusal
        self._job: Job[_KeyedRow, _Answered] | None = None
        self._unstored: list[tuple[_KeyedRow, Result]] = []
        self._in_flight: InFlight | None = None
        self._answering: dict[str, str] = {}  # the identity behind each model's name

    def run(self, report: Callable[[Tally], None]) -> Tally:
        if not (self._journal.is_empty() or _identities(self._backend.catalog())):
            self._backend.connect()  # only its worker can tell which earlier results hold
            self._backend.catalog(fresh=True)
        while not self._attempt(report):
            self.tally = Tally()
        if self._in_flight:
            self._journal.set_in_flight({})
        return self.tally

    def abandon(self) -> None:
        """Cancel what is under way, for a run that nobody will resume."""
        if self._job:
            self._job.abandon()

    def _attempt(self, report: Callable[[Tally], None]) -> bool:
        """False if the catalog turns out to have been wrong. Its rows then stay in the queue."""
        assumed, confirmed = self._backend.catalog(), False
        left_in_queue = bool(self._journal.in_flight())
        resuming = left_in_queue or not self._journal.is_empty()
        self._resume(assumed)
        on_send = self._in_flight.note if self._in_flight else None
        rows, self._unstored = map(self._item, self._rows), []
        self._job = job = Job(
            self._connect,
            self._finish,
            resumed=left_in_queue,
            total=self._rows.count,
            on_send=on_send,
        )
        with closing(job):
            while not job.done:
                job.read(rows)
                if self._in_flight and job.schedule.all_read:
                    self._persist(self._in_flight.cancel_unwanted)
                self._persist(job.advance)
                if self._unstored and not confirmed:
                    served = self._persist(lambda: self._backend.catalog(fresh=True))
                    if _contradicts(served, assumed, resuming):
                        return False
                    confirmed = any(_is_answer(result) for _, result in self._unstored)
                self._store()
                self._give(job.ready() if confirmed or job.all_finished else job.ready(most=0))
                report(self.tally)
                time.sleep(job.pause())
        return True

    def _resume(self, catalog: Catalog) -> None:
        identities = _identities(catalog)
        rows = (self._content(row, row.request)[0] for row in self._rows if row.request)
        precise = list(map(self._with_precision, identities))
        self._journal.resume(self._backend.model(), precise, rows)
        if self._backend.outlives_run:
            self._in_flight = in_flight = InFlight(self._journal, self._backend.connect())
            self._persist(lambda: in_flight.drop_answers_of_others(identities))

    def _connect(self) -> Core:
        if self._refusal:
            raise self._refusal
        core = self._backend.connect()
        self.tally.started_at = time.monotonic()
        return core

    def _item(self, row: Row) -> Item[_KeyedRow] | _Answered:
        key, work = self._work(row, row.request) if row.request else ("", row.result)
        assert work
        if isinstance(work, Result):
            self._count(row, work)
            return row, work
        if self._in_flight:
            self._in_flight.want(work.id)
        return Item(_KeyedRow(row, key), work)

    def _content(self, row: Row, request: Request) -> tuple[RowContent, Route]:
        prefix = self._backend.prefix_digest(request.prefix) if request.prefix else ""
        route = route_of(self._backend, request)
        if route.partition:  # stored keys name a model only if it is not the default one
            request = msgspec.structs.replace(request, model=route.name)
        overruled = None if route.partition else row.overruled_model
        return RowContent(request, row.id if row.named else "", prefix, overruled), route

    def _work(self, row: Row, request: Request) -> tuple[str, Outgoing | Result]:
        """The row's key, and what to send for it, unless it has a result without that."""
        content, route = self._content(row, request)
        identity, request = self._with_precision(route.identity), content.sent
        key, request_id, earlier = look_up(self._journal, content, identity)
        if earlier:
            self.tally.resumed += 1
            return key, earlier
        # A result must stay until it is stored, and is deleted then.
        request = msgspec.structs.replace(request, id=request_id, ttl=max(request.ttl, DEFAULT_TTL))
        try:
            return key, Outgoing(request_id, request, codec.encode_entry(request))
        except InvalidRequest as error:
            return key, refusal_result(request_id, error)

    def _finish(self, note: _KeyedRow, made: Result) -> _Answered:
        self._unstored.append((note, result := judged(note.row.request, made)))
        return note.row, result

    def _store(self) -> None:
        """Put the new results into the journal, and then take them out of Redis."""
        finished, self._unstored = self._unstored, []
        kept, spent, swapped = [], [], False
        for (row, key), result in finished:
            assert row.request
            self._count(row, result)
            self.tally.prompt_tokens += result.prompt_tokens
            self.tally.completion_tokens += result.completion_tokens
            swapped |= self._is_of_another_model(row.request, result)
            # The next run tries a failed row again: under a new id, if the queue keeps this result.
            if result.status == "done" or row.request.webhook:
                identity = self._with_precision(result.identity or "") or None
                kept.append((key, Stored(result, row.request.output_limit, identity)))
            if not row.request.webhook:  # which has yet to read it
                spent.append(result.id)
        if kept:
            self._journal.add_results(kept, self._backend.model())
        if spent:
            self._persist(lambda: self._backend.connect().sender.forget(spent))
        if swapped:
            raise SetupError(
                "the queue's model has changed during the run, and one table must not mix two "
                "models' answers; run it again to have the new model answer every row"
            )

    def _is_of_another_model(self, request: Request, result: Result) -> bool:
        if not result.identity:
            return False
        route = route_of(self._backend, request)
        expected = route.identity or self._answering.setdefault(route.name, result.identity)
        return result.identity != expected

    def _with_precision(self, identity: str) -> str:
        return identity and identity + self._backend.precision

    def _give(self, ready: list[_Answered]) -> None:
        if ready:
            catalog = self._backend.catalog()
            for row, _ in ready:
                row.model = catalog.answering(row.request) if row.call else ""
            self._deliver(ready, self._backend.model())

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
        elif is_cut_off(result) and not (row.request and row.request.max_tokens == 0):
            self.tally.cut_off += 1


def _is_answer(result: Result) -> bool:
    return result.status == "done" or result.error_code in UNUSABLE


def _identities(catalog: Catalog) -> list[str]:
    """Of all models and adapters. Empty unless every model's worker has said its own."""
    each = [model.identities for model in catalog.models.values()]
    return [identity for named in each for identity in named.values()] if all(each) else []


def _contradicts(served: Catalog, assumed: Catalog, resuming: bool) -> bool:
    """Whether rows that were made for the `assumed` models would be wrong for the `served`."""

    def without_chat(catalog: Catalog) -> list[str]:
        return [partition for partition, model in catalog.models.items() if model.chat is False]

    swapped = resuming and _identities(served) != _identities(assumed)
    return swapped or without_chat(served) != without_chat(assumed)
