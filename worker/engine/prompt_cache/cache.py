"""Keeps named prompts resident, and moves KV between the pages and the folder."""

from collections.abc import Sequence

from torch import Tensor

from blockq.worker.engine.local.sequences import TaskSequence
from blockq.worker.engine.prompt_cache.folder import PromptFolder
from blockq.worker.model.runner import Runner
from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.memory.prefixes import Keys
from blockq.worker.scheduling.memory.snapshots import NO_STATE, Retention, StatePool


class PromptCache:
    def __init__(
        self, pool: PagePool, runner: Runner, folder: PromptFolder | None, *, keep_all: bool
    ) -> None:
        self.pool = pool
        self._runner = runner
        self._folder = folder
        self._keep_all = keep_all

    def preload(self) -> None:
        """The named prompts used last, so that a restarted worker answers at once."""
        pool = self.pool
        for keys in self._folder.named() if self._folder else ():
            if pool.pinned + pool.pages_for(len(keys)) <= pool.pin_limit:
                self._load(list(keys), len(keys), pin=True)

    def restore(self, sequence: TaskSequence) -> None:
        """Put into the index what the folder has of a sequence that is about to start."""
        if self._folder and sequence.wanted - sequence.computed >= self.pool.page_size:
            self._load(sequence.keys, sequence.wanted, pin=False)

    def keep_named(self, sequence: TaskSequence) -> None:
        # Whole pages only: the next one holds some of the request's own part.
        count = sequence.named // self.pool.page_size
        if count and sequence.indexed:
            keys = tuple(sequence.keys[: count * self.pool.page_size])
            self.pool.pin(keys, sequence.pages[:count])
            self._save(keys, sequence.pages[:count], named=True)

    def keep_conversation(self, sequence: TaskSequence) -> None:
        if not self._keep_all:
            return
        end = sequence.computed
        if not sequence.task.variants:
            end = min(end, sequence.head_length)
        if end:
            pages = sequence.pages[: self.pool.pages_for(end)]
            self._save(tuple(sequence.keys[:end]), pages, named=False)

    def _save(self, keys: Keys, pages: Sequence[int], named: bool, state: int = NO_STATE) -> None:
        if self._folder and self._folder.wants(keys, named):
            kv, states = self._runner.kv, self._runner.states
            own = [] if states is None else [states[state].cpu()]
            self._folder.write(keys, [kv.read_pages(pages), *own], named)

    def _load(self, keys: list[int], end: int, *, pin: bool) -> None:
        assert self._folder
        pool = self.pool
        pages, known = self._match(keys, end)
        # Reading a whole file is not worth less than a page.
        found = self._folder.read(tuple(keys[:end]), at_least=known + pool.page_size)
        if found is None:
            return
        end, tensors = found
        first, last = known // pool.page_size, pool.pages_for(end)
        del pages[first:]
        pool.hold(pages)
        if last - first <= pool.available:
            pages += pool.allocate_many(last - first)
            self._runner.kv.write_pages(pages[first:], tensors[0][first:last])
            pool.publish(keys, pages, first * pool.page_size, end)
            self._keep_state(tuple(keys[:end]), pages, pin, tensors)
            if pin:
                pool.pin(tuple(keys), pages)
        pool.release(pages)

    def _match(self, keys: list[int], end: int) -> tuple[list[int], int]:
        """The pages that memory has of `keys[:end]`, and how far they reach."""
        return self.pool.index.match(keys, end, [])

    def _keep_state(self, keys: Keys, pages: list[int], named: bool, file: list[Tensor]) -> None:
        """Of the `file` that filled these pages, if the model has one."""


class SnapshotCache(PromptCache):
    """For a model with recurrent layers, whose pages are of use only with a snapshot."""

    pool: StatePool

    def keep_named(self, sequence: TaskSequence) -> None:
        end = sequence.named // self.pool.page_size * self.pool.page_size
        snapshot = self.pool.find(sequence.keys[:end]) if end else None
        if snapshot and len(snapshot.keys) == end:
            self.pool.use(snapshot, Retention.NAMED)
            self.pool.pin(snapshot.keys, snapshot.pages)
            self._save(snapshot.keys, snapshot.pages, named=True, state=snapshot.state)

    def keep_conversation(self, sequence: TaskSequence) -> None:
        """Where it ends, for its next turn, and where it last branched off, for its like."""
        if not self._keep_all:
            return
        keys, end = sequence.keys, sequence.head_length
        while (snapshot := self.pool.find(keys[:end])) and snapshot.retention == Retention.GUESS:
            end = len(snapshot.keys) - 1
        if snapshot:
            self._save(snapshot.keys, snapshot.pages, named=False, state=snapshot.state)
        if sequence.task.variants and (end := sequence.computed):
            pages = sequence.pages[: self.pool.pages_for(end)]
            self._save(tuple(keys[:end]), pages, named=False, state=sequence.state)

    def _load(self, keys: list[int], end: int, *, pin: bool) -> None:
        if self.pool.snapshot_limit:
            super()._load(keys, end, pin=pin)

    def _match(self, keys: list[int], end: int) -> tuple[list[int], int]:
        nearest = self.pool.find(keys[:end])
        return (list(nearest.pages), len(nearest.keys)) if nearest else ([], 0)

    def _keep_state(self, keys: Keys, pages: list[int], named: bool, file: list[Tensor]) -> None:
        def fill(row: int) -> None:
            assert self._runner.states is not None
            self._runner.states[row] = file[1]

        self.pool.keep(keys, pages, Retention.NAMED if named else Retention.BRANCH, fill)
