"""Keeps a GPU busy while the host works.

A decode step's tokens are the next step's input, and they are sampled on the device. So the next
step is launched before the host has seen them, on the guess that the same sequences go on. It
computes while the host reads tokens, makes text and schedules. Sampling is never guessed.
"""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from blockq.worker.engine.jobs import Part
from blockq.worker.engine.sampling import to_device
from blockq.worker.model.protocol import Runner
from blockq.worker.scheduling.chunk import Chunk
from blockq.worker.scheduling.scheduler import Scheduler, Step


@runtime_checkable
class RunsAhead(Protocol):
    def decode_ahead(self, chunks: Sequence[Chunk], tokens: Tensor) -> Tensor | None:
        """As `forward`, with each chunk's one token taken from `tokens`. None if it can't."""


class Lookahead:
    def __init__(self, runner: Runner, scheduler: Scheduler[Part]) -> None:
        self._runner, self._scheduler = runner, scheduler
        self._ahead = runner if isinstance(runner, RunsAhead) else None
        self.enabled = self._ahead is not None
        self._launched: tuple[list[Part], Tensor] | None = None
        self._held_back = False
        self.changed = False  # a sequence has come or gone, so another may be able to start

    def rows(self, most: int) -> int:
        """For the next step. Newcomers wait one step, rather than waste the one that runs."""
        going_on = 0
        if self._launched and self.changed:
            going_on = sum(not part.done for part in self._launched[0])
        self._held_back, self.changed = going_on > 0, False
        return min(going_on or most, most)

    def logits(self, step: Step[Part]) -> Tensor:
        launched, self._launched = self._launched, None
        if launched and not step.prefills:
            parts, logits = launched
            if parts == step.sequences:
                return logits
            rows = {part: row for row, part in enumerate(parts)}
            if all(part in rows for part in step.sequences):
                kept = [rows[part] for part in step.sequences]
                return logits.index_select(0, to_device(kept, logits, torch.int64))
        return self._runner.forward(step.chunks)

    def launch(self, step: Step[Part], tokens: Tensor) -> None:
        """`tokens` have been sampled for the step's sequences, which have yet to accept them."""
        parts = step.sequences
        if self._ahead is None or step.prefills or self._held_back:
            return
        ending = any(part.position + 1 >= part.job.max_tokens for part in parts)
        if not ending and self._scheduler.reserve_next(parts):
            chunks = [Chunk((0,), part.computed, part.pages, 1) for part in parts]
            if (logits := self._ahead.decode_ahead(chunks, tokens)) is not None:
                self._launched = parts, logits
