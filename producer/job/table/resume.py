"""The journal's side of a job: what an earlier run has answered, and storing what this one does."""

from collections.abc import Iterable
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from blockq.producer.job.steps.places import Places
from blockq.producer.job.table.backend import RunBackend, route_of
from blockq.producer.job.table.content import DELIVERY, RowContent
from blockq.producer.job.table.in_flight import InFlight
from blockq.producer.job.table.journal import Journal, Stored
from blockq.producer.sdk.sender import Outgoing
from blockq.producer.tables.unusable import UNUSABLE, as_made, is_cut_off
from blockq.protocol import codec
from blockq.protocol.catalog import Catalog, Route
from blockq.protocol.errors import InvalidRequest, SetupError
from blockq.protocol.fields import DEFAULT_TTL
from blockq.protocol.request import Request
from blockq.protocol.result import Result, refusal_result

_delivery_of = attrgetter(*DELIVERY)


class Asked(msgspec.Struct, frozen=True):
    """A request, with what else its key in the journal depends on."""

    request: Request
    name: str = ""  # the row's own id, if it has one
    overruled_model: str | None = None


class Found(msgspec.Struct, frozen=True):
    key: str  # in the journal
    request: Request  # as it is to be sent
    request_id: str  # the same again after a kill, so that a queue that has it runs it once
    earlier: list[Stored]  # the results of these weights that still hold, oldest first


