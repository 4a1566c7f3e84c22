"""Adds adapters to the linear layers of a transformers model, with one chosen for each row.

A layer's factors of all adapters are stacked. A row is multiplied by all of them, and what is not
its own adapter's is zeroed in between. So no shape depends on the mix, as a CUDA graph needs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import Conv1D

from blockq.protocol.errors import SetupError
from blockq.worker.kernels.low_rank import LowRank
from blockq.worker.model.source.adapters import MERGE, Adapter, Factors
from blockq.worker.model.stock.stand_in import StandIn
from blockq.worker.model.stock.unused import is_of_other_senses

# Which of these a layer's name has depends on the class, and the release, that loaded the model.
_WRAPPERS = {"model", "language_model", "text_model", "transformer"}

# The adapters of the rows that the layers get, and of those that the output layer gets.
_chosen: ContextVar[tuple[Tensor, Tensor] | None] = ContextVar("chosen", default=None)


@contextmanager
def choosing(adapters: Tensor | None, for_head: Tensor | None = None) -> Iterator[None]:
    """One number for each token, or for each sequence of a batch. 0 is the model alone."""
    last = adapters if for_head is None else for_head
    token = _chosen.set(None if adapters is None or last is None else (adapters, last))
    try:
        yield
    finally:
        _chosen.reset(token)


@contextmanager
def choosing_among(rows: Tensor) -> Iterator[None]:
    """For a module that is called with only these of the tokens."""
    chosen = _chosen.get()
    with choosing(chosen[0][rows] if chosen else None):
        yield


class LowRanks(nn.Module):
    """What all adapters add to one layer. `owners` has the adapter of each reduced value."""

    down: Tensor
    up: Tensor
    owners: Tensor

    def __init__(self, down: Tensor, up: Tensor, owners: Tensor, *, of_head: bool = False) -> None:
        super().__init__()
        for name, tensor in (("down", down), ("up", up), ("owners", owners)):
            self.register_buffer(name, tensor, persistent=False)
        self._of_head = of_head

    @classmethod
    def joined(cls, linears: Sequence[Any]) -> Self | None:
        """For layers whose outputs lie end to end. None if no adapter changes them."""
        parts = [low_ranks_of(own) for own in linears]
        if not (present := [part for part in parts if part]):
            return None
        ups = [
            part.up if part else present[0].up.new_zeros(len(own.weight), 0)
            for part, own in zip(parts, linears, strict=True)
        ]
        down, owners = (torch.cat([getattr(p, n) for p in present]) for n in ("down", "owners"))
        return cls(down, torch.block_diag(*ups), owners)

    def attach(self, layer: nn.Module) -> None:
        layer.low_ranks = self
        layer.register_forward_hook(lambda _, given, result: self(given[0], result))

    def of(self, adapter: int) -> LowRank | None:
        own = self.owners == adapter
        return LowRank(self.down[own], self.up[:, own]) if own.any() else None

    def forward(self, rows: Tensor, result: Tensor) -> Tensor:
        if not (chosen := _chosen.get()) or not rows.numel():
            return result
        adapters = chosen[self._of_head].reshape(-1, 1, 1)
        reduced = linear(rows.to(self.down.dtype), self.down, None)
        reduced = reduced.reshape(len(adapters), -1, len(self.down))
        added = linear(reduced.masked_fill_(adapters != self.owners, 0), self.up, None)
        return result.add_(added.view(result.shape))


def low_ranks_of(layer: Any) -> LowRanks | None:
    return getattr(layer, "low_ranks", None)


def adapted_layers(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if low_ranks_of(layer)]


def attach_adapters(module: Any, adapters: Sequence[Adapter], dtype: torch.dtype) -> None:
    """They are counted from 1. Raises SetupError for one that was made for another model."""
    found: dict[nn.Module, dict[int, Factors]] = {}
    for number, adapter in enumerate(adapters, 1):
        for layer, factors in _fitted(module, adapter):
            found.setdefault(layer, {})[number] = factors
    for layer, each in found.items():
        down = torch.cat([own.down.to(dtype) for own in each.values()])
        up = torch.cat([(own.up.float() * own.scale).to(dtype) for own in each.values()], 1)
        owners = torch.tensor([number for number, own in each.items() for _ in own.down]).int()
        LowRanks(down, up, owners, of_head=layer is module.get_output_embeddings()).attach(layer)


def _fitted(module: Any, adapter: Adapter) -> Iterator[tuple[nn.Module, Factors]]:
    def refusal(cause: str) -> SetupError:
        return SetupError(f"cannot use the adapter {adapter.place!r}: {cause}")

    weights = {_bare(name): own for name, own in module.named_parameters(remove_duplicate=False)}
    for name, tensor in adapter.whole.items():
        if not _same(weights.get(_bare(name)), tensor):
            raise refusal(f"it replaces the model's {name}; {MERGE}")
    layers = {_bare(name): layer for name, layer in module.named_modules()}
    for name, factors in adapter.factors.items():
        if is_of_other_senses(name):
            if factors.up.any():  # training on text leaves these at zero
                raise refusal(f"it changes how the model sees or hears, as {name}; {MERGE}")
            continue
        layer, shape = layers.get(_bare(name)), (len(factors.up), factors.down.shape[-1])
        if ".experts." in f"{name}.":
            raise refusal(f"it changes experts, as {name}; {MERGE}")
        if not isinstance(layer, nn.Linear | Conv1D):
            raise refusal(f"the model has no linear layer {name}; is it for another model?")
        own = tuple(layer.weight.shape)[:: -1 if isinstance(layer, Conv1D) else 1]
        if own != shape or factors.up.shape[1:] != factors.down.shape[:1]:
            raise refusal(f"its {name} is {shape}, and the model's {own}; is it for another model?")
        yield layer, factors


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _same(weight: Tensor | None, saved: Tensor) -> bool:
    """PEFT saves a copy of the embeddings beside an adapter of the output layer."""
    if weight is None or isinstance(weight, StandIn) or weight.shape != saved.shape:
        return False
    return torch.equal(weight.bfloat16(), saved.bfloat16())
