"""Keeps named prompts resident, and moves KV between the pages and the folder."""

from collections.abc import Sequence

from blockq.worker.engine.local.sequences import TaskSequence
from blockq.worker.engine.prompt_cache.folder import PromptFolder
from blockq.worker.model.runner import Runner
from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.memory.prefixes import Keys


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
        if self._keep_all:
            end = (
                sequence.computed
                if sequence.task.variants
                else min(sequence.computed, sequence.head_length)
            )
            if end:
                self._save(
                    tuple(sequence.keys[:end]), sequence.pages[: self.pool.pages_for(end)], False
                )

    def _save(self, keys: Keys, pages: Sequence[int], named: bool) -> None:
        if self._folder and self._folder.wants(keys, named):
            self._folder.write(keys, self._runner.kv.read_pages(pages), named)

    def _load(self, keys: list[int], end: int, *, pin: bool) -> None:
        assert self._folder
        pool = self.pool
        pages, known = pool.index.match(keys, end, [])
        # Reading a whole file is not worth less than a page.
        found = self._folder.read(tuple(keys[:end]), at_least=known + pool.page_size)
        if found is None:
            return
        end, content = found
        first, last = known // pool.page_size, pool.pages_for(end)
        del pages[first:]
        pool.hold(pages)
        if last - first <= pool.available:
            pages += [pool.allocate() for _ in range(first, last)]
            self._runner.kv.write_pages(pages[first:], content[first:last])
            pool.publish(keys, pages, first * pool.page_size, end)
            if pin:
                pool.pin(tuple(keys), pages)
        pool.release(pages)
