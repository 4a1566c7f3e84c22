"""Fills each step from one token budget."""

import math
from collections.abc import Callable

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.worker.scheduling.line import PATIENCE, Line, PriorityAging
from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.outcomes import StepOutcomes
from blockq.worker.scheduling.pace import tokens_within
from blockq.worker.scheduling.sequence import S
from blockq.worker.scheduling.shares import RunningCounts, Shares, WorkPortions
from blockq.worker.scheduling.step import Step

_FEW = 4  # sequences, of a tenant who waits for each step and not for the throughput


class Scheduler(StepOutcomes[S]):
    """Each priority has a list of running sequences: oldest first, but any surplus last.

    A step serves each list from the front, and pages are taken back from the end. A preempted
    sequence keeps its place, and starts again from whatever the prefix index still has.

    A step may be scheduled before the logits of the one before it are taken. The sequences that
    wait for those have computed more than `wanted`.

    A step may also pause. Until it is committed or undone, it takes turns with steps of the
    interactive sequences that have no part in it.
    """

    def __init__(
        self,
        pool: PagePool,
        max_sequences: int,
        copy_page: Callable[[int, int], None],
        *,
        prefix_reuse: bool = True,
        before_start: Callable[[S], None] | None = None,
        before_prefill: Callable[[S, Step[S]], bool] | None = None,
        tenant_work: Callable[[bool], float] = lambda _: math.inf,
    ) -> None:
        """`before_start` may put more of a sequence's prefix into the pool's index.

        `before_prefill` may advance its `wanted`, and returns False to leave it out of the step.
        A tenant adds at most `tenant_work` to a step, which is told if a light one waits.
        """
        super().__init__(pool, copy_page, prefix_reuse, before_start)
        self.line = Line[S]()
        self._counts = {priority: RunningCounts() for priority in PRIORITIES}
        self._max_sequences = max_sequences
        self._before_prefill = before_prefill
        self._tenant_work = tenant_work
        self._turns = PriorityAging()

    def has_work(self, priority: Priority) -> bool:
        return bool(self.running[priority] or self.line.waiting(priority).requests)

    def add(self, sequence: S) -> None:
        _, known = self.pool.index.match(sequence.keys, sequence.wanted, [])
        self.line.add(sequence, sequence, sequence.request, len(sequence.tokens) - known)

    def remove(self, sequence: S) -> None:
        """Between steps, at any stage of the sequence."""
        running = self.running[sequence.request.priority]
        if self.line.remove(sequence) is None and sequence in running:
            running.remove(sequence)
            self._counts[sequence.request.priority].count(sequence.request, -1)
            self._leave(sequence)

    def fork(self, leader: S, followers: list[S], shared: int) -> None:
        """Start `followers` on the KV of the leader's first `shared` tokens."""
        for follower in followers if leader.computed >= shared else ():  # else it was preempted
            self._skip_to(follower, shared, leader.pages[: self.pool.pages_for(shared)])
        running = self.running[leader.request.priority]
        at = running.index(leader) + 1
        running[at:at] = followers
        self._counts[leader.request.priority].count(leader.request, len(followers))

    def schedule(self, tokens: int, slots: int, allowance: float = math.inf) -> Step[S]:
        """`allowance` bounds the step's work, except for that of interactive sequences."""
        if self.paused and (step := self._take_turns(self.paused, tokens, slots)):
            return step
        step = Step[S](tokens_left=tokens, slots_left=slots)
        wanting = list(filter(self.has_work, self._turns.order()))
        light = self._light_tenants(wanting)
        for priority in wanting:
            step.work_limit = math.inf if priority == "interactive" else allowance
            fits = self._serve(priority, step, light[priority])
            if not fits and not self._turns.is_overdue(priority):
                break  # a lower priority would take the pages that this one waits for
            if priority == "interactive" and step.prefills:
                break  # somebody is waiting for a first token
        self._turns.record(wanting, step.served)
        return step

    def _take_turns(self, paused: Step[S], tokens: int, slots: int) -> Step[S] | None:
        """Prompts go first. None if they need the pages of the paused step, which is then lost."""
        prompts = self.line.waiting("interactive").requests or not all(
            each.decoding for each in self.overtakers()
        )
        gives_way = self._gives_way and self.has_work("interactive")
        if not gives_way or self._overtaken >= (PATIENCE if prompts else 1):
            return paused
        step = Step[S](tokens_left=tokens, slots_left=slots)
        light = self._light_tenants(list(filter(self.has_work, PRIORITIES)))
        if not self._serve("interactive", step, light["interactive"]):
            self.abandon(step)
            return None
        self._overtaken += 1
        return step if step.chunks else paused

    def _light_tenants(self, wanting: list[Priority]) -> dict[Priority, set[str]]:
        """For each priority, those with few sequences at that one or above, who are not alone."""
        found, light, everyone = {}, set[str](), set[str]()
        for priority in filter(wanting.__contains__, PRIORITIES):
            counts = dict.fromkeys(self.line.tenants(priority), 0) | self._counts[priority].tenants
            everyone.update(counts)
            light = light | {tenant for tenant, count in counts.items() if count <= _FEW}
            found[priority] = light if len(everyone) > 1 else set()
        return found

    def _serve(self, priority: Priority, step: Step[S], light: set[str]) -> bool:
        """False if a sequence has to wait for pages."""
        running = self.running[priority]
        counts, in_line = self._counts[priority], self.line.tenants(priority)
        shares = Shares(running, counts, in_line, self._max_sequences, step.tokens_left)
        before, at, fits = len(step.chunks), 0, True
        most = self._max_sequences - step.ending
        work = self._tenant_work(bool(light))
        portions = WorkPortions(work, light) if work < math.inf else None
        while fits and step.has_room():
            if at == shares.entitled or at == len(running):
                if at < most + step.ending:
                    self._admit(priority, at, shares, portions.spent if portions else set())
                if at == len(running):
                    break
            sequence = running[at]
            if portions and not portions.open(sequence, step):
                at += 1
                continue
            if not sequence.decoding:
                fits = self._prefill(sequence, step, shares)
                at += 1
            elif count := step.decode(running, at, shares.entitled, self.pool, not portions):
                at += count
            else:
                fits = self._grow(sequence, 1, step)
            if portions:
                portions.close(sequence, step)
        if len(step.chunks) > before:
            step.served.add(priority)
        return fits

    def _admit(self, priority: Priority, at: int, shares: Shares[S], spent: set[str]) -> None:
        """Put a waiting sequence at this place in its list, if one may start there."""
        running, pop = self.running[priority], self.line.pop
        early, late = (shares.barred(before_surplus=each) | spent for each in (True, False))
        if at == shares.entitled and (first := pop(priority, early)):
            running.insert(at, first)
            shares.admit(first)
            self._counts[priority].count(first.request, 1)
        elif at == len(running) and (last := pop(priority, late)):
            running.append(last)
            self._counts[priority].count(last.request, 1)

    def _prefill(self, sequence: S, step: Step[S], shares: Shares[S]) -> bool:
        if sequence.computed > sequence.wanted or sequence in step.left_out:
            return True
        if self._before_prefill and not self._before_prefill(sequence, step):
            return True
        if not sequence.pages and not self._start(sequence, step):
            return False
        if not self._reuse(sequence, step):
            return True
        start = sequence.computed
        count = min(len(sequence.tokens), sequence.wanted + step.slots_left) - start
        if (room := step.prefill_room(count)) < min(count, step.tokens_left):
            step.tokens_left = room  # so that nobody takes the rest ahead of it
        count = min(count, room)
        affordable = tokens_within(start, step.work_limit - step.work)
        paced = affordable < count
        if paced:
            count = min(count, max(int(affordable), 1 if step.chunks else self.pool.page_size))
        if (portion := self._chunk_length(sequence, shares.portion(sequence, count))) < count:
            count = portion
        elif paced:
            step.work_limit = 0
        if not count:
            return True
        if not self._grow(sequence, count, step):
            return False
        step.prefill(sequence, count)
        sequence.prefilled += count
        sequence.decoding = sequence.computed == len(sequence.tokens)
        # Ahead of the forward pass, so that the rest of this step computes them no second time.
        step.promised.update(self._publish(sequence))
        return True

    def _chunk_length(self, sequence: S, most: int) -> int:
        return most
