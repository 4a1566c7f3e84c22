"""The continuous engine for a model that sees images."""

from typing import TYPE_CHECKING, Any

from blockq.protocol.fields import Priority
from blockq.worker.engine.contract import Event, Room
from blockq.worker.engine.local.continuous import ContinuousEngine
from blockq.worker.engine.local.sequences import TaskSequence
from blockq.worker.scheduling.step import Step

if TYPE_CHECKING:
    from blockq.worker.engine.images.encoder import ImageEncoder

_MOST_WAITING = 4  # for the tower. An image takes long, so the rest are left to other workers


class ImageEngine(ContinuousEngine):
    def __init__(self, images: "ImageEncoder", *arguments: Any) -> None:
        super().__init__(*arguments)
        self.images = images

    def room(self, priority: Priority) -> Room:
        crowded = self.images.waiting(priority) >= _MOST_WAITING
        return Room(0, 0) if crowded else super().room(priority)

    def step(self) -> list[Event]:
        if not self._tasks:
            return super().step()
        with self.images.cores.turn():
            return super().step()

    def close(self) -> None:
        self.images.close()
        super().close()

    def _schedule(self) -> Step[TaskSequence]:
        step = super()._schedule()
        if self.images.encoded:
            for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
                chunk.image_inputs = sequence.task.prompt.image_inputs
        return step
