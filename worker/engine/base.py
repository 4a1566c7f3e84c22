"""What the continuous and the padded engine share: jobs, and the way from logits to events."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from blockq.errors import Code, InvalidRequest
from blockq.result import Alternative, Piece
from blockq.worker.engine.jobs import Job, Label, Part, Variant
from blockq.worker.engine.picks import Meanwhile, pick
from blockq.worker.engine.preparer import Preparer, Ready
from blockq.worker.engine.protocol import EngineInfo, Event, Failed, Streamed, Task

logger = logging.getLogger(__name__)


def is_out_of_memory(error: Exception) -> bool:
    # Torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        "can't allocate memory" in str(error)
    )


class LocalEngine(ABC):
    def __init__(self, info: EngineInfo, preparer: Preparer) -> None:
        self.info = info
        self._preparer = preparer
        self._jobs: dict[int, Job] = {}
        self._events: list[Event] = []
        self._computed_tokens = 0
        self._generated_tokens = 0

    @abstractmethod
    def _enqueue(self, jobs: list[Job]) -> None: ...

    @abstractmethod
    def _drop(self, part: Part) -> None:
        """Free what a sequence holds. It is done, or no longer wanted."""

    @abstractmethod
    def _run_step(self) -> None: ...

    def prepare(self, task: Task) -> Ready:
        return self._preparer.prepare(task)

    def add(self, block: Sequence[Ready]) -> None:
        for ready in block:
            job = self._jobs[ready.job.key] = ready.job
            self._events += [Streamed(job.key, piece) for piece in ready.owed]
            if not job.unfinished:  # an earlier worker streamed all of it
                job.started_at = job.first_token_at = time.monotonic()
                self._finish(job)
        if jobs := [ready.job for ready in block if ready.job.unfinished]:
            self._enqueue(jobs)

    def abort(self, key: int) -> None:
        self._events = [event for event in self._events if event.key != key]
        if key in self._jobs:
            self._forget(self._jobs[key])

    def busy(self) -> bool:
        return bool(self._jobs or self._events)

    def step(self) -> list[Event]:
        if self._jobs:
            with torch.inference_mode():
                self._run_step()
        events, self._events = self._events, []
        return events

    def wake(self) -> None:  # noqa: B027
        """Its steps never wait."""

    def close(self) -> None:
        for key in list(self._jobs):
            self.abort(key)

    def _take(
        self, logits: Tensor, takers: list[tuple[int, Part]], meanwhile: Meanwhile | None = None
    ) -> list[Part]:
        """Advance each sequence by its row of logits. Returns those that are done with it."""
        variants = [(row, part) for row, part in takers if isinstance(part, Variant)]
        labels = [(row, part) for row, part in takers if isinstance(part, Label)]
        picks = pick(logits, variants, labels, meanwhile)
        done: list[Part] = []
        for place, (_, variant) in enumerate(variants):
            if variant.done:
                continue  # another variant has failed the job
            try:
                if variant.logprobs is not None:
                    chosen, *top = (self._alternative(*each) for each in picks.ranked[place])
                    variant.logprobs.append({**chosen, "top": top})
                piece = variant.accept(picks.tokens[place])
            except Exception as error:
                self._fail(variant.job, error)
                continue
            if piece:
                self._events.append(Streamed(variant.job.key, piece))
            if variant.done:
                done.append(variant)
        for (_, label), score in zip(labels, picks.scores, strict=True):
            label.accept(score)
            if label.done:
                done.append(label)
        self._generated_tokens += len(variants)
        return done

    def _retire(self, done: list[Part]) -> None:
        for part in done:
            self._drop(part)
            part.job.unfinished -= 1
            if not part.job.unfinished and part.job.key in self._jobs:
                self._finish(part.job)

    def _alternative(self, token: int, logprob: float) -> Alternative:
        return {
            "token": self._preparer.vocabulary.name(token),
            "token_id": token,
            "logprob": logprob,
        }

    def _finish(self, job: Job) -> None:
        finished = job.finished()
        if job.labels and job.request.stream:
            self._events.append(Streamed(job.key, Piece(finished.choices[0]["text"])))
        self._events.append(finished)
        self._forget(job)

    def _fail(self, job: Job, error: Exception) -> None:
        if isinstance(error, InvalidRequest):
            code, message = error.error_code, str(error)
        else:
            logger.error("a request failed in the engine", exc_info=error)
            code, message = Code.ENGINE_ERROR, f"{type(error).__name__}: {str(error)[:300]}"
        self._events.append(Failed(job.key, str(code), message))
        self._forget(job)

    def _forget(self, job: Job) -> None:
        del self._jobs[job.key]
        for part in job.parts:
            if not part.done:
                part.done = True
                self._drop(part)
        # They point back at the job, and would wait for the cycle collector.
        job.variants, job.labels = [], []
