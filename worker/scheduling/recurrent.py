"""The scheduler of a model with recurrent layers, whose sequences need a state beside their pages.

A state can be copied only between steps. So a prefill stops where another sequence branches off,
a snapshot is kept there, and the other waits for that.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from blockq.worker.scheduling.memory.prefixes import common_length
from blockq.worker.scheduling.memory.snapshots import NO_STATE, Retention, StatePool
from blockq.worker.scheduling.scheduler import Scheduler
from blockq.worker.scheduling.sequence import S
from blockq.worker.scheduling.step import Step

_WORTH_A_STOP = 8  # tokens that another sequence can then skip
_WORTH_A_GUESS = 32  # tokens
# Prompts that are yet to come tend to share all but a short question with an earlier one.
_QUESTION = 128  # tokens


class RecurrentScheduler(Scheduler[S]):
    pool: StatePool

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._keeps = self._prefix_reuse and self.pool.snapshot_limit > 0
        # Those that wait or prefill, with how far earlier sequences have had the same tokens.
        self._prompts: dict[S, int] = {}
        # Where the prefills of this step are to stop for a snapshot.
        self._stops: dict[S, tuple[int, Retention]] = {}

    def add(self, sequence: S) -> None:
        super().add(sequence)
        self._prompts[sequence] = 0

    def remove(self, sequence: S) -> None:
        super().remove(sequence)
        self._prompts.pop(sequence, None)

    def fork(self, leader: S, followers: list[S], shared: int) -> None:
        """Those for whom no state is free start later, from a snapshot."""
        pool = self.pool
        super().fork(leader, followers, shared)
        for follower in followers:
            if follower.pages and pool.states_available:
                follower.state = pool.allocate_state()
                pool.copy_state(leader.state, follower.state)
            elif follower.pages:
                self._keep(leader, Retention.BRANCH)
                self._release(follower)

    def schedule(self, tokens: int, slots: int, allowance: float = math.inf) -> Step[S]:
        step = super().schedule(tokens, slots, allowance)
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            chunk.state = sequence.state
        return step

    def commit(self, step: Step[S]) -> None:
        for sequence, place in zip(step.prefills, step.prefill_places, strict=True):
            stop, retention = self._stops.get(sequence, (0, Retention.GUESS))
            if sequence.computed == stop:
                self._keep(sequence, retention)
            elif step.chunks[place].start // _QUESTION < sequence.computed // _QUESTION:
                self._keep(sequence, Retention.GUESS)
            if sequence.decoding:
                self._prompts.pop(sequence, None)
        self._stops.clear()

    def abandon(self, step: Step[S]) -> None:
        """Some layers have advanced their states, so those that decode start again too."""
        self.retract(step)

    def _undo(self, step: Step[S], restarting: Iterable[S]) -> None:
        self._stops.clear()
        for page in step.promised:
            self.pool.drop_snapshots(page)
        super()._undo(step, restarting)

    def _start(self, sequence: S, step: Step[S]) -> bool:
        pool = self.pool
        if not sequence.state:
            for victim in () if pool.states_available else self._victims(sequence, step):
                if victim.state and not pool.states_available:
                    self._preempt(victim, step)
            if not pool.states_available:
                return False
            sequence.state = pool.allocate_state()
        if not super()._start(sequence, step):
            return False
        if sequence in self._prompts:
            _, self._prompts[sequence] = pool.index.match(sequence.keys, sequence.wanted, [])
        return True

    def _reuse(self, sequence: S, step: Step[S]) -> bool:
        if not self._keeps:
            return True
        pool, keys = self.pool, sequence.keys[: sequence.wanted]
        snapshot = pool.find(keys)
        reached = max(len(snapshot.keys) if snapshot else 0, sequence.computed)
        if any(self._leads(other, keys, reached) for other in step.prefills):
            return False
        if snapshot and reached > sequence.computed:
            pool.use(snapshot, Retention.BRANCH)
            pool.copy_state(snapshot.state, sequence.state)
            self._skip_to(sequence, reached, snapshot.pages)
        return True

    def _leads(self, other: S, keys: list[int], reached: int) -> bool:
        """Whether, in this step, the other gets further along these keys."""
        end = other.computed
        return reached + _WORTH_A_STOP <= end <= len(keys) and other.keys[:end] == keys[:end]

    def _chunk_length(self, sequence: S, most: int) -> int:
        start, end = sequence.computed, sequence.computed + most
        if sequence.followers and start <= (wanted := sequence.followers[0].wanted):
            end = min(end, wanted + 1)
        stops = [stop for stop in self._plan_stops(sequence, end) if start < stop[0] <= end]
        if stops:
            end, _ = self._stops[sequence] = min(stops, key=lambda stop: (stop[0], -stop[1]))
        return end - start

    def _plan_stops(self, sequence: S, end: int) -> Iterator[tuple[int, Retention]]:
        if not self._keeps:
            return
        start, size = sequence.computed, self.pool.page_size
        yield sequence.named // size * size, Retention.NAMED
        if (last := len(sequence.tokens) - _QUESTION) >= start + _QUESTION:
            yield last, Retention.GUESS
        latest = self.pool.find(sequence.keys[:start])
        first = max((len(latest.keys) if latest else 0) + _WORTH_A_STOP, start + 1)
        for branch in (self._prompts.get(sequence, 0), *self._branches(sequence, first, end)):
            if branch >= first:
                yield branch, Retention.BRANCH

    def _branches(self, sequence: S, first: int, end: int) -> Iterator[int]:
        """How far the prompts behind this one could follow it, from `first` to just past `end`."""
        start, keys = sequence.computed, sequence.keys
        glance = slice(first - _WORTH_A_STOP, first)  # rules out most of them quickly
        for other in self._prompts:
            if other is sequence or other.computed > start:
                continue
            if other.tokens[glance] != sequence.tokens[glance]:
                continue
            if (theirs := other.keys)[:start] == keys[:start]:
                span = slice(start, end + 2)
                shared = start + common_length(keys[span], theirs[span])
                yield other.may_skip(shared)

    def _keep(self, sequence: S, retention: Retention) -> None:
        if self._keeps:
            keys = tuple(sequence.keys[: sequence.computed])
            fill = partial(self.pool.copy_state, sequence.state)
            self.pool.keep(keys, sequence.pages, retention, fill)

    def _release(self, sequence: S) -> None:
        """The snapshot serves its next turn, or itself if it was preempted."""
        if sequence.state:
            if sequence.computed >= _WORTH_A_GUESS:
                self._publish(sequence)
                self._keep(sequence, Retention.GUESS)
            self.pool.release_state(sequence.state)
            sequence.state = NO_STATE
        super()._release(sequence)