class Ledger:
    """Call `open`, and in each turn `tidy`, then `bears_out` and `store` for what was `note`d.

    What is sent, and which earlier results hold, depend on the model. Its worker may not have come
    yet, so this goes by what the catalog says, until a first answer bears that out.
    After an error of Redis, a call can be made again.
    """

    def __init__(self, journal: Journal, backend: RunBackend) -> None:
        self._journal, self._backend = journal, backend
        self.places = Places(journal)
        self.in_flight: InFlight | None = None
        self.left_in_queue = False  # whether an earlier run's requests may be there
        self.confirmed = False
        self._assumed, self._resuming, self._tidied = Catalog({}), False, False
        self._unstored: list[tuple[str, Request, Result]] = []
        self._spent: list[tuple[str, str | None]] = []  # stored, each with its webhook
        self._swapped = False
        self._answering: dict[str, str] = {}  # the identity behind each model's name

    @property
    def is_settled(self) -> bool:
        return not (self._unstored or self._spent or self._swapped)

    def open(self, asked: Iterable[Asked], sends: bool = True) -> None:
        """`asked` is read only if the journal needs it to be migrated."""
        journal, backend = self._journal, self._backend
        if sends and not (journal.is_empty() or _identities(backend.catalog())):
            backend.connect()  # only its worker can tell which earlier results hold
            backend.catalog(fresh=True)
        self._assumed = backend.catalog()
        self.left_in_queue = bool(journal.in_flight())
        self._resuming = self.left_in_queue or not journal.is_empty()
        precise = list(map(self._with_precision, _identities(self._assumed)))
        journal.resume(backend.model(), precise, (self._content(each)[0] for each in asked))
        if sends and backend.outlives_run:
            self.in_flight = InFlight(journal, backend.connect())

    def look_up(self, asked: Asked, place: str = "") -> Found:
        """Equal requests are told apart by a `place`, or else by the order of these calls."""
        content, route = self._content(asked)
        journal, request, digest = self._journal, content.sent, content.digest()
        key = f"{digest}/{place}" if place else journal.key(digest)
        stored, limit = journal.earlier(key), request.output_limit
        if place and not stored and (orphan := self.places.take_orphan(digest)):
            stored = [each for each in journal.earlier(orphan) if each.result.status == "done"]
            journal.add_results([(key, each) for each in stored], self._backend.model())
        ours = stored and [each for each in stored if self._is_by(each, route)]
        delivery = [journal.nonce, key, limit, *_delivery_of(request)]
        if content.overruled_model:
            delivery.append(request.model)
        if not request.scores:
            delivery.append("no scores")
        # The queue keeps a result for its webhook, under the last id.
        if request.webhook and (spent := len(stored) - sum(_is_answer(e.result) for e in ours)):
            delivery.append(spent)
        request_id = f"row-{codec.digest(msgspec.json.encode(delivery))}"
        holding = ours and [each for each in ours if _holds(each.result, each.max_tokens, limit)]
        if request.labels:
            holding = _as_asked(holding, request.scores)
        return Found(key, request, request_id, holding)

    def outgoing(self, request: Request, request_id: str) -> Outgoing | Result:
        """Or else why it cannot be sent."""
        # A result must stay until it is stored, and is deleted then.
        request = replace(request, id=request_id, ttl=max(request.ttl, DEFAULT_TTL))
        try:
            packed = codec.encode_entry(request)
        except InvalidRequest as error:
            return refusal_result(request_id, error)
        if self.in_flight:
            self.in_flight.want(request_id)
        return Outgoing(request_id, request, packed)

    def note(self, key: str, request: Request, result: Result) -> None:
        self._unstored.append((key, request, result))

    def tidy(self, all_read: bool) -> None:
        """Clears up after an earlier run. Call it before anything is sent."""
        if all_read:
            self.places.end_input()
        if self.in_flight and not self._tidied:
            self.in_flight.drop_answers_of_others(_identities(self._assumed))
            self._tidied = True
        if self.in_flight and all_read:
            self.in_flight.cancel_unwanted()

    def bears_out(self) -> bool:
        """False if the catalog turns out to have been wrong. Then start over, with a new ledger."""
        if self._unstored and not self.confirmed:
            if _contradicts(self._backend.catalog(fresh=True), self._assumed, self._resuming):
                return False
            self.confirmed = any(_is_answer(result) for _, _, result in self._unstored)
        return True

    def store(self) -> None:
        """Put the new results into the journal, and then take them out of Redis."""
        kept = []
        for key, request, result in self._unstored:
            self._swapped |= self._is_of_another_model(request, result)
            made_by = result.identity
            if not _is_answer(result):
                made_by = route_of(self._backend, request).identity
            identity = self._with_precision(made_by or "") or None
            kept.append((key, Stored(result, request.output_limit, identity)))
        if kept:
            self._journal.add_results(kept, self._backend.model())
        self._spent += [(result.id, request.webhook) for _, request, result in self._unstored]
        self._unstored = []
        if self.in_flight:
            self.in_flight.release(self._spent)
        elif self._spent:
            self._backend.connect().sender.forget([each for each, _ in self._spent])
        self._spent = []
        if self._swapped:
            raise SetupError(
                "the queue's model has changed during the run, and one table must not mix two "
                "models' answers; run it again to have the new model answer every row"
            )

    def end(self) -> None:
        if self.in_flight:
            self.in_flight.end()

    def _content(self, asked: Asked) -> tuple[RowContent, Route]:
        request, overruled = asked.request, asked.overruled_model
        prefix = self._backend.prefix_digest(request.prefix) if request.prefix else ""
        route = route_of(self._backend, request)
        if route.partition:  # stored keys name a model only if it is not the default one
            request, overruled = replace(request, model=route.name), None
        return RowContent(request, asked.name, prefix, overruled), route

    def _is_by(self, stored: Stored, route: Route) -> bool:
        """Whether by the weights that would answer now, as far as they are known."""
        if stored.identity is None:
            return True
        identity = self._with_precision(route.identity)
        return identity in stored.identity.split("\n") if identity else self._journal.has_one_model

    def _is_of_another_model(self, request: Request, result: Result) -> bool:
        if not result.identity:
            return False
        route = route_of(self._backend, request)
        expected = route.identity or self._answering.setdefault(route.name, result.identity)
        return result.identity != expected

    def _with_precision(self, identity: str) -> str:
        return identity and identity + self._backend.precision


def _is_answer(result: Result) -> bool:
    return result.status == "done" or result.error_code in UNUSABLE


def _holds(result: Result, limit: int, new_limit: int) -> bool:
    """Whether a result made under one `max_tokens` is also the result under another."""
    if limit == new_limit:
        return True
    result = as_made(result)
    lengths = [choice["completion_tokens"] for choice in result.choices or ()]
    fits = new_limit > limit or max(lengths or [result.completion_tokens]) < new_limit
    return result.status == "done" and fits and not is_cut_off(result)


def _as_asked(labelled: list[Stored], scores: bool) -> list[Stored]:
    """A result that has scores also answers a row that wants none."""
    if scores:
        return [each for each in labelled if each.result.scores or each.result.status != "done"]
    return [replace(each, result=replace(each.result, scores=None)) for each in labelled]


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
