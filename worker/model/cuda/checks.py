"""Start-up comparisons of the kernels and the graphs with what they stand in for."""

import random
from collections.abc import Container, Sequence

import torch
from torch import Tensor

from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.cuda.graphs import Graphs
from blockq.worker.model.cuda.kv import TritonKV
from blockq.worker.model.cuda.layout import StepColumns, StepSize
from blockq.worker.model.cuda.runner import CudaRunner
from blockq.worker.model.fallback import compare
from blockq.worker.model.kv import PAGE_SIZE, LayerShape, TorchKV
from blockq.worker.scheduling.chunk import Chunk

_ATTENTION_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Padding changes the matrix products' kernels, and so the rounding. A wrong graph is off by 100%.
_GRAPH_TOLERANCE = 0.25
_DECODES = 24  # in the step that checks a graph


def check_attention(
    shape: LayerShape,
    options: AttentionOptions,
    dtype: torch.dtype,
    device: torch.device,
    spans: Sequence[tuple[int, ...]],
    fp8: bool = False,
    seed: int = 0,
) -> None:
    """One step over shuffled pages.

    Each span is a sequence's cached tokens and its new ones. A third number says how many pages
    it shares with the span before it. They reach it as they do in the engine, the last by a copy.
    """
    needs = [-(-(cached + new) // PAGE_SIZE) for cached, new, *_ in spans]
    page_count = sum(needs) + 3
    free = random.Random(seed).sample(range(page_count), page_count)
    tables = [[free.pop() for _ in range(need)] for need in needs]
    generator = torch.Generator().manual_seed(seed)
    tested = TritonKV([shape], page_count, dtype, device, fp8)
    trusted = TorchKV([shape], page_count, dtype, device)
    kept = tested.layers[0][0].dtype

    def noise(tokens: int, heads: int) -> Tensor:
        values = torch.randn(tokens, heads, shape.key_size, generator=generator)
        return values.to(kept).to(device, dtype)  # so that storing it rounds nothing

    for store, copy in zip(trusted.stores, tested.layers[0], strict=True):
        store.fill_(torch.nan)  # so that reading an unwritten slot shows
        for (cached, *_), pages in zip(spans, tables, strict=True):
            slots = [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(cached)]
            store.flatten(0, 1)[slots] = noise(cached, shape.kv_heads)
        copy.copy_(store)
    for (_, _, *shared), before, pages in zip(spans[1:], tables, tables[1:], strict=False):
        for count in shared:
            pages[: count - 1] = before[: count - 1]
            for kv in (tested, trusted):
                kv.copy_page(before[count - 1], pages[count - 1])
    tested.settle()

    chunks = [
        Chunk([0] * new, cached, pages, 0)
        for (cached, new, *_), pages in zip(spans, tables, strict=True)
    ]
    chunks.sort(key=lambda chunk: len(chunk.tokens) == 1)  # the order of the kernels' tokens
    count = sum(len(chunk.tokens) for chunk in chunks)
    # Sharp attention, in which one wrong key matters.
    query = 2 * noise(count, shape.heads)
    key, value = noise(2 * count, shape.kv_heads).chunk(2)
    actual = tested.attend(tested.plan(chunks), 0, query, key, value, options)
    expected = trusted.attend(trusted.plan(chunks), 0, query, key, value, options)
    compare("its attention kernel", actual, expected, _ATTENTION_TOLERANCE[dtype])


def check_graphs(
    runner: CudaRunner, graphs: Graphs, vocabulary: int, sizes: Container[int]
) -> None:
    """Those graphs, as padded as they get, against the same steps with no graph."""
    for smaller, room in zip([0, *graphs.sizes], graphs.rooms, strict=False):
        if room.tokens not in sizes:
            continue
        # Each chunk has a state of its own, or they would race.
        states = runner.kv.states[: room.sequences]
        chunks = _mixed_step(
            StepSize(smaller + 1, len(states) or room.sequences), runner, vocabulary
        )
        for number, chunk in enumerate(chunks):
            chunk.state, chunk.adapter = number, number % 2 * runner.adapted
        step = StepColumns(chunks)
        if graph := graphs.load(step):
            states.zero_()
            graph[1]()
            states.zero_()
            actual = runner.model.head(graphs.output[: step.rows]).float()
            body = runner.model.body(runner.kv, runner.kv.plan(chunks))
            expected = runner.model.head(body[: step.rows]).float()
            actual, expected = (rows - rows.mean(1, keepdim=True) for rows in (actual, expected))
            compare(f"the graph for {room.tokens} tokens", actual, expected, _GRAPH_TOLERANCE)


def _mixed_step(room: StepSize, runner: CudaRunner, vocabulary: int) -> list[Chunk]:
    """Successive chunks of as few sequences as the context allows; the last ones decode."""
    draw = random.Random(room.tokens)
    free = list(range(min(runner.page_count, room.tokens)))
    longest = min(runner.context // PAGE_SIZE, len(free)) * PAGE_SIZE
    left, chunks = min(room.tokens, len(free) // (longest // PAGE_SIZE) * longest), list[Chunk]()
    while left and len(chunks) < room.sequences:
        length = min(left, longest)
        pages = [free.pop() for _ in range(-(-length // PAGE_SIZE))]
        tokens = draw.choices(range(vocabulary // 8, vocabulary // 2), k=length)
        left -= length
        decodes = 0 if left else min(length - 1, room.sequences - len(chunks) - 1, _DECODES)
        chunks.append(Chunk(tokens[: length - decodes], 0, pages, 1))
        chunks += [Chunk([tokens[at]], at, pages, 1) for at in range(length - decodes, length)]
    return chunks
