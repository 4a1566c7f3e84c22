"""What the continuous and the padded engine share: tasks, and the way from logits to events."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from blockq.protocol import limits
from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.protocol.result import Alternative, Piece
from blockq.worker.engine.contract import EngineInfo, Event, Failed, Share, Streamed, Task
from blockq.worker.engine.local.label_search import Forking
from blockq.worker.engine.local.picks import LogitConsumers, Meanwhile, pick
from blockq.worker.engine.local.preparer import Preparer
from blockq.worker.engine.local.sequences import LocalTask, TaskSequence
from blockq.worker.engine.sampling.draw import Sampler
from blockq.worker.model.load import default_threads

logger = logging.getLogger(__name__)

_NOT_FINITE = (
    "the model's logits are not finite (NaN or infinity): its weights or its adapter are damaged, "
    "or its numbers overflow, as they can in float16; try the worker with --dtype float32"
)


def is_out_of_memory(error: Exception) -> bool:
    # Torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        "can't allocate memory" in str(error)
    )


class LocalEngine(ABC):
    def __init__(
        self,
        info: EngineInfo,
        preparer: Preparer,
        sampler: Sampler,
        forking: Forking,
        takes_chunks: bool,
    ) -> None:
        """If it `takes_chunks`, a sequence that runs may grow by several tokens at once."""
        self.info = info
        self._forking, self._takes_chunks = forking, takes_chunks
        self._preparer = preparer
        self._sampler = sampler
        self._tasks: dict[int, LocalTask] = {}
        self._events: list[Event] = []
        self._computed_tokens = 0
        self._generated_tokens = 0
        self._cores, self._threads = default_threads(), torch.get_num_threads()

    @abstractmethod
    def _enqueue(self, tasks: list[LocalTask]) -> None: ...

    @abstractmethod
    def _drop(self, sequence: TaskSequence) -> None:
        """Free what a sequence holds. It is done, or no longer wanted."""

    @abstractmethod
    def _run_step(self) -> None: ...

    def prepare(self, task: Task) -> LocalTask:
        return self._preparer.prepare(task, self._forking, takes_chunks=self._takes_chunks)

    def add(self, block: Sequence[LocalTask]) -> None:
        for task in block:
            self._tasks[task.key] = task
            self._generated_tokens += sum(variant.opening for variant in task.variants)
            self._events += [Streamed(task.key, piece) for piece in task.owed]
            if not task.unfinished:  # an earlier worker streamed all of it, or all is forced
                task.started_at = task.first_token_at = time.monotonic()
                self._finish(task)
        if tasks := [task for task in block if task.unfinished]:
            self._enqueue(tasks)

    def abort(self, key: int) -> None:
        self._events = [event for event in self._events if event.key != key]
        if key in self._tasks:
            self._forget(self._tasks[key])

    def share_cores(self, share: Share) -> None:
        torch.set_num_threads(share.threads(self._cores, self._threads))

    def busy(self) -> bool:
        return bool(self._tasks or self._events)

    def step(self) -> list[Event]:
        if self._tasks:
            with torch.inference_mode():
                self._run_step()
        events, self._events = self._events, []
        return events

    def wake(self) -> None:  # noqa: B027
        """Its steps never wait."""

    def close(self) -> None:
        for key in list(self._tasks):
            self.abort(key)
        self._preparer.close()

    def _take(
        self, logits: Tensor, consumers: LogitConsumers, meanwhile: Meanwhile | None = None
    ) -> list[TaskSequence]:
        """Advance each sequence by its row of logits. Returns those that are done with it."""
        picks = pick(logits, consumers, self._sampler, meanwhile)
        for sequence in picks.not_finite:
            if not sequence.done:
                self._fail_not_finite(sequence.task)
        done: list[TaskSequence] = []
        for place, variant in enumerate(consumers.variants):
            token = picks.tokens[place]
            if variant.done:  # since the step began, or because another has failed the task
                self._generated_tokens -= 1
                continue
            if variant.wanted < variant.quiet_until and token not in variant.end_tokens:
                variant.tokens.append(token)
                variant.wanted += 1
                continue
            try:
                if variant.logprobs is not None:
                    chosen, *top = (self._alternative(*each) for each in picks.ranked[place])
                    variant.logprobs.append({**chosen, "top": top})
                    variant.task.logprobs += 1 + len(top)
                    if variant.task.logprobs > limits.ANSWER_LOGPROBS:
                        problem = f"has come to the limit of {limits.ANSWER_LOGPROBS}, with 'n'"
                        raise bad_field("logprobs", f"{problem} and the tokens", Code.TOO_LARGE)
                before = variant.wanted
                piece = variant.accept(token)
                self._generated_tokens += variant.wanted - before - 1
            except Exception as error:
                variant.done = False  # or it would never be dropped
                self._fail(variant.task, error)
                continue
            if piece:
                self._events.append(Streamed(variant.task.key, piece))
            if variant.done:
                done.append(variant)
        for (_, branch), logprobs in zip(consumers.branches, picks.logprobs, strict=True):
            if branch.done:  # its task has failed, or an earlier row has shown that it cannot win
                continue
            branch.accept(logprobs)
            if branch.done:
                done.append(branch)
        self._generated_tokens += len(consumers.variants)
        return done

    def _retire(self, done: list[TaskSequence]) -> None:
        for sequence in done:
            self._drop(sequence)
            task = sequence.task
            task.unfinished -= 1
            if task.unfinished or task.key not in self._tasks:
                continue
            if task.awaits_labels:
                task.start_labels()
                self._enqueue([task])
            else:
                self._finish(task)

    def _alternative(self, token: int, logprob: float) -> Alternative:
        return {**self._preparer.vocabulary.describe(token), "logprob": logprob}

    def _finish(self, task: LocalTask) -> None:
        finished = task.finished(self._preparer.vocabulary)
        if task.search and task.search.begun and task.request.stream and not task.label_streamed:
            self._events.append(Streamed(task.key, Piece(finished.choices[0]["text"])))
        self._events.append(finished)
        self._forget(task)

    def _fail(self, task: LocalTask, error: Exception) -> None:
        if isinstance(error, InvalidRequest):
            self._events.append(Failed.of(task.key, error))
        else:
            logger.error("a request failed in the engine", exc_info=error)
            message = f"{type(error).__name__}: {str(error)[:300]}"
            self._events.append(Failed(task.key, Code.ENGINE_ERROR, message))
        self._forget(task)

    def _fail_not_finite(self, task: LocalTask) -> None:
        logger.error("a request failed, since %s", _NOT_FINITE)
        self._events.append(Failed(task.key, Code.ENGINE_ERROR, _NOT_FINITE))
        self._forget(task)

    def _forget(self, task: LocalTask) -> None:
        del self._tasks[task.key]
        for sequence in task.sequences:
            if not sequence.done:
                sequence.done = True
                self._drop(sequence)
        # They point back at the task, and would wait for the cycle collector.
        task.scored, task.variants, task.search = None, [], None
