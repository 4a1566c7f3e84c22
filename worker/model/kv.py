"""KV memory in pages, and attention over it: the part of a runner that differs by device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from blockq.worker.kernels import abi, reference
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.scheduling.chunk import Chunk
from blockq.worker.scheduling.windows import WindowTiling

PAGE_SIZE = abi.PAGE


@dataclass(frozen=True, slots=True)
class LayerShape:
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None = field(default=None, compare=False)


class PagedKV(ABC):
    """A back end. Its `stores` are tensors, or views, with one page per index of dimension 0."""

    window_tiling: WindowTiling | None = None  # if window layers can free their part of a page

    def __init__(self, stores: Sequence[Tensor], layout: str) -> None:
        self.stores = stores
        self.device = stores[0].device
        self.page_count = len(stores[0])
        self._widths = [store[0].numel() for store in stores]
        dtype = str(stores[0].dtype).removeprefix("torch.")
        self.format = f"{layout}-{dtype}-{PAGE_SIZE}x{sum(self._widths)}"

    @abstractmethod
    def plan(self, chunks: Sequence[Chunk]) -> Any:
        """What `attend` needs to know of a step, built once for all layers."""

    @abstractmethod
    def attend(
        self,
        plan: Any,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
    ) -> Tensor:
        """Writes the step's KV, then attends. All are [tokens, heads, head size], maybe strided."""

    def copy_page(self, source: int, target: int) -> None:
        for store in self.stores:
            store[target] = store[source]

    def read_pages(self, pages: Sequence[int]) -> Tensor:
        return torch.cat([store[list(pages)].flatten(1) for store in self.stores], 1).cpu()

    def write_pages(self, pages: Sequence[int], content: Tensor) -> None:
        parts = content.to(self.device).split(self._widths, 1)
        for store, part in zip(self.stores, parts, strict=True):
            store[list(pages)] = part.unflatten(1, store.shape[1:])


@dataclass(frozen=True, slots=True)
class _TorchPlan:
    written: Tensor  # the slot of each token of the step
    counts: list[int]
    slots: list[Tensor]  # for each chunk, the slots of its whole sequence


class TorchKV(PagedKV):
    """Gathers each sequence's pages and attends in plain torch: any device, any shape."""

    def __init__(
        self,
        shapes: Sequence[LayerShape],
        page_count: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        stores = [
            torch.empty(page_count, PAGE_SIZE, shape.kv_heads, size, dtype=dtype, device=device)
            for shape in shapes
            for size in (shape.key_size, shape.value_size)
        ]
        super().__init__(stores, "torch1")

    @staticmethod
    def page_bytes(shapes: Sequence[LayerShape], dtype: torch.dtype) -> int:
        values = sum(shape.kv_heads * (shape.key_size + shape.value_size) for shape in shapes)
        return values * PAGE_SIZE * dtype.itemsize

    def plan(self, chunks: Sequence[Chunk]) -> _TorchPlan:
        offsets = torch.arange(PAGE_SIZE, device=self.device)
        slots = []
        for chunk in chunks:
            firsts = torch.tensor(chunk.pages, device=self.device)[:, None] * PAGE_SIZE
            slots.append((firsts + offsets).flatten()[: chunk.start + len(chunk.tokens)])
        written = torch.cat([own[chunk.start :] for own, chunk in zip(slots, chunks, strict=True)])
        return _TorchPlan(written, [len(chunk.tokens) for chunk in chunks], slots)

    def attend(
        self,
        plan: _TorchPlan,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
    ) -> Tensor:
        keys, values = (store.flatten(0, 1) for store in self.stores[2 * layer : 2 * layer + 2])
        # A hidden value is still multiplied, by a weight of zero, so its NaN would reach earlier
        # tokens, which others may share. In the key, it reaches only those who see this token.
        key, value = key + (0 * value).sum(2, keepdim=True), value.nan_to_num(0, 0, 0)
        keys.index_copy_(0, plan.written, key.to(keys.dtype))
        values.index_copy_(0, plan.written, value.to(values.dtype))
        outputs = [
            reference.attention(
                own, keys.index_select(0, slots), values.index_select(0, slots), options
            )
            for own, slots in zip(query.split(plan.counts), plan.slots, strict=True)
        ]
        return torch.cat(outputs)
