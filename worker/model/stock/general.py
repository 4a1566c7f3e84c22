"""The general paths, on which transformers' own model computes a step."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.reference import pool
from blockq.worker.model.images.inputs import Embeddings, step_embeddings, step_grid
from blockq.worker.model.kv import PagedKV
from blockq.worker.model.runner import Runner, TokenizedText
from blockq.worker.model.source.sentence_transformers.modules import Setup
from blockq.worker.model.stock.adapters import adapted_layers
from blockq.worker.model.stock.packing import run_packed
from blockq.worker.model.stock.recurrent import RecurrentLayers
from blockq.worker.scheduling.chunk import Chunk

_MOST_PADDING = 0.25  # of a batch


class GeneralRunner(Runner):
    takes_embeddings = True

    def __init__(
        self,
        module: Any,
        kv: PagedKV,
        context: int,
        settings: EngineSettings,
        path: str,
        recurrent: RecurrentLayers | None = None,
        state_count: int = 0,
    ) -> None:
        super().__init__(kv, context, settings, path)
        self.module, self.adapted = module, bool(adapted_layers(module))
        self._recurrent = recurrent
        if recurrent:
            self.allocate_states(state_count, recurrent.floats, "stock1")

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        tokens: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        for chunk in chunks:
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            rows += range(len(tokens) - chunk.logits, len(tokens))
        index = partial(torch.tensor, dtype=torch.long, device=self.kv.device)
        attend = partial(self._attend, self.kv.plan(chunks))
        places = index(positions)
        if grid := step_grid(chunks):
            places = grid.places.to(places.device)
        adapters = None
        if any(chunk.adapter for chunk in chunks):
            adapters = index([chunk.adapter for chunk in chunks for _ in chunk.tokens])
        with self._with_states(chunks), self._replacing(step_embeddings(chunks)):
            logits: Tensor = run_packed(
                self.module, index(tokens), places, index(rows), attend, adapters
            )
        return logits.float()

    def _with_states(self, chunks: Sequence[Chunk]) -> AbstractContextManager[None]:
        if self._recurrent is None or self.states is None:
            return nullcontext()
        return self._recurrent.packed(chunks, self.states)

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


class GeneralEncoder:
    """Pads texts of about the same length into one batch. Without `pads`, each runs alone."""

    lanes = 1

    def __init__(self, module: Any, setup: Setup, pads: bool) -> None:
        self._module, self._setup, self._pads = module, setup, pads
        self.path = "general, padded" if pads else "general, one text at a time"
        self.step_tokens = 2048 if module.device.type == "cpu" else 16_384

    def run(self, texts: Sequence[TokenizedText]) -> Tensor:
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index].ids))
        batches: list[list[TokenizedText]] = []
        for text in (texts[index] for index in order):
            longest = len(batches[-1][0].ids) if batches else 0
            if self._pads and 0 < (1 - _MOST_PADDING) * longest <= len(text.ids):
                batches[-1].append(text)
            else:
                batches.append([text])
        return torch.cat(list(map(self._batch, batches)))[torch.tensor(order).argsort()]

    @torch.no_grad()
    def _batch(self, texts: Sequence[TokenizedText]) -> Tensor:
        module, width = self._module, len(texts[0].ids)

        def padded(rows: Sequence[list[int]], value: int) -> Tensor:
            rows = [row + [value] * (width - len(row)) for row in rows]
            return torch.tensor(rows, device=module.device)

        padding = getattr(module.config, "pad_token_id", None) or 0
        mask = padded([[1] * len(text.ids) for text in texts], 0)
        inputs = {
            "input_ids": padded([text.ids for text in texts], padding),
            "attention_mask": mask,
        }
        if any(any(text.types) for text in texts):
            inputs["token_type_ids"] = padded([text.types for text in texts], 0)
        output = module(**inputs)
        if self._setup.has_head:
            logits: Tensor = output.logits.float()
            if self._setup.answers:  # a language model has logits after each token
                return logits[torch.arange(len(texts)), mask.sum(1) - 1]
            return logits
        counts, skips = [len(text.ids) for text in texts], [text.skip for text in texts]
        return pool(output.last_hidden_state[mask.bool()], counts, skips, self._setup.modes)
