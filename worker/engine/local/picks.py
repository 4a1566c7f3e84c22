"""Reads from a step's logits all that its sequences need, with one transfer to the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blockq.worker.engine.local.label_search import Branch
from blockq.worker.engine.local.labels import END
from blockq.worker.engine.local.sequences import ScoredPrompt, TaskSequence
from blockq.worker.engine.local.variant import Variant
from blockq.worker.engine.sampling.draw import (
    LEAST_LOGPROB,
    Sampler,
    add_biases,
    draws_of,
    penalize,
    to_device,
)
from blockq.worker.scheduling.step import Step

Meanwhile = Callable[[Tensor], None]  # gets the sampled tokens while they are still on the device


@dataclass(slots=True)
class LogitConsumers:
    """Who takes which row of logits. A branch may come with several, in order."""

    variants: list[Variant] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # of each variant
    branches: list[tuple[int, Branch]] = field(default_factory=list)
    prompts: list[tuple[ScoredPrompt, range]] = field(default_factory=list)  # not read by `pick`
    leaders: list[TaskSequence] = field(default_factory=list)  # whose followers take a row

    @classmethod
    def of(cls, step: Step[TaskSequence]) -> Self:
        consumers, row, at = cls(), 0, 0
        for place in [*step.prefill_places, len(step.chunks)]:
            if at < place:  # only variants decode
                consumers.variants += cast(list[Variant], step.sequences[at:place])
                consumers.rows += range(row, row := row + place - at)
            at = place + 1
            if place == len(step.chunks) or not (count := step.chunks[place].logits):
                continue
            sequence = step.sequences[place]
            # Followers start from the logits after the head, if those are among the chunk's.
            if sequence.followers and -sequence.position < count:
                consumers.leaders.append(sequence)
                for follower in sequence.followers:
                    consumers.add(row - sequence.position, follower)
            if not isinstance(sequence, ScoredPrompt):
                for own in range(row, row + count):
                    consumers.add(own, sequence)
            elif not sequence.done:
                consumers.prompts.append((sequence, range(row, row + count)))
            row += count
        return consumers

    def add(self, row: int, sequence: TaskSequence) -> None:
        if isinstance(sequence, Variant):
            self.variants.append(sequence)
            self.rows.append(row)
        elif isinstance(sequence, Branch) and not sequence.done:
            self.branches.append((row, sequence))


@dataclass(frozen=True, slots=True)
class Picks:
    tokens: list[int]  # for each variant
    # By the place of each variant that asked: its token, then the likeliest, with their logprobs.
    ranked: dict[int, list[tuple[int, float]]]
    logprobs: list[list[float]]  # for each row of a branch, of its next tokens
    not_finite: list[TaskSequence]  # those whose logits hold NaN or overflow


def narrow(step: Step[TaskSequence], width: int) -> None:
    """Tell the runner which logits `pick` can do without."""
    for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
        if not (chunk.logits and isinstance(sequence, Variant)):
            continue
        if sequence.followers or sequence.logprobs is not None:
            continue
        shifted = sequence.penalties or sequence.bans or sequence.task.sampling.bias
        chunk.greedy = not (sequence.draws or shifted)
        if sequence.guide and (mask := sequence.allowed(width)) is not None:
            chunk.mask = mask.tobytes()


def pick(
    logits: Tensor, consumers: LogitConsumers, sampler: Sampler, meanwhile: Meanwhile | None
) -> Picks:
    """What it picks for a variant that is done means nothing."""
    variants, branches = consumers.variants, consumers.branches
    scored, counts = _scores(logits, branches) if branches else (None, [])
    if consumers.rows != list(range(logits.shape[0])):
        logits = logits.index_select(0, to_device(consumers.rows, logits, torch.int64))
    asking, biases, bans, penalties, masks, draws = {}, {}, {}, {}, {}, None
    for place in compress(range(len(variants)), [variant.adjusted for variant in variants]):
        if (variant := variants[place]).done:
            continue
        if variant.logprobs is not None:
            asking[place] = variant.request.logprobs or 0
        if variant.penalties:
            penalties[place] = variant.penalties
        if bias := variant.task.sampling.bias:
            biases[place] = bias
        if variant.bans and (banned := variant.bans.bias()):
            bans[place] = banned
        if variant.guide and (mask := variant.allowed(logits.shape[1])) is not None:
            masks[place] = mask
    if any([variant.draws for variant in variants]):  # noqa: C419 (a list is faster)
        draws = draws_of([each.row for each in variants], [each.wanted for each in variants])

    # Each call into torch counts here: the forward pass has emptied the processor's caches.
    changed = biases or bans or penalties or masks
    if sampler.on_host and draws is None and not (asking or changed or branches or meanwhile):
        table = logits.numpy()
        best = table.argmax(axis=1)
        return Picks(best.tolist(), {}, [], _not_finite(variants, table[range(len(best)), best]))

    # A row's peak is NaN if any logit is. A greedy token lies at the peak, which spares a pass.
    peaks = logits.amax(dim=1) if changed or draws is not None else None
    if asking:  # the model's own probabilities, before anything changes them
        places = to_device(list(asking), logits)
        logprobs = logits.index_select(0, places).log_softmax(dim=1)
    if biases or bans or penalties:
        logits = logits.contiguous()
    if biases:
        add_biases(logits, biases)
    if penalties:
        penalize(logits, penalties)
    if bans:
        add_biases(logits, bans)
    if masks:
        sampler.restrict(logits, masks)
    tokens = sampler.sample(logits, draws)
    if peaks is None:
        peaks = logits.gather(1, tokens[:, None])
    if not (asking or branches):
        tokens, peaks = _to_host([tokens, peaks], tokens, meanwhile)
        return Picks(tokens.tolist(), {}, [], _not_finite(variants, peaks.numpy()))

    ids = values = logits.new_empty(0)
    scores = ids if scored is None else scored
    width = min(max(asking.values(), default=0), logits.shape[1])
    if asking:
        ids = torch.cat([tokens[places, None], logprobs.topk(width, dim=1).indices], dim=1)
        values = logprobs.gather(1, ids)
    parts = [part.flatten().double() for part in (tokens, ids, values, scores)]
    host, peaks = _to_host([torch.cat(parts).clamp(min=LEAST_LOGPROB), peaks], tokens, meanwhile)
    tokens, ids, values, scores = host.split([len(part) for part in parts])
    columns = (part.view(-1, width + 1).tolist() for part in (ids.long(), values))
    tables = zip(*columns, strict=True)
    ranked = {
        place: list(zip(row_ids, row_values, strict=True))[: count + 1]
        for (place, count), (row_ids, row_values) in zip(asking.items(), tables, strict=True)
    }
    in_turn = iter(scores.tolist())
    of_branches = [list(islice(in_turn, count)) for count in counts]
    failed = _not_finite(variants, peaks.numpy())
    failed += compress([each for _, each in branches], map(math.isnan, map(sum, of_branches)))
    return Picks(tokens.long().tolist(), ranked, of_branches, failed)


def _not_finite(variants: list[Variant], peaks: NDArray[np.float32]) -> list[TaskSequence]:
    finite = np.isfinite(peaks)
    return [] if finite.all() else [variants[place] for place in np.flatnonzero(~finite)]


def _to_host(values: list[Tensor], tokens: Tensor, meanwhile: Meanwhile | None) -> list[Tensor]:
    """Waits for `values`, and not for the work that `meanwhile` gives the device."""
    host = [each.to("cpu", non_blocking=True) for each in values]
    copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None
    if meanwhile:
        meanwhile(tokens)
    if copied is not None:
        copied.synchronize()
    return host


def _scores(logits: Tensor, branches: list[tuple[int, Branch]]) -> tuple[Tensor, list[int]]:
    """The log-probabilities of the next tokens of each, in one run, and how many each has."""
    places: dict[int, int] = {}
    ahead: dict[Branch, int] = {}
    pairs: list[tuple[int, int]] = []
    endings, counts = {}, []
    for row, branch in branches:
        ahead[branch] = ahead.get(branch, -1) + 1
        place, tokens = places.setdefault(row, len(places)), branch.next_tokens(ahead[branch])
        counts.append(len(tokens))
        for token, label in tokens:
            if token == END:
                endings[len(pairs)] = place, label.own_endings()
            pairs.append((place, token))
    if list(places) != list(range(len(logits))):
        logits = logits.index_select(0, to_device(list(places), logits))
    logprobs, index = logits.log_softmax(dim=1), to_device(pairs, logits)
    scores = logprobs[index[:, 0], index[:, 1]]
    for at, (place, ids) in endings.items():
        scores[at] = logprobs[place, to_device(ids, logits)].logsumexp(dim=0)
    return scores, counts
