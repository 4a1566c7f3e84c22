"""Static and dynamic batching: each block runs as one padded batch."""

import logging
import time
from dataclasses import dataclass, field

import torch

from blockq.request import PRIORITIES, Priority
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.base import LocalEngine, is_out_of_memory
from blockq.worker.engine.jobs import Job, Part
from blockq.worker.engine.padded_model import PaddedModel, Rows
from blockq.worker.engine.preparer import Preparer
from blockq.worker.engine.protocol import EngineInfo, EngineLoad, Room
from blockq.worker.model import machine
from blockq.worker.model.load import LoadedModel
from blockq.worker.scheduling.line import Line, Turns

logger = logging.getLogger(__name__)

_MEMORY_SHARE = 0.3  # of what is free, when no limit is set: activations need the rest
_MAX_SEQUENCES = 256


@dataclass(eq=False, slots=True)
class _Batch:
    """The part of a block that fits in memory runs; the rest waits for it to end."""

    waiting: list[Part]
    most: int  # sequences that may run together
    running: list[tuple[int, Part]] = field(default_factory=list)  # each with its row
    rows: Rows | None = None

    def stop(self) -> None:
        self.waiting[:0] = [part for _, part in self.running]
        self.running, self.rows = [], None


class PaddedEngine(LocalEngine):
    """Each priority has a batch of its own, so that a higher one pauses a lower one."""

    def __init__(
        self, info: EngineInfo, preparer: Preparer, loaded: LoadedModel, settings: EngineSettings
    ) -> None:
        super().__init__(info, preparer)
        exact = loaded.dtype == torch.float32 and settings.quantize == "none"
        self._model = PaddedModel(loaded.module, exact=exact)
        self._most = (settings.max_sequences or _MAX_SEQUENCES) if self._model.batches else 1
        self._has_encoder = bool(loaded.config.is_encoder_decoder)
        self._context = loaded.context
        self._capacity = _token_capacity(loaded, settings)
        self._line = Line[_Batch]()
        self._turns = Turns()
        self._active: dict[Priority, _Batch] = {}
        self._batches: dict[Part, _Batch] = {}

    def room(self, priority: Priority) -> Room:
        """One block waits, ready for the moment when the running one ends."""
        return Room(0, 0) if self._line.waiting(priority).requests else Room(1, self._capacity)

    def load(self) -> EngineLoad:
        active = list(self._active.values())
        running = [part for batch in active for _, part in batch.running if not part.done]
        return EngineLoad(
            running=len(running),
            waiting=max(len(self._batches) - len(running), 0),
            kv_used=min(sum(part.wanted for part in running) / self._capacity, 1),
            computed_tokens=self._computed_tokens,
            generated_tokens=self._generated_tokens,
        )

    def _enqueue(self, jobs: list[Job]) -> None:
        batch = _Batch([part for job in jobs for part in job.parts if not part.done], self._most)
        self._batches.update(dict.fromkeys(batch.waiting, batch))
        self._line.add(batch, batch, jobs[0].request, sum(len(job.prompt.tokens) for job in jobs))

    def _drop(self, part: Part) -> None:
        batch = self._batches.pop(part)
        parts = [*batch.waiting, *(each for _, each in batch.running)]
        if not any(each in self._batches for each in parts) and self._line.remove(batch) is None:
            del self._active[part.request.priority]

    def _run_step(self) -> None:
        for priority in PRIORITIES:
            if priority not in self._active and (admitted := self._line.pop(priority)):
                self._active[priority] = admitted
        priority = next(each for each in self._turns.order() if each in self._active)
        self._turns.record(self._active, [priority])
        batch = self._active[priority]
        batch.running = [(row, part) for row, part in batch.running if not part.done]
        # With its padding, a batch can outgrow the context although no sequence does.
        if not batch.running or (batch.rows and batch.rows.tokens.shape[1] >= self._context):
            batch.stop()
        try:
            logits = self._start(batch) if batch.rows is None else self._decode(batch, batch.rows)
            done = self._take(logits, batch.running)
        except Exception as error:
            self._recover(batch, error)
            return
        now = time.monotonic()
        for _, part in batch.running:
            part.job.first_token_at = part.job.first_token_at or now
        self._retire(done)

    def _start(self, batch: _Batch) -> torch.Tensor:
        """Variants and labels of one request share a row until they differ."""
        parts = [part for part in batch.waiting if not part.done]
        starting = self._fitting(parts[: batch.most])
        batch.waiting = [part for part in parts if part not in starting]
        rows: dict[tuple[Job, tuple[int, ...]], int] = {}
        for part in starting:
            part.job.started_at = part.job.started_at or time.monotonic()
            row = rows.setdefault((part.job, tuple(part.tokens[: part.wanted + 1])), len(rows))
            batch.running.append((row, part))
        heads, prompts = [list(head) for _, head in rows], [job.prompt.tokens for job, _ in rows]
        batch.rows, logits = self._model.start(heads, prompts)
        self._computed_tokens += sum(map(len, heads + prompts if self._has_encoder else heads))
        return logits

    def _fitting(self, parts: list[Part]) -> list[Part]:
        if self._has_encoder:  # decoders take no padding, so resumed ones run apart
            parts = [part for part in parts if part.wanted == parts[0].wanted]
        widest = longest = 0
        for count, part in enumerate(parts):
            widest = max(widest, len(part.job.prompt.tokens) + part.position)
            longest = max(longest, 1 if part.job.labels else part.job.max_tokens - part.position)
            if count and (count + 1) * (widest + longest) > self._capacity:
                return parts[:count]
        return parts

    def _decode(self, batch: _Batch, rows: Rows) -> torch.Tensor:
        sources, parts = [row for row, _ in batch.running], [part for _, part in batch.running]
        batch.running = list(enumerate(parts))
        logits = self._model.advance(rows, sources, [part.tokens[part.wanted] for part in parts])
        self._computed_tokens += len(parts)
        return logits

    def _recover(self, batch: _Batch, error: Exception) -> None:
        """Halve the batch until it fits, or until the request to blame runs alone."""
        parts = [part for _, part in batch.running]
        batch.stop()
        if len(parts) > 1:
            batch.most = len(parts) // 2
            cause = "out of memory" if is_out_of_memory(error) else type(error).__name__
            logger.warning("a batch failed (%s); trying %d sequences at once", cause, batch.most)
        else:
            self._model.start([[0]], [[0]])[1].cpu()  # a broken device must end the worker
            self._fail(parts[0].job, error)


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
