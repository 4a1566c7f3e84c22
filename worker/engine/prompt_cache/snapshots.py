"""The prompt cache of a model with recurrent layers: pages are of use only with a snapshot."""

from collections.abc import Sequence

from blockq.worker.engine.local.sequences import TaskSequence
from blockq.worker.engine.prompt_cache.cache import PromptCache
from blockq.worker.scheduling.memory.prefixes import Keys
from blockq.worker.scheduling.memory.snapshots import Retention, StatePool


class SnapshotCache(PromptCache):
    pool: StatePool

    def keep_named(self, sequence: TaskSequence) -> None:
        end = sequence.named // self.pool.page_size * self.pool.page_size
        snapshot = self.pool.find(sequence.keys[:end]) if end else None
        if snapshot and len(snapshot.keys) == end:
            self.pool.use(snapshot, Retention.NAMED)
            self.pool.pin(snapshot.keys, snapshot.pages)
            self._save_state(snapshot.keys, snapshot.pages, snapshot.state, named=True)

    def keep_conversation(self, sequence: TaskSequence) -> None:
        """Where it ends, for its next turn, and where it last branched off, for its like."""
        if not self._keep_all:
            return
        keys, end = sequence.keys, sequence.head_length
        while (snapshot := self.pool.find(keys[:end])) and snapshot.retention == Retention.GUESS:
            end = len(snapshot.keys) - 1
        if snapshot:
            self._save_state(snapshot.keys, snapshot.pages, snapshot.state, named=False)
        if sequence.task.variants and (end := sequence.computed):
            pages = sequence.pages[: self.pool.pages_for(end)]
            self._save_state(tuple(keys[:end]), pages, sequence.state, named=False)

    def _save_state(self, keys: Keys, pages: Sequence[int], state: int, *, named: bool) -> None:
        runner = self._runner
        if self._folder and self._folder.wants(keys, named, with_state=True):
            assert runner.states is not None
            self._folder.write(keys, runner.kv.read_pages(pages), named, runner.states[state].cpu())

    def _load(self, keys: list[int], end: int, *, pin: bool) -> None:
        pool, states = self.pool, self._runner.states
        assert self._folder
        assert states is not None
        if not pool.snapshot_limit:
            return
        nearest = pool.find(keys[:end])
        known = len(nearest.keys) if nearest else 0
        found = self._folder.read_snapshot(tuple(keys[:end]), at_least=known + pool.page_size)
        if found is None:
            return
        end, content, state = found
        first, last = known // pool.page_size, pool.pages_for(end)
        pages = list(nearest.pages[:first]) if nearest else []
        pool.hold(pages)
        if last - first <= pool.available:
            pages += pool.allocate_many(last - first)
            self._runner.kv.write_pages(pages[first:], content[first:last])
            pool.publish(keys, pages, first * pool.page_size, end)

            def fill(row: int) -> None:
                states[row] = state

            pool.keep(tuple(keys[:end]), pages, Retention.NAMED if pin else Retention.BRANCH, fill)
            if pin:
                pool.pin(tuple(keys), pages)
        pool.release(pages)
