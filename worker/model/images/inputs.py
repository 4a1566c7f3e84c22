"""What a runner reads of a prompt with images, besides its tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from blockq.worker.scheduling.chunk import Chunk


class Embeddings(NamedTuple):
    """They take the place of those that some tokens would look up."""

    at: list[int]  # rising: positions in a prompt, or rows of a step
    values: Tensor  # [len(at), hidden size], in float32 on the CPU


class Grid(NamedTuple):
    """For RoPE in three dimensions, in which an image is only as long as its longer side."""

    places: Tensor  # [3, tokens]: time, row and column. For text, all three are the same
    axes: Tensor  # which of the three each frequency turns by


@dataclass(frozen=True, slots=True, eq=False)
class ImageInputs:
    """Of a whole sequence, so that it suits any chunk of it."""

    images: Sequence[Embeddings]
    grid: Grid | None  # of the prompt; the tokens after it count on from its last

    def places(self, start: int, end: int) -> Tensor:
        assert self.grid
        known = self.grid.places
        length = known.shape[1]
        later = torch.arange(max(start, length), max(end, length))
        later += known.max() + 1 - length
        return torch.cat([known[:, start:end], later.expand(3, -1)], dim=1)


def step_embeddings(chunks: Sequence[Chunk]) -> Embeddings | None:
    rows: list[int] = []
    values, row = [], 0
    for chunk in chunks:
        start, end = chunk.start, chunk.start + len(chunk.tokens)
        for image in chunk.image_inputs.images if chunk.image_inputs else ():
            if inside := range(bisect_left(image.at, start), bisect_left(image.at, end)):
                rows += (image.at[place] + row - start for place in inside)
                values.append(image.values[inside.start : inside.stop])
        row += end - start
    return Embeddings(rows, torch.cat(values)) if rows else None


def step_grid(chunks: Sequence[Chunk]) -> Grid | None:
    """None if each token's place is its position."""
    grid = next((chunk.image_inputs.grid for chunk in chunks if chunk.image_inputs), None)
    if grid is None:
        return None
    places = []
    for chunk in chunks:
        span = chunk.start, chunk.start + len(chunk.tokens)
        own = (
            chunk.image_inputs.places(*span)
            if chunk.image_inputs
            else torch.arange(*span).expand(3, -1)
        )
        places.append(own)
    return Grid(torch.cat(places, dim=1), grid.axes)
