"""Picks tokens from logits. What a row gets depends on no other row."""

import math
import secrets
import struct
from array import array
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blockq.protocol.request import Request
from blockq.worker.engine.sampling.cutoffs import NO_CUTOFF, Cutoff, cut_row
from blockq.worker.engine.sampling.guide import Mask

LEAST_LOGPROB = -9999.0  # JSON has no infinity

GROUP = 256  # tokens that race as one in the first round of a draw
_COLDEST = 1e-5  # a lower temperature overflows, and means greedy
_CPU_ROWS = 8  # drawn together: their temporaries stay in the processor's cache
_ROW = struct.Struct("=4dQ")
_LARGEST_KEY = 2**64 - 1
_DRAW_FIELDS = ("temperature", "top_k", "top_p", "min_p")
_NARROWEST = 0.1  # a temperature or a `top_p` up to this hardly ever leaves a choice
# For each byte of a mask, the most that its eight logits may be.
_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
_CEILINGS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)

# A row for each draw: temperature, top_k, top_p and min_p as the bits of float64, and then the key
# of its random numbers. It goes to a device as it is.
Draws = NDArray[np.int64]


@dataclass(frozen=True, slots=True, eq=False)
class Bias:
    tokens: NDArray[np.int64]
    amounts: NDArray[np.float32]

    @classmethod
    def of(cls, given: dict[str, float]) -> Self:
        tokens, amounts = list(map(int, given)), list(given.values())
        return cls(np.array(tokens, np.int64), np.array(amounts, np.float32))


@dataclass(frozen=True, slots=True)
class Sampling:
    """A request's sampling fields, with the model's own where it has none."""

    temperature: float  # 0 is greedy
    cutoff: Cutoff
    seed: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    bias: Bias | None = None

    @classmethod
    def of(cls, request: Request, generation_config: Any) -> Self:
        # Whoever asks for several variants wants them to differ.
        varied = request.n > 1
        unused = _DRAW_FIELDS if varied and _amounts_to_greedy(generation_config) else ()

        def given(name: str, otherwise: float) -> float:
            value = getattr(request, name)
            if value is None and name not in unused:
                value = getattr(generation_config, name, None)
            return otherwise if value is None else float(value)

        samples = request.temperature is not None or getattr(generation_config, "do_sample", False)
        temperature = given("temperature", 1) if samples or varied else 0
        return cls(
            temperature=temperature if temperature >= _COLDEST else 0,
            cutoff=Cutoff(max(int(given("top_k", 0)), 0), given("top_p", 1), given("min_p", 0)),
            seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
            repetition_penalty=given("repetition_penalty", 1),
            presence_penalty=given("presence_penalty", 0),
            frequency_penalty=given("frequency_penalty", 0),
            bias=Bias.of(request.logit_bias) if request.logit_bias else None,
        )

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def row(self, variant: int, offset: int = 0) -> bytes:
        """For `draws_of`, which then adds `offset` to each position."""
        key = _mix(_mix(self.seed) + variant) + offset
        return _ROW.pack(self.temperature, *self.cutoff, key & _LARGEST_KEY)


def _amounts_to_greedy(generation_config: Any) -> bool:
    """Some models ship `do_sample` with a `top_k` of 1, or a temperature of 0.01."""
    temperature, top_k, top_p, min_p = (getattr(generation_config, n, None) for n in _DRAW_FIELDS)
    narrow = any(value is not None and value <= _NARROWEST for value in (temperature, top_p))
    return narrow or top_k == 1 or min_p == 1


def draws_of(rows: list[bytes], positions: list[int]) -> Draws:
    """The random numbers are a pure function of seed, variant and position in the output."""
    draws = np.frombuffer(bytearray().join(rows), np.int64).reshape(len(rows), -1)
    draws[:, -1] += np.frombuffer(array("q", positions), np.int64)
    return draws


class Penalties:
    """Repetition counts the prompt too; presence and frequency count only the output."""

    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        seen = dict.fromkeys(prompt if sampling.repetition_penalty != 1 else ())
        self._sampling = sampling
        self._places = {token: place for place, token in enumerate(seen)}
        self.scale = sampling.repetition_penalty
        self.tokens = array("i", seen)
        self.costs = array("f", [0]) * len(seen)
        self._counts: dict[int, int] = {}

    def count(self, token: int) -> None:
        place, sampling = self._places.setdefault(token, len(self._places)), self._sampling
        if place == len(self.tokens):
            self.tokens.append(token)
            self.costs.append(0)
        count = self._counts[token] = self._counts.get(token, 0) + 1
        self.costs[place] = count * sampling.frequency_penalty + sampling.presence_penalty


