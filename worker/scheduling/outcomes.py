"""What becomes of a step once it is scheduled: it ends, it pauses, or it is undone."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from blockq.worker.scheduling.paging import Paging
from blockq.worker.scheduling.sequence import S
from blockq.worker.scheduling.step import Step


class StepOutcomes(Paging[S]):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._gives_way = False  # the paused step does,
        self._overtaken = 0  # and has done so for this many steps in a row
        self._leavers: list[S] = []  # they were removed from it, but it still writes their pages

    def commit(self, step: Step[S]) -> None:
        """The step has been computed, and its logits are yet to be taken."""
        if step is self.paused:
            self._end_pause()

    def retract(self, step: Step[S]) -> None:
        """Undo a step that failed. All start again, as any may rely on a page that it promised."""
        self._undo(step, chain(*self.running.values()))

    def abandon(self, step: Step[S]) -> None:
        """Undo a step that was interrupted before its logits. Those that decode keep their KV."""
        prefills = set(step.prefills)
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            sequence.computed = chunk.start
            if sequence in prefills:
                sequence.prefilled -= len(chunk.tokens)
                sequence.decoding = False
        self._undo(step, (each for each in chain(*self.running.values()) if not each.decoding))

    def pause(self, step: Step[S]) -> None:
        """It has stopped part of the way. `schedule` returns it when it is to go on."""
        self._gives_way, self._overtaken = self.may_overtake(step), 0
        self.paused = step

    def may_overtake(self, step: Step[S]) -> bool:
        """Interactive prompts keep their order, and those that have begun may rely on its pages."""
        if self.paused:
            return step is self.paused and self._gives_way
        prompts = any(each.request.priority == "interactive" for each in step.prefills)
        return not prompts and all(each.decoding for each in self.running["interactive"])

    def overtakers(self) -> list[S]:
        """The sequences that take turns with the paused step."""
        running = self.running["interactive"] if self.paused and self._gives_way else []
        return [each for each in running if each.computed <= each.wanted]

    def _leave(self, sequence: S) -> None:
        if not (self.paused and sequence in self.paused.sequences):
            self._release(sequence)
            return
        self._leavers.append(sequence)
        if len(self._leavers) == len(self.paused.sequences):
            self.abandon(self.paused)

    def _undo(self, step: Step[S], restarting: Iterable[S]) -> None:
        if self.paused and self.paused is not step:
            self.abandon(self.paused)
        self.pool.hide([*step.promised])  # pages from a file may have been indexed after them
        for sequence in chain(restarting, self._leavers):
            sequence.computed = 0
            self._release(sequence)
        self._end_pause()

    def _end_pause(self) -> None:
        for sequence in self._leavers:
            self._release(sequence)
        self.paused, self._leavers = None, []
