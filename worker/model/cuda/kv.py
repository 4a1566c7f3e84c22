"""KV pages for the Triton kernels, and attention over them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blockq.worker.kernels.cuda import layers
from blockq.worker.kernels.cuda.attention import (
    LARGEST_HEAD,
    AttentionWork,
    PagedAttention,
    agree_on_tiling,
)
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.cuda.layout import Sections, StepColumns, StepSize, lay_out, spans
from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.kv import PAGE_SIZE, LayerShape, PagedKV
from blockq.worker.scheduling.chunk import Chunk

Plan = Sections[Tensor]  # views of one int32 tensor on the device


def send(numbers: Any, buffer: Tensor) -> None:
    """Copies an array to the start of `buffer`, without waiting for the device's earlier work."""
    host = torch.as_tensor(numbers, dtype=buffer.dtype)
    # Torch reuses pinned memory only once its copy is done, so the host may run ahead.
    buffer[: len(host)].copy_(host.pin_memory() if buffer.is_cuda else host, non_blocking=True)


class TritonKV(PagedKV):
    def __init__(
        self,
        shapes: Sequence[LayerShape],
        page_count: int,
        dtype: torch.dtype,
        device: torch.device,
        fp8: bool = False,  # for K and V, with no scale
    ) -> None:
        if not all(own.key_size == own.value_size <= LARGEST_HEAD for own in shapes):
            raise CannotPack(f"its keys and values differ in size, or are past {LARGEST_HEAD}")
        self.dtype = dtype
        # FP8 pages move as bytes, since torch has few operations for that type.
        stored, typed = (torch.uint8, torch.float8_e4m3fn) if fp8 else (dtype, dtype)
        self._memories, pairs, attentions = [], {}, {}
        for shape, count in Counter(shapes).items():  # layers of one shape lie together
            size = (2 * count, page_count, PAGE_SIZE, shape.kv_heads, shape.key_size)
            self._memories.append(torch.empty(size, dtype=stored, device=device))
            pairs[shape] = iter(self._memories[-1].view(typed).split(2))
            attentions[shape] = PagedAttention(shape.heads, *size[3:], dtype, device)
        super().__init__([memory.transpose(0, 1) for memory in self._memories], "triton1")
        self.layers = [list(next(pairs[shape])) for shape in shapes]  # K and V of each
        self._attentions = [attentions[shape] for shape in shapes]
        self.tiling = agree_on_tiling(self._attentions)
        self.states = torch.empty(0, 0)  # of recurrent layers, a row for each sequence
        self._copies: list[int] = []

    def copy_page(self, source: int, target: int) -> None:
        """Waits for `settle`, so that all copies of a step take one launch."""
        self._copies += source, target

    def settle(self) -> None:
        if self._copies:
            pairs = torch.empty(len(self._copies), dtype=torch.int32, device=self.device)
            send(self._copies, pairs)
            self.copy_pages(pairs)
            self._copies = []

    def copy_pages(self, pairs: Tensor) -> None:
        for memory in self._memories:
            layers.copy_pages(memory, pairs)

    def read_pages(self, pages: Sequence[int]) -> Tensor:
        self.settle()
        return super().read_pages(pages)

    def write_pages(self, pages: Sequence[int], content: Tensor) -> None:
        self.settle()
        super().write_pages(pages, content)

    def plan(self, chunks: Sequence[Chunk]) -> Plan:
        step = StepColumns(chunks)
        numbers = lay_out(step, step.room, self.tiling)
        buffer = torch.empty(len(numbers), dtype=torch.int32, device=self.device)
        send(numbers, buffer)
        return self.plan_in(buffer, step.room)

    def plan_in(self, buffer: Tensor, room: StepSize) -> Plan:
        return Sections(*(buffer[span] for span in spans(room, self.tiling)))

    def attend(
        self,
        plan: Plan,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
    ) -> Tensor:
        query, key, value = (
            (part if part.stride(2) == 1 else part.contiguous()).to(self.dtype)
            for part in (query, key, value)
        )
        keys, values = self.layers[layer]
        layers.write(key, value, keys, values, plan.slots)
        output = self.attend_written(plan, layer, query, options)
        # A stock model may mix its tokens, as experts do, so padding must not hold NaN.
        return output.masked_fill_(plan.slots[:, None, None] < 0, 0)

    def attend_written(
        self, plan: Plan, layer: int, query: Tensor, options: AttentionOptions
    ) -> Tensor:
        """The rows of padding are left unwritten."""
        kv, work = self.layers[layer], AttentionWork(*plan[-len(AttentionWork._fields) :])
        output = torch.empty(query.shape, dtype=query.dtype, device=query.device)
        self._attentions[layer].prefill(query, kv, work, options, output)
        self._attentions[layer].decode(query, kv, work, options, output)
        return output
