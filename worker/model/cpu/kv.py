"""KV pages in the layout of the C kernels, and attention through them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from blockq.worker.kernels import abi
from blockq.worker.kernels.cpu import Kernels, StepArrays
from blockq.worker.kernels.matrix import address
from blockq.worker.kernels.memory import allocate, round_up
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.kv import LayerShape, PagedKV
from blockq.worker.scheduling.chunk import Chunk

_SYSTEM_PAGE = 4096


def layer_values(shape: LayerShape) -> int:
    sizes = (round_up(size, abi.HEAD_ALIGN) for size in (shape.key_size, shape.value_size))
    return shape.kv_heads * abi.PAGE * sum(sizes)


class CpuKV(PagedKV):
    """A page holds all layers in one piece, so only the pages that were used take memory."""

    def __init__(self, kernels: Kernels, shapes: Sequence[LayerShape], page_count: int) -> None:
        self._kernels = kernels
        self._shapes = shapes
        self._page_bytes = self.page_bytes(kernels, shapes)
        widths = [layer_values(shape) for shape in shapes]
        pages = allocate(page_count, self._page_bytes).view(kernels.operand)[:, : sum(widths)]
        self._layers = pages.split(widths, 1)
        super().__init__([pages], "cpu1")

    @staticmethod
    def page_bytes(kernels: Kernels, shapes: Sequence[LayerShape]) -> int:
        """An odd number of system pages, or a layer's pages would share a few sets of the cache."""
        size = sum(map(layer_values, shapes)) * kernels.operand.itemsize
        return size if size % (2 * _SYSTEM_PAGE) else size + _SYSTEM_PAGE

    def describe(self, layer: int, options: AttentionOptions) -> abi.AttentionStruct:
        """Any sinks must be contiguous float32, and outlive the result."""
        shape = self._shapes[layer]
        return abi.AttentionStruct(
            kv=self._layers[layer].data_ptr(),
            sinks=address(options.sinks),
            page_bytes=self._page_bytes,
            page_count=self.page_count,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            key_size=shape.key_size,
            value_size=shape.value_size,
            window=options.window or 0,
            scale=options.scale,
            softcap=options.softcap or 0,
        )

    def plan(self, chunks: Sequence[Chunk]) -> StepArrays:
        return StepArrays(chunks)

    def attend(
        self,
        plan: StepArrays,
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
