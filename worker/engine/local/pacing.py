"""Keeps long steps out of the way of interactive requests, and of other tenants."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from blockq.protocol.request import Request
from blockq.worker.engine.local.sequences import TaskSequence
from blockq.worker.model.runner import Paused, Runner
from blockq.worker.scheduling.pace import Pace, TenantPace
from blockq.worker.scheduling.scheduler import Scheduler
from blockq.worker.scheduling.step import Step


class Pacing:
    """Where a step can pause, it does so for an interactive request, and goes on afterwards.

    Elsewhere it is ended and done again, so steps are then kept short for a while.
    """

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler[TaskSequence],
        tenant_pace: TenantPace,
        overlaps: bool,
    ) -> None:
        self._runner, self._scheduler = runner, scheduler
        self._pace, self._tenant_pace = Pace(), tenant_pace
        self._stoppable = runner.states is None  # else it would cost all their recurrent states
        self._pauses = runner.pauses and self._stoppable and not overlaps
        self._gives_way = False  # an interactive request may overtake the step that runs
        self._unwanted = False  # somebody waits for the step that runs to be ended

    def arrive(self, request: Request) -> None:
        """From the thread that has prepared it."""
        now, interactive = time.monotonic(), request.priority == "interactive"
        waits = False
        if request.priority != "bulk" and not (interactive and self._gives_way):
            waits = self._tenant_pace.arrive(now, request.tenant)
        if interactive:
            waits |= not (self._pauses or self._pace.applies(now))  # then steps are long
            self._pace.saw_interactive(now)
        if waits and self._stoppable:
            self._unwanted = self._runner.interrupt.value = True

    def wake(self) -> None:
        """From any thread. A pause costs next to nothing, so it need not know what the news is."""
        if self._pauses and self._pace.applies(time.monotonic()):
            self._runner.interrupt.value = True

    def drop_unwanted(self) -> None:
        """Before each step."""
        unwanted, self._unwanted = self._unwanted, False
        if unwanted and self._scheduler.paused:
            self._scheduler.abandon(self._scheduler.paused)

    def allowance(self) -> float:
        """The work that lower priorities may add to a step."""
        now = time.monotonic()
        if self._pauses:
            if not self._scheduler.has_work("interactive"):
                return math.inf
            self._pace.saw_interactive(now)
        return self._pace.allowance(now)

    @contextmanager
    def running(self, step: Step[TaskSequence]) -> Iterator[None]:
        paused, work, tenants = self._scheduler.paused, step.work, _tenants(step)
        if paused and paused is not step:  # a newcomer would wait for both
            work, tenants = work + paused.work, tenants & _tenants(paused)
        self._tenant_pace.begin(time.monotonic(), work, tenants)
        self._gives_way = self._pauses and self._scheduler.may_overtake(step)
        try:
            yield
        finally:
            self._runner.interrupt.value = False  # the worker looks for news before the next step
            self._tenant_pace.end()

    def forward(self, step: Step[TaskSequence]) -> Tensor:
        """After an InterruptedError, the step is the scheduler's paused one, or it is lost."""
        overtakes = self._scheduler.paused and not step.resume
        run: Callable[[], Tensor]
        if step.resume:
            run = partial(step.resume, self._turn_seconds(step))
        else:
            run = partial(self._runner.forward, step.chunks)
        began = time.monotonic()
        while True:
            try:
                return run()
            except Paused as pause:
                if not self._pauses or self._unwanted:
                    raise
                if not overtakes:
                    step.resume = pause.resume
                    step.earlier_seconds += time.monotonic() - began
                    self._scheduler.pause(step)
                    raise
                self._runner.interrupt.value = False
                run = partial(pause.resume, math.inf)

    def record(self, step: Step[TaskSequence], seconds: float) -> None:
        """Of a step that has succeeded."""
        prompts = any(not each.task.first_token_at for each in step.prefills)
        lone = prompts and step.served == {"interactive"}
        if lone or not self._scheduler.paused:  # else it is too small to tell how fast work goes
            self._pace.record(step.work, seconds, lone=lone)
        self._tenant_pace.record(step.work, seconds)

    def _turn_seconds(self, paused: Step[TaskSequence]) -> float:
        """It adds as much to a token of those who have overtaken it as their next steps will."""
        tenants = {each.request.tenant for each in self._scheduler.overtakers()}
        if not tenants:
            return math.inf
        shared = len(tenants | _tenants(paused)) > 1
        return min(self._pace.step_seconds, self._tenant_pace.seconds if shared else math.inf)


def _tenants(step: Step[TaskSequence]) -> set[str]:
    return {each.request.tenant for each in step.sequences}
