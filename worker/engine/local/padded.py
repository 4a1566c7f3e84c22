"""Static and dynamic batching: each block runs as one padded batch."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field

import torch

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.contract import EngineInfo, EngineLoad, Room
from blockq.worker.engine.local.base import LocalEngine, is_out_of_memory
from blockq.worker.engine.local.label_search import Branch, Forking
from blockq.worker.engine.local.padded_model import PaddedBatch, PaddedModel
from blockq.worker.engine.local.picks import LogitConsumers
from blockq.worker.engine.local.preparer import Preparer
from blockq.worker.engine.local.sequences import LocalTask, ScoredPrompt, TaskSequence
from blockq.worker.engine.sampling.draw import Sampler
from blockq.worker.model import machine
from blockq.worker.model.load import LoadedModel
from blockq.worker.scheduling.line import Line, PriorityAging

logger = logging.getLogger(__name__)

_MEMORY_SHARE = 0.3  # of what is free, when no limit is set: activations need the rest
_MAX_SEQUENCES = 256
_OPEN_ENDED_TOKENS = 256  # set aside for an answer of unknown length; few fill the context
_INTERACTIVE_BATCHES = 4  # that take turns, so that a long answer holds up no other chat


@dataclass(eq=False, slots=True)
class _RunningBatch:
    """The part of a block that fits in memory runs; the rest waits for it to end."""

    waiting: list[TaskSequence]
    most: int  # sequences that may run together
    tokens: int = 0  # of KV memory, that the running ones need or are expected to
    running: list[tuple[int, TaskSequence]] = field(default_factory=list)  # each with its row
    padded: PaddedBatch | None = None

    def stop(self) -> None:
        self.waiting[:0] = [sequence for _, sequence in self.running]
        self.running, self.padded, self.tokens = [], None, 0


class PaddedEngine(LocalEngine):
    """Each priority has batches of its own, so that a higher one pauses a lower one."""

    def __init__(
        self,
        info: EngineInfo,
        preparer: Preparer,
        sampler: Sampler,
        loaded: LoadedModel,
        settings: EngineSettings,
    ) -> None:
        super().__init__(info, preparer, sampler, Forking.AFTER_THE_HEAD, takes_chunks=False)
        exact = loaded.dtype == torch.float32 and settings.quantize == "none"
        self._model = PaddedModel(loaded.module, exact=exact)
        self._most = (settings.max_sequences or _MAX_SEQUENCES) if self._model.batches else 1
        self._has_encoder = bool(loaded.config.is_encoder_decoder)
        self._context = loaded.context
        self._capacity = _token_capacity(loaded, settings)
        self._line = Line[_RunningBatch]()
        self._turns = PriorityAging()
        self._active = {priority: deque[_RunningBatch]() for priority in PRIORITIES}
        self._batches: dict[TaskSequence, _RunningBatch] = {}

    def room(self, priority: Priority) -> Room:
        """One block waits, ready for the moment when the running one ends."""
        return Room(0, 0) if self._line.waiting(priority).requests else Room(1, self._capacity)

    def load(self) -> EngineLoad:
        active = [batch for batches in self._active.values() for batch in batches.copy()]
        running = [
            sequence for batch in active for _, sequence in batch.running if not sequence.done
        ]
        return EngineLoad(
            running=len(running),
            waiting=max(len(self._batches) - len(running), 0),
            kv_used=min(sum(sequence.wanted for sequence in running) / self._capacity, 1),
            computed_tokens=self._computed_tokens,
            generated_tokens=self._generated_tokens,
        )

    def _enqueue(self, tasks: list[LocalTask]) -> None:
        sequences = [sequence for task in tasks for sequence in task.sequences if not sequence.done]
        sequences.sort(key=lambda sequence: not isinstance(sequence, ScoredPrompt))
        batch = _RunningBatch(sequences, self._most)
        self._batches.update(dict.fromkeys(batch.waiting, batch))
        self._line.add(
            batch, batch, tasks[0].request, sum(len(task.prompt.tokens) for task in tasks)
        )

    def _drop(self, sequence: TaskSequence) -> None:
        batch = self._batches.pop(sequence)
        sequences = [*batch.waiting, *(each for _, each in batch.running)]
        if (
            not any(each in self._batches for each in sequences)
            and self._line.remove(batch) is None
        ):
            self._active[sequence.request.priority].remove(batch)

    def _run_step(self) -> None:
        batch = self._next_batch()
        if batch.waiting and isinstance(scored := batch.waiting[0], ScoredPrompt):
            del batch.waiting[0]
            self._read(scored)
            return
        batch.running = [(row, sequence) for row, sequence in batch.running if not sequence.done]
        # With its padding, a batch can outgrow the context although no sequence does.
        if not batch.running or (batch.padded and batch.padded.tokens.shape[1] >= self._context):
            batch.stop()
        try:
            logits = (
                self._start(batch) if batch.padded is None else self._decode(batch, batch.padded)
            )
            consumers = LogitConsumers()
            for row, sequence in batch.running:
                consumers.add(row, sequence)
            done = self._take(logits, consumers)
        except Exception as error:
            self._recover(batch, error)
            return
        now = time.monotonic()
        for _, sequence in batch.running:
            sequence.task.first_token_at = sequence.task.first_token_at or now
        self._retire(done)

    def _next_batch(self) -> _RunningBatch:
        for priority, batches in self._active.items():
            most = _INTERACTIVE_BATCHES if priority == "interactive" else 1
            if len(batches) < most and (admitted := self._line.pop(priority)):
                batches.appendleft(admitted)
        wanting = [priority for priority in self._turns.order() if self._active[priority]]
        self._turns.record(wanting, wanting[:1])
        batches = self._active[wanting[0]]
        batches.rotate(-1)
        return batches[-1]

    def _read(self, scored: ScoredPrompt) -> None:
        """A prompt is scored alone, in a step of its own before its batch starts."""
        if scored.done:
            return
        task = scored.task
        task.started_at = time.monotonic()
        try:
            for logits in self._model.read(scored.tokens, task.adapter):
                if not scored.scores.record(scored.wanted, logits):
                    self._fail_not_finite(task)
                    return
                scored.advance(len(logits))
        except Exception as error:
            self._blame(task, error)
            return
        self._computed_tokens += len(scored.tokens)
        task.first_token_at = 0.0 if task.max_tokens else time.monotonic()
        self._retire([scored])

    def _start(self, batch: _RunningBatch) -> torch.Tensor:
        """Variants and labels of one request share a row until they differ."""
        sequences = [sequence for sequence in batch.waiting if not sequence.done]
        starting = self._fitting(batch, sequences[: batch.most])
        batch.waiting = [sequence for sequence in sequences if sequence not in starting]
        rows: dict[tuple[LocalTask, tuple[int, ...]], int] = {}
        for sequence in starting:
            sequence.task.started_at = sequence.task.started_at or time.monotonic()
            row = rows.setdefault(
                (sequence.task, tuple(sequence.tokens[: sequence.wanted + 1])), len(rows)
            )
            batch.running.append((row, sequence))
        heads, prompts = [list(head) for _, head in rows], [task.prompt.tokens for task, _ in rows]
        batch.padded, logits = self._model.start(heads, prompts, [task.adapter for task, _ in rows])
        self._computed_tokens += sum(map(len, heads + prompts if self._has_encoder else heads))
        return logits

    def _fitting(self, batch: _RunningBatch, sequences: list[TaskSequence]) -> list[TaskSequence]:
        """At least one, and as many as fit beside the other batches of their priority."""
        capacity = self._unclaimed(sequences[0].request.priority)
        if self._has_encoder:  # decoders take no padding, so resumed ones run apart
            sequences = [
                sequence for sequence in sequences if sequence.wanted == sequences[0].wanted
            ]
        widest = longest = 0
        for count, sequence in enumerate(sequences):
            widest = max(
                widest, len(sequence.task.prompt.tokens) + sequence.position, sequence.wanted
            )
            longest = max(longest, _expected_tokens(sequence))
            if count and (count + 1) * (widest + longest) > capacity:
                return sequences[:count]
            batch.tokens = (count + 1) * (widest + longest)
        return sequences

    def _unclaimed(self, priority: Priority) -> int:
        return self._capacity - sum(batch.tokens for batch in self._active[priority])

    def _grow(self, batch: _RunningBatch, width: int) -> None:
        """Where answers outgrow the memory, the last ones give way and go on later."""
        capacity = batch.tokens + max(self._unclaimed(batch.running[0][1].request.priority), 0)
        staying = max(capacity // width, 1)
        batch.waiting[:0] = [sequence for _, sequence in batch.running[staying:]]
        del batch.running[staying:]
        batch.tokens = max(batch.tokens, len(batch.running) * width)

    def _decode(self, batch: _RunningBatch, padded: PaddedBatch) -> torch.Tensor:
        self._grow(batch, padded.width + 1)
        sources, sequences = (
            [row for row, _ in batch.running],
            [sequence for _, sequence in batch.running],
        )
        batch.running = list(enumerate(sequences))
        logits = self._model.advance(
            padded, sources, [sequence.tokens[sequence.wanted] for sequence in sequences]
        )
        self._computed_tokens += len(sequences)
        return logits

    def _recover(self, batch: _RunningBatch, error: Exception) -> None:
        """Halve the batch until it fits, or until the request to blame runs alone."""
        sequences = [sequence for _, sequence in batch.running]
        batch.stop()
        if len(sequences) > 1:
            batch.most = len(sequences) // 2
            cause = "out of memory" if is_out_of_memory(error) else type(error).__name__
            logger.warning("a batch failed (%s); trying %d sequences at once", cause, batch.most)
        else:
            self._blame(sequences[0].task, error)

    def _blame(self, task: LocalTask, error: Exception) -> None:
        self._model.start([[0]], [[0]])[1].cpu()  # a broken device must end the worker
        self._fail(task, error)


def _expected_tokens(sequence: TaskSequence) -> int:
    """That it has yet to add."""
    if isinstance(sequence, Branch):
        return 1
    left = sequence.task.max_tokens - sequence.position
    return min(left, _OPEN_ENDED_TOKENS) if sequence.request.open_ended else left


def _token_capacity(loaded: LoadedModel, settings: EngineSettings) -> int:
    """How many tokens, padding included, the KV of one batch may hold."""
    if settings.kv_memory_mb is not None:
        memory = settings.kv_memory_mb * 2**20
    elif loaded.device.type == "cuda":
        memory = torch.cuda.mem_get_info(loaded.device)[0] * _MEMORY_SHARE
    else:
        memory = machine.available_memory() * _MEMORY_SHARE
    config = loaded.config.get_text_config(decoder=True)
    heads = getattr(config, "num_attention_heads", None) or 1
    width = getattr(config, "hidden_size", None) or 4096
    width = width * (getattr(config, "num_key_value_heads", None) or heads) // heads
    layers = getattr(config, "num_hidden_layers", None) or 32
    return max(int(memory // (2 * layers * width * loaded.dtype.itemsize)), 1)
