"""What runs a model that pools, and the way that works for any: plain transformers."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from blockq.worker.model.pooling.heads import pool
from blockq.worker.model.pooling.load import PoolingModel

_MOST_PADDING = 0.25  # of a batch


class Text(NamedTuple):
    ids: list[int]
    types: list[int]  # which text of a pair each token belongs to, as the model counts
    skip: int = 0  # tokens of a prompt that the pooling leaves out


class PoolingRunner(Protocol):
    path: str  # in words
    step_tokens: int  # a good number for one call
    lanes: int  # calls that should run at the same time, each on its share of the threads

    def run(self, texts: Sequence[Text]) -> Tensor:
        """For each text, its pooled state or its logits, in float32."""


class GeneralRunner:
    """Pads texts of about the same length into one batch. Without `pads`, each runs alone."""

    lanes = 1

    def __init__(self, model: PoolingModel, module: Any, pads: bool) -> None:
        self._module, self._model, self._pads = module, model, pads
        self.path = "general, padded" if pads else "general, one text at a time"
        self.step_tokens = 2048 if module.device.type == "cpu" else 16_384

    def run(self, texts: Sequence[Text]) -> Tensor:
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index].ids))
        batches: list[list[Text]] = []
        for text in (texts[index] for index in order):
            longest = len(batches[-1][0].ids) if batches else 0
            if self._pads and 0 < (1 - _MOST_PADDING) * longest <= len(text.ids):
                batches[-1].append(text)
            else:
                batches.append([text])
        return torch.cat(list(map(self._batch, batches)))[torch.tensor(order).argsort()]

    @torch.no_grad()
    def _batch(self, texts: Sequence[Text]) -> Tensor:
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
        if self._model.has_head:
            logits: Tensor = output.logits.float()
            if self._model.setup.answers:  # a language model has logits after each token
                return logits[torch.arange(len(texts)), mask.sum(1) - 1]
            return logits
        counts, skips = [len(text.ids) for text in texts], [text.skip for text in texts]
        return pool(output.last_hidden_state[mask.bool()], counts, skips, self._model.setup.modes)
