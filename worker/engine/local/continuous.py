"""Continuous batching: sequences join and leave at every packed step."""

import time
from functools import partial

from torch import Tensor

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.contract import EngineInfo, EngineLoad, Room, Task
from blockq.worker.engine.local.base import LocalEngine
from blockq.worker.engine.local.label_search import Branch, Forking
from blockq.worker.engine.local.lookahead import Launched, Lookahead
from blockq.worker.engine.local.pacing import Pacing
from blockq.worker.engine.local.picks import LogitConsumers, narrow
from blockq.worker.engine.local.preparer import Preparer
from blockq.worker.engine.local.prompt_scores import ScoreMemory
from blockq.worker.engine.local.recovery import StepSize, check_device
from blockq.worker.engine.local.sequences import LocalTask, ScoredPrompt, TaskSequence
from blockq.worker.engine.local.speculation import Speculation
from blockq.worker.engine.local.variant import Variant
from blockq.worker.engine.prompt_cache.cache import PromptCache
from blockq.worker.engine.sampling.draw import Sampler
from blockq.worker.model.runner import Runner
from blockq.worker.scheduling.chunk import Chunk
from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.memory.snapshots import StatePool
from blockq.worker.scheduling.pace import TenantPace
from blockq.worker.scheduling.recurrent import RecurrentScheduler
from blockq.worker.scheduling.scheduler import Scheduler
from blockq.worker.scheduling.step import Step
from blockq.worker.scheduling.windows import WindowPool, WindowScheduler

_STEPS_AHEAD = 4  # of prompt tokens, that wait here rather than in the queue
# A step of fewer tokens waits for the weights, so some that may prove needless cost it little.
_CHEAP_TOKENS = {"cpu": 16, "cuda": 1024}
_SCHEDULERS: dict[type[PagePool], type[Scheduler[TaskSequence]]] = {
    PagePool: Scheduler,
    StatePool: RecurrentScheduler,
    WindowPool: WindowScheduler,
}


