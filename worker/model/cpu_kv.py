"""KV pages in the layout of the C kernels, and attention through them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from blockq.worker.kernels import abi
from blockq.worker.kernels.cpu import Kernels, Step
from blockq.worker.kernels.matrix import address
from blockq.worker.kernels.memory import allocate, round_up
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.kv import LayerShape, PagedKV
from blockq.worker.scheduling.chunk import Chunk


def _head_values(shape: LayerShape) -> int:
    return abi.PAGE * sum(round_up(n, abi.HEAD_ALIGN) for n in (shape.key_size, shape.value_size))


class CpuKV(PagedKV):
    """Each KV head has its pages side by side, so a sequence is mostly read in one stream."""

    def __init__(self, kernels: Kernels, shapes: Sequence[LayerShape], page_count: int) -> None:
        self._kernels = kernels
        self._shapes = shapes
        self._layers = [
            allocate(shape.kv_heads, page_count, _head_values(shape), dtype=kernels.operand)
            for shape in shapes
        ]
        super().__init__([layer.transpose(0, 1) for layer in self._layers], "cpu1", abi.PAGE)

    @staticmethod
    def page_bytes(kernels: Kernels, shapes: Sequence[LayerShape]) -> int:
        values = sum(shape.kv_heads * _head_values(shape) for shape in shapes)
        return values * kernels.operand.itemsize

    def describe(self, layer: int, options: AttentionOptions) -> abi.Attention:
        """Any sinks must be contiguous float32, and outlive the result."""
        shape = self._shapes[layer]
        return abi.Attention(
            kv=self._layers[layer].data_ptr(),
            sinks=address(options.sinks),
            page_count=self.page_count,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            key_size=shape.key_size,
            value_size=shape.value_size,
            window=options.window or 0,
            scale=options.scale,
            softcap=options.softcap or 0,
        )

    def plan(self, chunks: Sequence[Chunk]) -> Step:
        return Step(chunks)

    def attend(
        self,
        plan: Step,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
    ) -> Tensor:
        if options.sinks is not None:
            options = replace(options, sinks=options.sinks.float().contiguous())
        inputs = [tensor.float().contiguous() for tensor in (query, key, value)]
        out = torch.empty(*query.shape[:2], value.shape[2], dtype=self._kernels.operand)
        addresses = map(address, (*inputs, out))
        self._kernels.run("paged_attention", self.describe(layer, options), plan.struct, *addresses)
        return out.to(query.dtype)
