"""A kept job's journal: its series of results, with SQLite as a cache that any process can rebuild.

An item of that series is either `Answered` or a `Setting`, of which the last one counts.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from blockq.producer.job.table.backend import QueueBackend
from blockq.producer.job.table.content import RowContent
from blockq.producer.job.table.journal import Journal, Stored, encoded
from blockq.producer.kept import values
from blockq.producer.kept.spool import Segments
from blockq.producer.sdk.core import Core
from blockq.protocol.catalog import Catalog, ServedModel
from blockq.protocol.errors import SetupError
from blockq.protocol.result import Result
from blockq.store.kept.parts import Superseded

_ITEM_BYTES = 256 << 10


class Setting(msgspec.Struct, frozen=True, kw_only=True):
    """What the keys of the results depend on beside the job's content, and how far it has come."""

    models: dict[str, ServedModel] = {}  # the catalog
    prompts: dict[str, str] = {}  # the digests of the named prompts that rows use
    answering: frozenset[str] = frozenset()  # the identities whose answers make up the table
    swap_told: bool = False  # whether it has paused because one of those is gone
    on_trial: bool = True  # whether its first rows have yet to show that it is worth running


class Answered(msgspec.Struct, frozen=True, kw_only=True):
    retries: int  # the job's, at the time
    prompt_tokens: int
    completion_tokens: int
    rows: list[Any]  # as `encoded` makes them


class KeptJournal(Journal):
    """What has been read from a job's results. A row that has failed stays so until a retry."""

    def __init__(self, job_id: str, retries: int) -> None:
        super().__init__(None)
        self.nonce, self.retries = job_id, retries
        self.setting = Setting()
        self.prompt_tokens = self.completion_tokens = 0  # of all tries, in all runners
        self._count = self._retried = 0  # of the results: all, and those from before the retry

    def load(self, items: Iterable[Any]) -> None:
        for item in items:
            if "rows" in item:
                self._take(Answered(**item))
            else:
                self.setting = msgspec.convert(item, Setting)

    def is_final(self, failure: Result, place: int) -> bool:
        return place > self._retried

    def _take(self, answered: Answered) -> None:
        self.add_encoded(answered.rows)
        self._count_tokens(answered)
        self._count += len(answered.rows)
        if answered.retries < self.retries:
            self._retried = self._count

    def _count_tokens(self, answered: Answered) -> None:
        self.prompt_tokens += answered.prompt_tokens
        self.completion_tokens += answered.completion_tokens


class Outlet(Protocol):
    """Where a runner's journal writes. Its calls outlast an outage."""

    def append(self, segment: bytes, size: int) -> None: ...

    def in_flight(self) -> dict[str, str | None]: ...

    def set_in_flight(self, requests: Mapping[str, str | None]) -> None: ...


class RunningJournal(KeptJournal):
    """New results go into the job alone, since a run looks up only those from before it."""

    def __init__(self, job_id: str, retries: int, outlet: Outlet) -> None:
        super().__init__(job_id, retries)
        self.before_adding: Callable[[set[str]], None] = lambda identities: None
        self._outlet, self._is_behind = outlet, False

    def resume(self, model: str, identities: Sequence[str], rows: Iterable[RowContent]) -> None:
        if self._is_behind:  # the run is starting over, and so must its journal
            raise Superseded
        super().resume(model, identities, rows)

    def in_flight(self) -> dict[str, str | None]:
        return self._outlet.in_flight()

    def set_in_flight(self, requests: Mapping[str, str | None]) -> None:
        self._outlet.set_in_flight(requests)

    def change(self, **changes: Any) -> None:
        """Of its setting."""
        if (setting := msgspec.structs.replace(self.setting, **changes)) != self.setting:
            self._append(msgspec.to_builtins(setting))
            self.setting = setting

    def add_results(self, results: Sequence[tuple[str, Stored]], model: str) -> None:
        self.before_adding({stored.result.identity or "" for _, stored in results})
        rows, start, size = encoded(results, model), 0, 0
        for end, (_, _, result, *_) in enumerate(rows, 1):
            if (size := size + len(result)) >= _ITEM_BYTES or end == len(rows):
                made = [stored.result for _, stored in results[start:end]]
                answered = Answered(
                    retries=self.retries,
                    prompt_tokens=sum(each.prompt_tokens for each in made),
                    completion_tokens=sum(each.completion_tokens for each in made),
                    rows=list(map(list, rows[start:end])),
                )
                self._append(msgspec.structs.asdict(answered))
                self._count_tokens(answered)
                self.has_new_results = self._is_behind = True
                start, size = end, 0

    def _append(self, item: Any) -> None:
        segments, packed = Segments(), values.pack(item)
        segments.add(packed)
        self._outlet.append(segments.cut(), len(packed))


class ModelSwapped(SetupError):
    """One whose answers the job has is served no more."""


class RunningBackend(QueueBackend):
    """The queue, whose models it notes in the journal before their first results."""

    def __init__(self, core: Core, journal: RunningJournal) -> None:
        super().__init__(core)
        self._journal, self._prompts = journal, dict[str, str]()
        journal.before_adding = self._note

    def catalog(self, fresh: bool = False) -> Catalog:
        catalog = super().catalog(fresh)
        if fresh and not self._journal.setting.answering <= _identities(catalog):
            raise ModelSwapped(
                "the queue's model has changed, and one table must not mix two models' answers. "
                "Bring the old one back, or keep the new one, which then answers every row again; "
                "then resume the job"
            )
        return catalog

    def prefix_digest(self, name: str) -> str:
        if digest := super().prefix_digest(name):
            self._prompts[name] = digest
        return digest

    def note_setting(self) -> None:
        self._note(set())

    def _note(self, identities: set[str]) -> None:
        catalog, setting = self.catalog(), self._journal.setting
        self._journal.change(
            models=catalog.models,
            prompts=setting.prompts | self._prompts,
            answering=setting.answering | (identities & _identities(catalog)),
        )


class PastBackend:
    """The queue as the job last saw it. With this, its rows find their results again."""

    outlives_run, precision = False, ""

    def __init__(self, setting: Setting) -> None:
        self._catalog, self._prompts = Catalog(setting.models), setting.prompts

    def connect(self) -> Core:
        raise SetupError("getting a job's results asks no model")

    def check(self) -> None:
        """It waits for nothing."""

    def model(self) -> str:
        return self._catalog.default_name

    def names(self) -> list[str]:
        return self._catalog.names

    def catalog(self, fresh: bool = False) -> Catalog:
        return self._catalog

    def prefix_digest(self, name: str) -> str:
        return self._prompts.get(name, "")


def _identities(catalog: Catalog) -> set[str]:
    return {each for model in catalog.models.values() for each in model.identities.values()}
