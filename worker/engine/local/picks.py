"""Reads from a step's logits all that its sequences need, with one transfer to the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blockq.worker.engine.local.sequences import Label, TaskSequence
from blockq.worker.engine.local.variant import Variant
from blockq.worker.engine.sampling.draw import (
    LEAST_LOGPROB,
    Sampler,
    add_biases,
    draws_of,
    penalize,
    to_device,
)

Meanwhile = Callable[[Tensor], None]  # gets the sampled tokens while they are still on the device


@dataclass(slots=True)
class LogitConsumers:
    """Who takes which row of logits. A label may come with several, in order."""

    variants: list[Variant] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # of each variant
    labels: list[tuple[int, Label]] = field(default_factory=list)

    def add(self, row: int, sequence: TaskSequence) -> None:
        if isinstance(sequence, Variant):
            self.variants.append(sequence)
            self.rows.append(row)
        elif isinstance(sequence, Label) and not sequence.done:
            self.labels.append((row, sequence))


@dataclass(frozen=True, slots=True)
class Picks:
    tokens: list[int]  # for each variant
    # By the place of each variant that asked: its token, then the likeliest, with their logprobs.
    ranked: dict[int, list[tuple[int, float]]]
    scores: list[float]  # for each row of a label
    not_finite: list[TaskSequence]  # those whose logits hold NaN or overflow


def pick(
    logits: Tensor, consumers: LogitConsumers, sampler: Sampler, meanwhile: Meanwhile | None
) -> Picks:
    """What it picks for a variant that is done means nothing."""
    variants, labels = consumers.variants, consumers.labels
    scored = _scores(logits, labels) if labels else None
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
    if sampler.on_host and draws is None and not (asking or changed or labels or meanwhile):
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
    if not (asking or labels):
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
    logprobs_of_labels = scores.tolist()
    failed = _not_finite(variants, peaks.numpy())
    failed += compress([label for _, label in labels], map(math.isnan, logprobs_of_labels))
    return Picks(tokens.long().tolist(), ranked, logprobs_of_labels, failed)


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


def _scores(logits: Tensor, labels: list[tuple[int, Label]]) -> Tensor:
    places: dict[int, int] = {}
    positions: dict[Label, int] = {}
    pairs, endings = [], {}
    for at, (row, sequence) in enumerate(labels):
        position = positions[sequence] = positions.get(sequence, sequence.position - 1) + 1
        place, label = places.setdefault(row, len(places)), sequence.label
        if position == len(label.tokens):
            endings[at] = place, label.endings
        pairs.append((place, label.tokens[min(position, len(label.tokens) - 1)]))
    logprobs = logits.index_select(0, to_device(list(places), logits)).log_softmax(dim=1)
    index = to_device(pairs, logits)
    scores = logprobs[index[:, 0], index[:, 1]]
    for at, (place, tokens) in endings.items():
        scores[at] = logprobs[place, to_device(tokens, logits)].logsumexp(dim=0)
    return scores
