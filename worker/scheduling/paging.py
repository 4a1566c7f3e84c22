"""The scheduler's half that hands out pages: it reuses, copies, and takes them back."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Generic

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.sequence import S
from blockq.worker.scheduling.step import Step

_WORTH_A_WAIT = 4  # tokens, of a page that can be copied only after this step


class Paging(Generic[S]):
    def __init__(
        self,
        pool: PagePool,
        copy_page: Callable[[int, int], None],
        prefix_reuse: bool,
        before_start: Callable[[S], None] | None,
    ) -> None:
        self.pool = pool
        self.running: dict[Priority, list[S]] = {priority: [] for priority in PRIORITIES}
        self.preemptions = 0
        self.paused: Step[S] | None = None  # its pages are half written, and nobody may have them
        self._copy_page = copy_page
        self._prefix_reuse = prefix_reuse
        self._before_start = before_start

    def distrust(self, sequence: S) -> None:
        """Just before it is removed: nobody else is to start from what it has computed or read."""
        self.pool.hide(sequence.pages)
        sequence.computed = 0

    def _start(self, sequence: S, step: Step[S]) -> bool:
        """Only with room for all of its tokens, and for the sequences before it to grow."""
        self._reuse(sequence, step)
        missing = self.pool.pages_for(len(sequence.tokens)) - len(sequence.pages)
        room = self.pool.room_for(missing) + sequence.borrowed + len(step.chunks)
        if not self._make_room(room, sequence, step):
            self._release(sequence)
            return False
        if self._before_start:
            self._before_start(sequence)
        return True

    def _reuse(self, sequence: S, step: Step[S]) -> bool:
        """Skip what others have computed. False if it pays to wait a step for more."""
        size, match = self.pool.page_size, self.pool.index.match
        full = sequence.computed // size
        keys, known = sequence.keys, sequence.pages[:full]
        unwritten = self.paused.promised if self.paused else set()
        pages, end = match(keys, sequence.wanted, known, unwritten)
        gain = 0
        if pages and end % size and pages[-1] in step.promised:
            pages.pop()
            ready, ready_end = match(keys, end, [*known, *pages], step.promised | unwritten)
            gain = end - max(ready_end, sequence.computed)
            pages, end = pages + ready, ready_end
        if end > sequence.computed:
            self._skip_to(sequence, end, pages, kept=full)
        return gain < _WORTH_A_WAIT or sequence.request.priority == "interactive"

    def _skip_to(self, sequence: S, end: int, pages: Sequence[int], kept: int = 0) -> None:
        """Others have computed its tokens that far. Their `pages` follow the `kept` of its own."""
        self.pool.hold(pages)
        self.pool.release(sequence.pages[kept:])
        sequence.pages[kept:] = array("i", pages)
        sequence.computed = sequence.indexed = end
        sequence.borrowed = end % self.pool.page_size > 0

    def _grow(self, sequence: S, count: int, step: Step[S]) -> bool:
        """Give the sequence pages of its own for `count` more tokens."""
        pool, pages = self.pool, sequence.pages
        missing = pool.pages_for(sequence.computed + count) - len(pages)
        if not self._make_room(missing + sequence.borrowed, sequence, step):
            return False
        if sequence.borrowed:
            source, pages[-1] = pages[-1], pool.allocate()
            self._copy_page(source, pages[-1])
            pool.release([source])
            sequence.borrowed = False
        pages.extend(pool.allocate_many(missing))
        return True

    def _make_room(self, pages: int, sequence: S, step: Step[S]) -> bool:
        if self.pool.available >= pages:
            return True
        if self.paused:
            return False
        for victim in self._victims(sequence, step):
            self._preempt(victim, step)
            if self.pool.available >= pages:
                return True
        # Named prompts give way only to a sequence that could never run otherwise.
        higher = PRIORITIES[: PRIORITIES.index(sequence.request.priority)]
        alone = not (step.chunks or step.ending) and not any(self.running[each] for each in higher)
        while alone and self.pool.available < pages and self.pool.unpin_oldest():
            pass
        return self.pool.available >= pages

    def _victims(self, sequence: S, step: Step[S]) -> Iterable[S]:
        """Those that give way to this one, in the order in which they do."""
        own = sequence.request.priority
        victims = self.running[own][self.running[own].index(sequence) + 1 :]
        for lower in PRIORITIES[PRIORITIES.index(own) + 1 :]:
            if lower not in step.served:
                victims += self.running[lower]
        return reversed(victims)

    def _preempt(self, victim: S, step: Step[S]) -> None:
        self.preemptions += bool(victim.pages)
        if victim.computed > victim.wanted:
            step.left_out.add(victim)
        self._release(victim)

    def _publish(self, sequence: S) -> Iterable[int]:
        start, end = sequence.indexed, min(sequence.computed, len(sequence.tokens))
        if not self._prefix_reuse or start >= end:
            return []
        sequence.indexed = end
        return self.pool.publish(sequence.keys, sequence.pages, start, end)

    def _release(self, sequence: S) -> None:
        self._publish(sequence)
        self.pool.release(sequence.pages)
        sequence.pages = array("i")
        sequence.computed = sequence.indexed = 0
        sequence.borrowed = sequence.decoding = False
