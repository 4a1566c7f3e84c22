"""The time below which no engine can finish a workload on this CPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from transformers import AutoModelForCausalLM

from blockq.bench.workloads import BenchRequest, unshared
from blockq.worker.engine.local import speculation
from blockq.worker.kernels import peak

if TYPE_CHECKING:  # it imports redis, which the GPU benchmark runs without
    from blockq.bench.timing import Run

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

    def least_flops(self, rows: Sequence[BenchRequest], outputs: Sequence[int]) -> float:
        """To give each row that many tokens.

        Shared prefixes count once, and the last layer and the head only for rows that sample.
        """
        flops = 0.0
        for row, span, tokens in zip(rows, unshared(rows), outputs, strict=True):
            last = len(row.tokens) - 1
            silent = range(span.start, last)
            flops += self._flops(silent) * (self.layers - 1) / self.layers
            flops += self._flops(range(last, last + tokens))
            flops += 2 * self.head_weights * tokens
        return flops

    def limit_seconds(self, run: "Run", peaks: Peaks, *, speculating: bool = False) -> float:
        """The arithmetic at its peak, or the longest output at one reading of the weights a step.

        A step gives a request one token, or with speculation as many as it has rows.
        """
        flops = self.least_flops(run.rows, [timing.tokens for timing in run.timings])
        step_tokens = speculation.MOST_ROWS if speculating else 1
        reading = max(
            row.at + math.ceil(timing.tokens / step_tokens) * self.step_seconds(peaks)
            for row, timing in zip(run.rows, run.timings, strict=True)
        )
        return max(flops / peaks.flops, reading)

    def _flops(self, positions: range) -> int:
        attended = sum(positions) + len(positions)
        attention = 4 * self.layers * self.attention_width * attended
        return 2 * self.layer_weights * len(positions) + attention
