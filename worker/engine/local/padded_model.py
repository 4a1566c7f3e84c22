"""Runs a stock transformers model on a padded batch, one position at a time."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blockq.worker.model.probe import probe_tokens
from blockq.worker.model.stock import private
from blockq.worker.model.stock.adapters import choosing

logger = logging.getLogger(__name__)

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_PROBE_LENGTHS = (19, 8)
_READ_ROWS = 128  # of logits, that exist at once


@dataclass(slots=True)
class PaddedBatch:
    """A batch in progress. Tokens are padded on the left, and an encoder's input on the right."""

    tokens: Tensor
    mask: Tensor
    adapters: Tensor | None = None  # of each row
    cache: Any = None
    encoded: Tensor | None = None
    encoded_mask: Tensor | None = None

    @property
    def width(self) -> int:
        """The tokens of each row that have KV."""
        return self.tokens.shape[1] + (0 if self.encoded is None else self.encoded.shape[1])


class PaddedModel:
    def __init__(self, module: Any, *, exact: bool) -> None:
        """`exact` tells that the module computes in float32, so that the probe can be strict."""
        self._module = module
        self._has_encoder = bool(module.config.is_encoder_decoder)
        self._parameters = inspect.signature(module.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), None)
        self._tolerance = 1e-3 if exact else 0.2
        self._masks_cache = True  # state-space models take a mask of the new tokens only
        self.batches = self._works(len(_PROBE_LENGTHS))
        if not self.batches:
            logger.warning("padding changes this model's output, so sequences run one at a time")
            if not self._works(1):
                logger.warning("its cache does too, so each step computes the whole sequence")
                self._cache_name = None

    def start(
        self, heads: list[list[int]], prompts: list[list[int]], adapters: Sequence[int] = ()
    ) -> tuple[PaddedBatch, Tensor]:
        """The logits after each of `heads`. Only an encoder reads `prompts`."""
        batch = PaddedBatch(*self._pad(heads, left=True), self._chosen(adapters))
        if self._has_encoder:
            tokens, batch.encoded_mask = self._pad(prompts, left=False)
            encoder = self._module.get_encoder()
            with choosing(batch.adapters):
                batch.encoded = encoder(input_ids=tokens, attention_mask=batch.encoded_mask)[0]
        return batch, self._forward(batch)

    def advance(self, batch: PaddedBatch, sources: list[int], tokens: list[int]) -> Tensor:
        """Row i becomes the old row `sources[i]`, followed by `tokens[i]`."""
        device = batch.tokens.device
        if sources != list(range(len(batch.tokens))):
            index = torch.tensor(sources, device=device)
            batch.tokens, batch.mask = batch.tokens[index], batch.mask[index]
            if batch.adapters is not None:
                batch.adapters = batch.adapters[index]
            if batch.encoded is not None and batch.encoded_mask is not None:
                batch.encoded, batch.encoded_mask = batch.encoded[index], batch.encoded_mask[index]
            if batch.cache is not None:
                batch.cache.reorder_cache(index)
        column = torch.tensor(tokens, device=device)[:, None]
        batch.tokens = torch.cat([batch.tokens, column], dim=1)
        batch.mask = torch.cat([batch.mask, torch.ones_like(column)], dim=1)
        return self._forward(batch)

    def read(self, tokens: list[int], adapter: int) -> Iterator[Tensor]:
        """The logits after each of `tokens`, a few rows at a time.

        Models scale or cap what their head gives, each in its own way. So the head's input is
        caught in one pass, and put back in pieces during passes over a single token.
        """
        ids = torch.tensor([tokens], device=self._module.device)
        caught: list[Tensor] = []

        def catch(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            caught.append(inputs[0])
            return inputs[0][:, :_READ_ROWS]

        head, chosen = self._module.get_output_embeddings(), self._chosen([adapter])
        with head.register_forward_pre_hook(catch), choosing(chosen):
            logits = self._module(input_ids=ids, use_cache=False).logits
        yield logits[0].float()
        for rows in caught[0].split(_READ_ROWS, dim=1)[1:]:
            with head.register_forward_pre_hook(lambda *_, rows=rows: rows), choosing(chosen):
                logits = self._module(input_ids=ids[:, :1], use_cache=False).logits
            yield logits[0].float()

    def _chosen(self, adapters: Sequence[int]) -> Tensor | None:
        return torch.tensor(adapters, device=self._module.device) if any(adapters) else None

    def _pad(self, lists: list[list[int]], *, left: bool) -> tuple[Tensor, Tensor]:
        width = max(map(len, lists))
        tokens, mask = torch.zeros((2, len(lists), width), dtype=torch.long)
        for row, ids in enumerate(lists):
            used = slice(width - len(ids), width) if left else slice(len(ids))
            tokens[row, used], mask[row, used] = torch.tensor(ids), 1
        return tokens.to(self._module.device), mask.to(self._module.device)

    def _forward(self, batch: PaddedBatch) -> Tensor:
        new = slice(None) if batch.cache is None else slice(-1, None)
        inputs: dict[str, Any] = {"use_cache": self._cache_name is not None}
        if self._cache_name:
            inputs[self._cache_name] = batch.cache
        if batch.encoded is not None:
            inputs["encoder_outputs"] = private.encoder_outputs(batch.encoded)
            inputs["attention_mask"] = batch.encoded_mask
            inputs["decoder_input_ids"] = batch.tokens[:, new]
        else:
            inputs["input_ids"] = batch.tokens[:, new]
            inputs["attention_mask"] = batch.mask if self._masks_cache else batch.mask[:, new]
            if "position_ids" in self._parameters:
                inputs["position_ids"] = (batch.mask.cumsum(dim=1) - 1).clamp(min=0)[:, new]
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = 1
        with choosing(batch.adapters):
            output = self._module(**inputs)
        if self._cache_name:
            batch.cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
        logits: Tensor = output.logits[:, -1].float()
        return logits

    def _works(self, count: int) -> bool:
        for masks_cache in (True, False):
            self._masks_cache = masks_cache
            if self._probe(count):
                return True
        return False

    @torch.inference_mode()
    def _probe(self, count: int) -> bool:
        """Whether `count` rows, padded, cached and reordered, get the logits of each row alone."""
        samples = probe_tokens(self._module.config).tolist()
        prompts = [samples[row][: _PROBE_LENGTHS[row]] for row in range(count)]
        heads, last = [prompts[0][:1]] * count if self._has_encoder else prompts, samples[0][-1]
        order = list(reversed(range(count)))
        try:
            batch, _ = self.start(heads, prompts)
            together = self.advance(batch, order, [last] * count)
            alone = torch.cat(
                [self.start([[*heads[row], last]], [prompts[row]])[1] for row in order]
            )
        except Exception as error:  # a model may refuse a mask or a cache in any way
            logger.debug("the probe of %d rows failed: %r", count, error)
            return False
        # A shift of a whole row changes no probability.
        together, alone = (each - each.mean(dim=1, keepdim=True) for each in (together, alone))
        error_size = (together - alone).norm(dim=1) / alone.norm(dim=1)
        logger.debug("the probe of %d rows is off by %.2g", count, error_size.max())
        return bool(error_size.max() < self._tolerance)
