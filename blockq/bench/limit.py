"""The time below which no engine can finish a workload on this CPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import AutoModelForCausalLM

from blockq.bench.workloads import BenchRequest, unshared
from blockq.worker.engine.local import speculation
from blockq.worker.kernels import peak

_FULL = {"full_attention"}


@dataclass(frozen=True)
class Peaks:
    flops: float  # a second, in registers
    bytes: float  # a second, from main memory

    @classmethod
    def measure(cls, dtype: str, threads: int) -> Self | None:
        """None without the C kernels."""
        flops, read = peak.arithmetic_rate(dtype, threads), peak.read_rate(threads)
        return cls(flops, read) if flops and read else None

    @classmethod
    def best(cls, tries: Sequence[Self]) -> Self:
        """One that was disturbed would give a limit that is none."""
        return cls(max(each.flops for each in tries), max(each.bytes for each in tries))


@dataclass(frozen=True)
class ModelSize:
    layers: int
    layer_weights: int  # in the matrices of all layers
    head_weights: int
    attention_width: int

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """None unless every token meets every weight and every earlier token."""
        stated = config.to_dict()
        sparse = any(value and "expert" in name for name, value in stated.items())
        partial = stated.get("sliding_window") or set(stated.get("layer_types") or ()) - _FULL
        heads = getattr(config, "num_attention_heads", None)
        if config.is_encoder_decoder or sparse or partial or not heads:
            return None
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        head = model.get_output_embeddings()
        layer_weights = sum(
            weight.numel()
            for module in model.modules()
            if module is not head and not isinstance(module, torch.nn.Embedding)
            for weight in module.parameters(recurse=False)
            if weight.dim() == 2
        )
        width = heads * (stated.get("head_dim") or config.hidden_size // heads)
        return cls(config.num_hidden_layers, layer_weights, head.weight.numel(), width)

    def step_seconds(self, peaks: Peaks) -> float:
        """To read the weights once, in 16 bits."""
        return 2 * (self.layer_weights + self.head_weights) / peaks.bytes

    def least_flops(self, rows: Sequence[BenchRequest], needs: Sequence[Sequence[float]]) -> float:
        """Shared prefixes count once, and the last layer only where logits are needed."""
        flops = 0.0
        for row, span, need in zip(rows, unshared(rows), needs, strict=True):
            last = len(row.tokens) - 1
            flops += self._flops(range(span.start, last), self.layers - 1)
            for at, share in enumerate(need, last):
                flops += self._flops(range(at, at + 1), self.layers if share else self.layers - 1)
                flops += 2 * self.head_weights * share
        return flops

    def limit_seconds(
        self,
        rows: Sequence[BenchRequest],
        needs: Sequence[Sequence[float]],
        peaks: Peaks,
        *,
        speculating: bool = False,
    ) -> float:
        """The arithmetic at its peak, or the longest output at one reading of the weights a step.

        A step gives a request one free token, or with speculation as many as it has rows. Labels
        are known beforehand, so one step can do for them.
        """
        step_tokens = speculation.MOST_ROWS if speculating else 1
        reading = 0.0
        for row, need in zip(rows, needs, strict=True):
            choices = 1 if "labels" in row.extra else sum(share > 0 for share in need)
            steps = math.ceil(choices / step_tokens)
            reading = max(reading, row.at + steps * self.step_seconds(peaks))
        return max(self.least_flops(rows, needs) / peaks.flops, reading)

    def _flops(self, positions: range, layers: int) -> float:
        attended = sum(positions) + len(positions)
        products = 2 * self.layer_weights / self.layers * len(positions)
        return layers * (products + 4 * self.attention_width * attended)
