"""A model that pools, from a task to its outcome."""

import logging
import math
import time
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from blockq.protocol import vectors
from blockq.protocol.errors import Code, bad_field
from blockq.worker.engine.contract import Embedded, Event, Failed, Scored, Task
from blockq.worker.engine.pooling.tokenizer import InputTokenizer
from blockq.worker.model.cuda.faults import check_gpu
from blockq.worker.model.pooling import PoolingModel
from blockq.worker.model.runner import PoolingRunner, TokenizedText

logger = logging.getLogger(__name__)


class _Earlier(NamedTuple):
    """The parts of a long document that have been scored."""

    best: vectors.Vector
    tokens: int
    started_at: float


class PoolingTask(NamedTuple):
    task: Task
    text: TokenizedText
    truncated: bool
    chunks: Sequence[TokenizedText]  # the query with each further part of a long document
    earlier: _Earlier | None = None

    @property
    def tokens(self) -> int:
        return len(self.text.ids)


class PoolingPipeline:
    def __init__(
        self, loaded: PoolingModel, tokenizer: InputTokenizer, runner: PoolingRunner
    ) -> None:
        self._loaded, self._tokenizer, self._runner = loaded, tokenizer, runner
        width = self._outputs([tokenizer.tokenize(["a"])[0]]).shape[1]
        self._dimensions = min(loaded.setup.dimensions or width, width)

    def read(self, task: Task) -> PoolingTask:
        """Raises InvalidRequest."""
        if (asked := task.request.dimensions or 0) > self._dimensions:
            raise bad_field("dimensions", f"is {asked}, and the model has {self._dimensions}")
        return PoolingTask(task, *self._tokenizer.read(task.request))

    def run(self, batch: Sequence[PoolingTask], threads: int) -> list[Event | PoolingTask]:
        """A document that has further parts comes back as a task, to wait for its next turn."""
        if torch.get_num_threads() != threads:  # each thread has a number of its own
            torch.set_num_threads(threads)
        started_at = time.monotonic()
        try:
            outputs = self._outputs([pending.text for pending in batch])
        except Exception as error:
            check_gpu()
            if len(batch) > 1:  # so that only the one at fault fails
                return [event for each in batch for event in self.run([each], threads)]
            name, task = type(error).__name__, batch[0].task
            logger.error("a step raised %s", name, extra={"request_id": task.request.id})
            return [Failed(task.key, Code.ENGINE_ERROR, f"{name}: {error}"[:500])]
        events: list[Event | PoolingTask] = []
        finite = outputs.isfinite().all(1).tolist()
        for pending, row, fine in zip(batch, outputs.numpy(), finite, strict=True):
            if fine:
                events.append(self._outcome(pending, array("f", row.tobytes()), started_at))
            else:
                message = "the model's output is not finite; try the worker with --dtype float32"
                events.append(Failed(pending.task.key, Code.ENGINE_ERROR, message))
        return events

    def _outputs(self, texts: Sequence[TokenizedText]) -> Tensor:
        with torch.no_grad():
            raw = self._runner.run(texts)
            # A sigmoid or a tanh would make a plausible number of an infinite one.
            broken = ~raw.isfinite().all(1, keepdim=True)
            return self._loaded.finish(raw).masked_fill(broken, math.nan).cpu()

    def _outcome(
        self, pending: PoolingTask, output: vectors.Vector, started_at: float
    ) -> Event | PoolingTask:
        task, labels, tokens = pending.task, self._loaded.labels, pending.tokens
        if earlier := pending.earlier:
            output = output if output[-1] > earlier.best[-1] else earlier.best
            tokens, started_at = tokens + earlier.tokens, earlier.started_at
        if pending.chunks:
            text, *rest = pending.chunks
            earlier = _Earlier(output, tokens, started_at)
            return pending._replace(text=text, chunks=rest, earlier=earlier)
        common = task.key, tokens, pending.truncated, started_at
        if not labels:
            if dimensions := task.request.dimensions:
                output = vectors.shortened(output, dimensions)
            elif self._dimensions < len(output):  # sentence-transformers does not scale it again
                output = output[: self._dimensions]
            return Embedded(*common, output)
        if len(labels) == 1:
            return Scored(*common, output[0])
        score = math.exp(output[1]) if len(labels) == 2 else None
        return Scored(*common, score, dict(zip(labels, output, strict=True)))