class ContinuousEngine(LocalEngine):
    def __init__(
        self,
        info: EngineInfo,
        preparer: Preparer,
        sampler: Sampler,
        runner: Runner,
        cache: PromptCache,
        settings: EngineSettings,
    ) -> None:
        forking = Forking.ANYWHERE if runner.states is None else Forking.AT_THE_END
        super().__init__(info, preparer, sampler, forking, takes_chunks=True)
        self._runner = runner
        self._cache = cache
        tenant_pace = TenantPace(on_cpu=info.device == "cpu")
        self._scheduler: Scheduler[TaskSequence] = _SCHEDULERS[type(cache.pool)](
            cache.pool,
            runner.max_sequences,
            runner.kv.copy_page,
            prefix_reuse=settings.prefix_reuse,
            before_start=cache.restore,
            before_prefill=self._catch_up,
            tenant_work=lambda light: tenant_pace.portion(time.monotonic(), light),
        )
        self._memory = ScoreMemory() if settings.prefix_reuse else None
        self._lookahead = Lookahead(runner)
        # A step that is launched ahead does not know the tokens that a draft would follow.
        speculates = settings.speculate == "auto" and not self._lookahead.enabled
        self._speculation = Speculation(runner, cache.pool, enabled=speculates)
        self._pacing = Pacing(runner, self._scheduler, tenant_pace, self._lookahead.enabled)
        self._size = StepSize(runner)

    def prepare(self, task: Task) -> LocalTask:
        local = super().prepare(task)
        self._pacing.arrive(task.request)
        return local

    def wake(self) -> None:
        self._pacing.wake()

    def room(self, priority: Priority) -> Room:
        most = self._runner.max_sequences
        free = max(most - len(self._scheduler.running[priority]), 0)
        waiting = self._scheduler.line.waiting(priority)
        return Room(
            max(free + most // 8 + 1 - waiting.requests, 0),
            max(_STEPS_AHEAD * self._runner.step_tokens - waiting.prompt_tokens, 0),
        )

    def load(self) -> EngineLoad:
        scheduler, pool = self._scheduler, self._scheduler.pool
        running = sum(len(scheduler.running[priority]) for priority in PRIORITIES)
        return EngineLoad(
            running=running,
            waiting=len(scheduler.line),
            kv_used=pool.used_share,
            kv_tokens=pool.kept_tokens,
            computed_tokens=self._computed_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=scheduler.preemptions,
        )

    def _enqueue(self, tasks: list[LocalTask]) -> None:
        self._runner.interrupt.value = False  # these may have asked for it
        for task in tasks:
            sequences = [sequence for sequence in task.sequences if not sequence.done]
            fresh = [sequence for sequence in sequences if sequence.position <= 0]
            if fresh:
                fresh[0].followers = fresh[1:]
            for sequence in fresh[:1] + [each for each in sequences if each.position > 0]:
                if self._memory and isinstance(sequence, ScoredPrompt):
                    sequence.recall(self._memory)
                self._scheduler.add(sequence)

    def _catch_up(self, sequence: TaskSequence, step: Step[TaskSequence]) -> bool:
        """False if it pays to wait a step, for scores that another prompt computes in this one."""
        if not (self._memory and isinstance(sequence, ScoredPrompt)):
            return True
        sequence.recall(self._memory)
        return not sequence.should_wait_for(step.prefills)

    def _drop(self, sequence: TaskSequence) -> None:
        self._scheduler.remove(sequence)

    def _fail_not_finite(self, task: LocalTask) -> None:
        for sequence in task.sequences:
            self._scheduler.distrust(sequence)
        super()._fail_not_finite(task)

    def _run_step(self) -> None:
        self._pacing.drop_unwanted()
        began, launched = time.monotonic(), self._lookahead.take()
        step = launched.step if launched else self._schedule()
        if not step.chunks:
            return
        try:
            with self._pacing.running(step):
                done = self._advance(step, launched.logits) if launched else self._compute(step)
        except InterruptedError:
            if step is not self._scheduler.paused:
                self._scheduler.abandon(step)
            return
        except Exception as error:
            self._recover(step, error)
            return
        ended = time.monotonic()
        seconds = step.earlier_seconds + ended - began
        self._pacing.record(step, seconds)
        self._speculation.record(step, seconds)
        self._computed_tokens += step.tokens
        for sequence, place in zip(step.prefills, step.prefill_places, strict=True):
            chunk = step.chunks[place]
            past_prompt = chunk.logits and sequence.wanted >= sequence.head_length
            if past_prompt and not sequence.task.first_token_at:
                self._prompt_is_computed(sequence, chunk, ended)
        for sequence in done:
            self._cache.keep_conversation(sequence)
        self._retire(done)
        self._size.regrow()

    def _compute(self, step: Step[TaskSequence]) -> list[TaskSequence]:
        # A step with drafts cannot pause, and to end it would cost a paused one too.
        allowance, paused = self._pacing.allowance(), self._scheduler.paused
        if not paused and (drafts := self._speculation.propose(step, allowance)):
            return self._speculation.verify(step, drafts, self._take)
        if self._runner.narrowed_width and not (step.resume or self._lookahead.enabled):
            narrow(step, self._runner.narrowed_width)
        return self._advance(step, self._pacing.forward(step))

    def _schedule(self) -> Step[TaskSequence]:
        now, allowance = time.monotonic(), self._pacing.allowance()
        step = self._scheduler.schedule(self._size.tokens, self._size.slots, allowance)
        for sequence in step.prefills:
            sequence.task.started_at = sequence.task.started_at or now
        if self._runner.adapted:
            for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
                chunk.adapter = sequence.task.adapter
        return step

    def _launch_ahead(self, variants: list[Variant], sampled: Tensor) -> None:
        """`sampled` has a token for each of the variants, which have yet to accept them."""
        self._lookahead.guess(variants)
        step = self._schedule()
        if not step.chunks:
            return
        try:
            self._lookahead.feed(sampled)
            self._lookahead.launched = Launched(step, self._runner.forward(step.chunks))
        except Exception:  # it comes again in its own turn, where a failure is dealt with
            self._scheduler.abandon(step)
            self._lookahead.pause()

    def _advance(self, step: Step[TaskSequence], logits: Tensor) -> list[TaskSequence]:
        self._scheduler.commit(step)
        consumers, scored_prompts = LogitConsumers.of(step), []
        for scored, rows in consumers.prompts:
            if scored.scores.record(scored.wanted, logits[rows.start : rows.stop]):
                if self._memory:
                    scored.remember(self._memory, len(rows))  # before a step is launched ahead
                scored_prompts.append((scored, len(rows)))
            else:
                self._fail_not_finite(scored.task)
        self._lookahead.drop_outrun(consumers, step)
        ahead = self._lookahead.may_launch()
        launch = partial(self._launch_ahead, consumers.variants) if ahead else None
        done = self._take(logits, consumers, launch)
        for scored, count in scored_prompts:
            if not scored.done:  # else a variant has failed the task
                scored.advance(count)
                done += [scored] if scored.done else []
        for leader in consumers.leaders:
            followers, leader.followers = leader.followers, []
            if going_on := [follower for follower in followers if not follower.done]:
                self._scheduler.fork(leader, going_on, leader.head_length)
        return [each for each in done if not (isinstance(each, Branch) and self._search_on(each))]

    def _search_on(self, branch: Branch) -> bool:
        """After a branch is done. Returns whether it has got more to do."""
        if branch.task.search is None:  # the task has failed
            return False
        spare = _CHEAP_TOKENS[self._runner.kv.device.type] // len(self._tasks)
        for fork, shared in reversed(branch.search.go_on(branch, spare)):
            self._scheduler.fork(branch, [fork], shared)
            branch.task.unfinished += 1
        return not branch.done

    def _prompt_is_computed(self, sequence: TaskSequence, chunk: Chunk, now: float) -> None:
        task = sequence.task
        task.first_token_at = now
        reused = chunk.start + len(chunk.tokens) - sequence.prefilled
        task.cached_tokens = min(max(reused, 0), len(task.prompt.tokens))
        self._cache.keep_named(sequence)

    def _recover(self, step: Step[TaskSequence], error: Exception) -> None:
        if ahead := self._lookahead.take():
            self._scheduler.retract(ahead.step)
        self._scheduler.retract(step)
        if self._speculation.takes_blame(error):
            return
        self._lookahead.pause()
        if not self._size.shrink(step, error):
            check_device(self._runner, self._scheduler.pool, error)
            if not step.sequences[0].done:
                self._fail(step.sequences[0].task, error)
