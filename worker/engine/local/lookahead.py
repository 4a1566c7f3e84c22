"""Keeps a GPU busy while the host works.

The tokens that a step samples are the next step's input, and they are on the device. So the next
step is scheduled and launched before the host has seen them, on the guess that no sequence stops
early. It computes while the host makes text, admits requests and schedules the step after it.

Sampling is never guessed: a step's masks and penalties are made once the tokens before are known.
A wrong guess costs one row of a step.
"""

from dataclasses import dataclass
from itertools import compress
from typing import Protocol, runtime_checkable

from torch import Tensor

from blockq.worker.engine.local.picks import LogitConsumers
from blockq.worker.engine.local.sequences import TaskSequence
from blockq.worker.engine.local.variant import Variant
from blockq.worker.model.runner import Runner
from blockq.worker.scheduling.step import Step

_PAUSE = 64  # steps that are not launched ahead, after one has failed


@runtime_checkable
class RunsAhead(Protocol):
    def feed(self, sampled: Tensor) -> None:
        """In the next `forward`, a negative token `~i` stands for `sampled[i]`."""


@dataclass(frozen=True, slots=True)
class Launched:
    step: Step[TaskSequence]
    logits: Tensor


class Lookahead:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner if isinstance(runner, RunsAhead) else None
        # A recurrent state cannot take back a guess.
        self.enabled = self._runner is not None and runner.states is None
        self.launched: Launched | None = None
        self._stand_ins: list[tuple[int]] = []
        self._paused = 0

    def take(self) -> Launched | None:
        """The step that was launched ahead, unless nobody wants it any more."""
        launched, self.launched = self.launched, None
        if launched and all(sequence.done for sequence in launched.step.sequences):
            return None
        return launched

    def pause(self) -> None:
        self._paused = _PAUSE

    def may_launch(self) -> bool:
        """To be asked once a step."""
        self._paused = max(self._paused - 1, 0)
        return self.enabled and not self._paused

    def drop_outrun(self, consumers: LogitConsumers, step: Step[TaskSequence]) -> None:
        """Since the step was launched, some may have taken forced tokens past their rows."""
        if not self.enabled:
            return
        outrun = {
            sequence
            for sequence, chunk in zip(step.sequences, step.chunks, strict=True)
            if not sequence.decoding and chunk.start + len(chunk.tokens) <= sequence.wanted
        }
        if outrun:
            kept = [variant not in outrun for variant in consumers.variants]
            consumers.variants = list(compress(consumers.variants, kept))
            consumers.rows = list(compress(consumers.rows, kept))

    def guess(self, variants: list[Variant]) -> None:
        """These go on from their sampled tokens, in this order, unless those are their last."""
        stand_ins = self._stand_ins
        stand_ins += [(~place,) for place in range(len(stand_ins), len(variants))]
        for variant, stand_in in zip(variants, stand_ins, strict=False):
            variant.stand_in = stand_in if variant.wanted < variant.ends_at else ()

    def feed(self, sampled: Tensor) -> None:
        assert self._runner
        self._runner.feed(sampled)
