"""What the continuous engine needs of a model, and the runner for any stock one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_int
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from blockq.settings.engine import EngineSettings
from blockq.worker.model.images.given import Embeddings, step_embeddings, step_grid
from blockq.worker.model.kv import PagedKV
from blockq.worker.model.stock.adapters import adapted_layers
from blockq.worker.model.stock.packing import run_packed
from blockq.worker.scheduling.chunk import Chunk

# On a CPU, larger steps gain no throughput and make streams wait longer.
STEP_TOKENS = 512
MAX_SEQUENCES = 128


class Runner(ABC):
    """Owns the weights and the pages of KV memory. The scheduler says who uses which page."""

    rewinds = True  # a chunk may start before the end of the last one, and replace those tokens
    takes_embeddings = False  # it heeds a chunk's `image_inputs`
    adapted = False  # its model has adapters

    def __init__(self, kv: PagedKV, context: int, settings: EngineSettings, path: str) -> None:
        self.kv = kv
        self.page_size, self.page_count = kv.page_size, kv.page_count
        # Pages move only between equal formats.
        self.kv_format = self._page_format = f"{kv.format}-{settings.quantize}"
        self.step_tokens = settings.step_tokens or STEP_TOKENS  # the most tokens in a step,
        self.max_sequences = settings.max_sequences or MAX_SEQUENCES  # and the most chunks
        self.states: Tensor | None = None
        self.context = context  # the longest sequence that it computes correctly
        self.path = path  # in words, for the log
        self.interrupt = c_int()  # while it is set, `forward` may end early with InterruptedError

    def hold_states(self, states: Tensor, layout: str) -> None:
        """For a model with recurrent layers. Each chunk of a step names a row of its own."""
        self.states, self.rewinds = states, False
        self.kv_format = f"{self._page_format}-{layout}x{states.shape[1]}"

    def copy_state(self, source: int, target: int) -> None:
        assert self.states is not None
        self.states[target] = self.states[source]

    @abstractmethod
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Float32 logits, one row for each that the chunks ask for, valid until the next call.

        In each layer all chunks write their KV before any reads, so a chunk may rely on pages
        that another fills in the same step. After MemoryError or torch.OutOfMemoryError, the same
        work may be tried again in smaller steps.
        """


class GeneralRunner(Runner):
    takes_embeddings = True

    def __init__(
        self, module: Any, kv: PagedKV, context: int, settings: EngineSettings, path: str
    ) -> None:
        super().__init__(kv, context, settings, path)
        self.module, self.adapted = module, bool(adapted_layers(module))

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        tokens: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        for chunk in chunks:
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            rows += range(len(tokens) - chunk.logits, len(tokens))
        index = partial(torch.tensor, dtype=torch.long, device=self.kv.stores[0].device)
        attend = partial(self._attend, self.kv.plan(chunks))
        places = index(positions)
        if grid := step_grid(chunks):
            places = grid.places.to(places.device)
        adapters = None
        if any(chunk.adapter for chunk in chunks):
            adapters = index([chunk.adapter for chunk in chunks for _ in chunk.tokens])
        with self._replacing(step_embeddings(chunks)):
            logits: Tensor = run_packed(
                self.module, index(tokens), places, index(rows), attend, adapters
            )
        return logits.float()

    def _replacing(self, embeddings: Embeddings | None) -> AbstractContextManager[Any]:
        if embeddings is None:
            return nullcontext()

        def replace(_: Any, __: Any, looked_up: Tensor) -> None:
            looked_up[0, embeddings.at] = embeddings.values.to(looked_up)

        hook: RemovableHandle = self.module.get_input_embeddings().register_forward_hook(replace)
        return hook

    def _attend(self, plan: Any, *arguments: Any) -> Tensor:
        if self.interrupt.value:
            raise InterruptedError
        return self.kv.attend(plan, *arguments)
