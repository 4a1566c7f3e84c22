"""A step as the integers that the kernels read, in one array, so that it takes one transfer.

Where each section lies depends only on the step's `StepSize`. So one graph serves all steps that
fit the same one. The host does this for every step, and therefore on whole columns, in NumPy.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import iadd
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from blockq.worker.kernels.cuda.attention import DECODE_FIELDS, TILE_FIELDS, AttentionTiling
from blockq.worker.kernels.cuda.delta import RUN_FIELDS
from blockq.worker.model.kv import PAGE_SIZE
from blockq.worker.scheduling.chunk import Chunk

Column = NDArray[Any]
Section = TypeVar("Section")

_ALIGNMENT = 4  # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes
_STRETCH = 64  # tokens: a context is cut at multiples of this
_LEAST_SHARED = 4  # pages; a shorter prefix costs less to read again than to merge


class StepSize(NamedTuple):
    tokens: int
    sequences: int  # chunks, and rows of logits


class Sections(NamedTuple, Generic[Section]):
    """The tokens of prefills come first, then those of decodes, then padding."""

    tokens: Section
    slots: Section  # negative in padding, which writes no KV
    adapters: Section  # of each token
    runs: Section  # the chunks, for recurrent layers
    rows: Section  # the tokens that need logits, in the order of the chunks
    # The rest is the attention kernel's `AttentionWork`.
    positions: Section
    prefills: Section
    shared: Section
    own: Section
    decodes: Section
    table: Section  # last, since its length alone changes from step to step


@lru_cache(256)
def spans(room: StepSize, tiling: AttentionTiling) -> Sections[slice]:
    tokens, sequences = room
    prefills = min(tokens // 2, sequences)

    def tiles(count: int) -> int:
        return 1 + TILE_FIELDS * count if count else 0

    lengths = Sections(
        tokens=tokens,
        slots=tokens,
        adapters=tokens,
        runs=RUN_FIELDS * sequences,
        rows=sequences,
        positions=tokens,
        prefills=tiles(prefills and prefills + tokens // tiling.prefill_tokens),
        shared=tiles(sequences + tiling.enough if min(sequences, tiling.sharers) > 1 else 0),
        own=tiles(sequences + tiling.enough),
        decodes=DECODE_FIELDS * sequences,
        table=0,
    )
    found, at = [], 0
    for length in lengths[:-1]:
        found.append(slice(at, at + length))
        at += length + -length % _ALIGNMENT
    found.append(slice(at, None))
    return Sections(*found)


class StepColumns:
    """The chunks of a step, read once. The decodes come first here, in their own order."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        tokens = [chunk.tokens for chunk in chunks]
        pages = [chunk.pages for chunk in chunks]
        counts = _column(list(map(len, tokens)))
        widths = _column(list(map(len, pages)))
        self.order = np.argsort(counts > 1, kind="stable")
        self.decodes = int(np.count_nonzero(counts == 1))
        self.logits = _column([chunk.logits for chunk in chunks])  # in the chunks' order
        self.counts = counts[self.order]
        self.starts = _column([chunk.start for chunk in chunks])[self.order]
        self.adapters = _column([chunk.adapter for chunk in chunks])[self.order]
        self.states = _column([chunk.state for chunk in chunks])[self.order]
        self.pages_at = (np.cumsum(widths) - widths)[self.order]
        self.tokens_at = (np.cumsum(counts) - counts)[self.order]
        self.tokens = _column(reduce(iadd, tokens, []))
        try:
            self.table = np.frombuffer(b"".join(pages), np.int32)  # type: ignore[arg-type]
        except TypeError:  # the scheduler gives arrays, and others give lists
            self.table = _column(reduce(iadd, pages, []))
        self.rows = int(self.logits.sum())
        self.room = StepSize(len(self.tokens), max(len(chunks), self.rows))


