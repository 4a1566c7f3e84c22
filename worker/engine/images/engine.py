"""The continuous engine for a model that sees images."""

from typing import TYPE_CHECKING, Any

from blockq.worker.engine.local.continuous import ContinuousEngine
from blockq.worker.engine.local.sequences import TaskSequence
from blockq.worker.scheduling.step import Step

if TYPE_CHECKING:
    from blockq.worker.engine.images.encoder import ImageEncoder


class ImageEngine(ContinuousEngine):
    def __init__(self, images: "ImageEncoder", *arguments: Any) -> None:
        super().__init__(*arguments)
        self.images = images

    def close(self) -> None:
        self.images.close()
        super().close()

    def _schedule(self) -> Step[TaskSequence]:
        step = super()._schedule()
        if self.images.encoded:
            for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
                chunk.image_inputs = sequence.task.prompt.image_inputs
        return step