def to_device(values: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Without waiting for the device's earlier work."""
    host = torch.as_tensor(values, dtype=dtype)
    return host.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else host


def add_biases(logits: Tensor, biases: dict[int, Bias]) -> None:
    """In place, for the rows given."""
    places = np.concatenate([bias.tokens + row * logits.shape[1] for row, bias in biases.items()])
    amounts = np.concatenate([bias.amounts for bias in biases.values()])
    logits.view(-1)[to_device(places, logits)] += to_device(amounts, logits)


def penalize(logits: Tensor, penalties: dict[int, Penalties]) -> None:
    """In place, for the rows given."""
    own = penalties.values()
    lengths = [len(each.tokens) for each in own]
    tokens = np.frombuffer(bytearray().join([each.tokens for each in own]), np.int32)
    costs = np.frombuffer(bytearray().join([each.costs for each in own]), np.float32)
    places = to_device(
        (np.array(list(penalties)) * logits.shape[1]).repeat(lengths) + tokens, logits
    )
    scale = to_device(np.array([each.scale for each in own], np.float32).repeat(lengths), logits)
    flat = logits.view(-1)
    values = flat[places]
    flat[places] = torch.where(values < 0, values * scale, values / scale) - to_device(
        costs, logits
    )


class Sampler:
    """For logits on the CPU, where numpy is many times faster than torch."""

    on_host = True

    def restrict(self, logits: Tensor, masks: dict[int, Mask]) -> None:
        """In place, for the rows given."""
        table = logits.numpy()
        for row, mask in masks.items():
            ceilings = _CEILINGS.take(mask, axis=0).ravel()[: table.shape[1]]
            np.minimum(table[row], ceilings, out=table[row])

    def sample(self, logits: Tensor, draws: Draws | None) -> Tensor:
        """A token for each row: the likeliest without `draws`, or where the temperature is 0."""
        if draws is None:
            return self._greedy(logits)
        rows = np.flatnonzero(draws[:, 0])
        all_drawn = len(rows) == len(logits)
        tokens = (
            logits.new_empty(len(rows), dtype=torch.int64) if all_drawn else self._greedy(logits)
        )
        together = _CPU_ROWS if self.on_host else len(logits)
        for at in range(0, len(rows), together):
            some = rows[at : at + together]
            index = to_device(some, logits)
            tokens[index] = self._draw(logits.index_select(0, index), draws[some])
        return tokens

    def _greedy(self, logits: Tensor) -> Tensor:
        return torch.from_numpy(logits.numpy().argmax(axis=1))

    def _cut(self, chances: Tensor, cutoffs: list[Cutoff]) -> None:
        for row, cutoff in zip(chances.numpy(), cutoffs, strict=True):
            if cutoff != NO_CUTOFF:
                cut_row(row, cutoff)

    def _draw(self, logits: Tensor, draws: Draws) -> Tensor:
        """An exponential race among groups of tokens, then within the group that won.

        Unlike a search of the cumulative sum, a race keeps its winner when rounding moves the
        logits a little, and the two rounds need few random numbers.
        """
        numbers = draws.view(np.float64)
        logits /= to_device(numbers[:, :1].astype(np.float32), logits)
        chances = logits.softmax(dim=1)
        self._cut(chances, [Cutoff(int(k), p, least) for k, p, least in numbers[:, 1:4].tolist()])
        if spare := -chances.shape[1] % GROUP:
            chances = torch.nn.functional.pad(chances, (0, spare))
        groups = chances.view(len(draws), -1, GROUP)
        times = to_device(_race_times(draws, GROUP + groups.shape[1]), logits)
        group = (groups.sum(dim=2) / times[:, GROUP:]).argmax(dim=1)
        members = groups[torch.arange(len(draws), device=logits.device), group]
        return group * GROUP + (members / times[:, :GROUP]).argmax(dim=1)


def _race_times(draws: Draws, count: int) -> NDArray[np.float32]:
    """Exponential variates."""
    key = _mix(draws.view(np.uint64)[:, -1:])
    bits = _mix(key + np.arange(count, dtype=np.uint64)) >> 12
    times: NDArray[np.float32] = -np.log((bits + 0.5) * math.ldexp(1, -52)).astype(np.float32)
    return times


def _mix(values: Any) -> Any:
    """SplitMix64's output for a counter, or for an array of them in uint64."""
    values = (values + 1) * 0x9E3779B97F4A7C15 & _LARGEST_KEY
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9 & _LARGEST_KEY
    values = (values ^ values >> 27) * 0x94D049BB133111EB & _LARGEST_KEY
    return values ^ values >> 31