def lay_out(step: StepColumns, room: StepSize, tiling: AttentionTiling) -> Column:
    where = spans(room, tiling)
    numbers = np.zeros(where.table.start + len(step.table) + 1, np.int32)
    out = Sections(*(numbers[span] for span in where))
    out.table[:-1] = step.table
    decodes, prefills = slice(step.decodes), slice(step.decodes, None)

    counts = step.counts[prefills]
    bounds = np.cumsum(counts)
    prefilled = int(counts.sum())
    firsts = np.concatenate([prefilled + np.arange(step.decodes), bounds - counts])
    if prefilled:
        chunk, nth = _spread(step.counts)
        token, positions = firsts[chunk] + nth, step.starts[chunk] + nth
        given_at, pages_at = step.tokens_at[chunk] + nth, step.pages_at[chunk]
        out.adapters[token] = step.adapters[chunk]
    else:
        token, positions, given_at, pages_at = firsts, step.starts, step.tokens_at, step.pages_at
        out.adapters[token] = step.adapters
    runs = out.runs.reshape(-1, RUN_FIELDS)[: len(firsts)].T
    runs[0], runs[1], runs[2], runs[3] = firsts, step.counts, step.starts, step.states
    out.tokens[token] = step.tokens[given_at]
    out.positions[token] = positions
    pages = step.table[pages_at + positions // PAGE_SIZE]
    out.slots[token] = pages * PAGE_SIZE + positions % PAGE_SIZE
    out.slots[len(token) :] = -1

    ends = np.empty_like(firsts)
    ends[step.order] = firsts + step.counts
    chunk, nth = _spread(step.logits)
    out.rows[: step.rows] = (ends - step.logits)[chunk] + nth

    if prefilled:
        starts, pages_at = step.starts[prefills], step.pages_at[prefills]
        chunk, nth = _spread(-(-counts // tiling.prefill_tokens))
        at = nth * tiling.prefill_tokens
        taken = np.minimum(counts[chunk] - at, tiling.prefill_tokens)
        first, end = firsts[prefills][chunk] + at, starts[chunk] + at + taken
        _list_tiles(out.prefills, first, taken, pages_at[chunk], 0, end, 0)
    if step.decodes:
        given = firsts[decodes], step.starts[decodes], step.pages_at[decodes], step.table
        _lay_out_decodes(out, *given, tiling)
    return numbers


def _lay_out_decodes(
    out: Sections[Column],
    tokens: Column,
    positions: Column,
    pages_at: Column,
    table: Column,
    tiling: AttentionTiling,
) -> None:
    """Those with a common prefix read it together. Long stretches are cut, to fill the GPU."""
    count = len(tokens)
    begins, parts = np.zeros((2, count), np.int64)
    groups = _groups(positions, pages_at, table, tiling.sharers) if len(out.shared) else None
    if groups is not None:
        order, first, members, depths = groups
        tokens, positions, pages_at = tokens[order], positions[order], pages_at[order]
        lengths = depths * PAGE_SIZE
        cuts, tile, nth, begin, end = _cut(np.zeros_like(lengths), lengths, tiling.enough)
        _list_tiles(out.shared, first[tile], members[tile], pages_at[first][tile], begin, end, nth)
        sharing = slice(members.sum())
        begins[sharing], parts[sharing] = lengths.repeat(members), cuts.repeat(members)
    cuts, decode, nth, begin, end = _cut(begins, positions + 1, tiling.enough)
    _list_tiles(out.own, decode, 1, pages_at[decode], begin, end, parts[decode] + nth)
    parts += cuts
    fields = out.decodes.reshape(-1, DECODE_FIELDS)[:count].T
    fields[0], fields[1], fields[2] = tokens, np.cumsum(parts) - parts, parts


def _groups(
    positions: Column, pages_at: Column, table: Column, most: int
) -> tuple[Column, Column, Column, Column] | None:
    """Finds the decodes that share pages. Whoever holds a page also holds all before it.

    Returns an order in which those come first, and for each group of up to `most` its first place
    in that order, its size and the pages that it shares.
    """
    able = np.flatnonzero(positions >= _LEAST_SHARED * PAGE_SIZE)
    probed = np.sort(table[pages_at[able] + _LEAST_SHARED - 1])
    if not (probed[1:] == probed[:-1]).any():
        return None
    holders, starts, full = np.bincount(table), pages_at[able], positions[able] // PAGE_SIZE

    def depth(least: int) -> Column:
        """A binary search, in each row of pages, for how many have that many holders."""
        found = np.zeros_like(full)
        for bit in reversed(range(int(full.max()).bit_length())):
            tried = np.minimum(found + (1 << bit), full)
            found = np.where(holders[table[starts + tried - 1]] >= least, tried, found)
        return found

    # A long prefix that few share, or a shorter one that fills a tile: whichever saves more.
    deep, wide = depth(2), depth(most)
    few = np.minimum(holders[table[starts + np.maximum(deep, 1) - 1]], most)
    depths = np.where(deep * (1 - 1 / few) > wide * (1 - 1 / most), deep, wide)
    able, depths = able[depths >= _LEAST_SHARED], depths[depths >= _LEAST_SHARED]
    if not len(able):
        return None
    keys = table[pages_at[able] + depths - 1].astype(np.int64) << 32 | depths
    ranks = np.argsort(keys, kind="stable")
    _, firsts, sizes = np.unique(keys[ranks], return_index=True, return_counts=True)
    group, nth = _spread(-(-sizes // most))
    first, members = firsts[group] + nth * most, np.minimum(sizes[group] - nth * most, most)
    alone = np.ones(len(positions), np.bool_)
    alone[able] = False
    return (
        np.concatenate([able[ranks], np.flatnonzero(alone)]),
        first,
        members,
        depths[ranks][first],
    )


def _cut(begins: Column, ends: Column, enough: int) -> tuple[Column, ...]:
    """Cuts the stretches that are long beside the rest, which makes at most `enough` more.

    Returns how many pieces each gives, and for each piece its stretch, number, begin and end.
    """
    lengths = ends - begins
    longest = -(-int(lengths.sum()) // (enough * _STRETCH)) * _STRETCH
    cuts = -(-lengths // longest)
    whole, nth = _spread(cuts)
    begin = begins[whole] + nth * longest
    return cuts, whole, nth, begin, np.minimum(begin + longest, ends[whole])


def _list_tiles(section: Column, *fields: Column | int) -> None:
    """The longest come first, so that all programs end at about the same time."""
    order = np.argsort(np.subtract(fields[3], fields[4]))
    section[0] = len(order)
    tiles = section[1 : 1 + len(order) * TILE_FIELDS]
    for at, field in enumerate(fields):
        tiles[at::TILE_FIELDS] = field if isinstance(field, int) else field[order]


def _spread(counts: Column) -> tuple[Column, Column]:
    """For counts 2, 0, 3: the owners 0, 0, 2, 2, 2, and their numbers 0, 1, 0, 1, 2."""
    owners = np.arange(len(counts))
    if (counts == 1).all():
        return owners, np.zeros_like(owners)
    owners = owners.repeat(counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _column(values: list[int]) -> Column:
    """`struct` reads a list faster than `array` or NumPy do."""
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), np.int32)
