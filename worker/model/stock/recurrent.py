"""Makes the recurrent layers of a stock transformers model run packed.

Such a layer would carry its state from one sequence of a packed step into the next. So it is called
once for each group of equally long chunks, as a batch, with a cache that holds their states.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.stock import private
from blockq.worker.model.stock.adapters import choosing_among
from blockq.worker.scheduling.chunk import Chunk

PartName = tuple[str, int, int]  # its kind, its layer, and which of that kind in the layer

_CONV, _RECURRENT = "conv_states", "recurrent_states"  # as transformers' cache layers name them
_TRACED_TOKENS = 3
_ALL = 1 << 30


@dataclass(frozen=True, slots=True)
class _StateSlice:
    """A tensor within a state's row."""

    columns: slice
    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class _Group:
    states: Tensor  # [chunks]
    rows: Tensor  # [chunks, tokens], among the step's tokens
    fresh: bool  # they start their sequences


@dataclass(slots=True)
class _Mixer:
    module: nn.Module
    cache_place: int | str  # among its arguments
    token_by_token: bool = False

    def call(self, forward: Callable[..., Tensor], given: dict[Any, Any], cache: Any) -> Tensor:
        given = given | {self.cache_place: cache}
        named = {name: value for name, value in given.items() if isinstance(name, str)}
        return forward(*(given[at] for at in range(len(given) - len(named))), **named)


class _Cache:
    """What a recurrent layer asks of transformers' cache, for one call."""

    def __init__(
        self,
        parts: dict[PartName, _StateSlice],
        states: Tensor,
        group: _Group,
        token_by_token: bool,
    ) -> None:
        self._parts, self._states, self._group = parts, states, group
        self._token_by_token = token_by_token and not group.fresh
        self.held: dict[PartName, Tensor] = {}  # a layer may change these in place

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._get((_CONV, layer_idx, state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._get((_RECURRENT, layer_idx, state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, **_: Any
    ) -> Tensor:
        name = _CONV, layer_idx, state_idx
        length = self._parts[name].shape[-1]
        if (earlier := self._get(name)) is None:
            inputs = nn.functional.pad(inputs, (max(length - inputs.shape[-1], 0), 0))
        else:
            inputs = torch.cat([earlier, inputs], -1)
        self.held[name] = inputs[..., -length:]
        return inputs

    def update_recurrent_state(
        self, state: Tensor | list[Tensor], layer_idx: int, state_idx: int = 0, **_: Any
    ) -> Tensor:
        last = state[-1] if isinstance(state, list) else state
        self.held[_RECURRENT, layer_idx, state_idx] = last
        return last

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return _ALL if self._token_by_token else 0

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return not self._group.fresh

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The scheduler counts the tokens."""

    def store(self) -> None:
        for name, tensor in self.held.items():
            columns = self._states[:, self._parts[name].columns]
            columns.index_copy_(0, self._group.states, tensor.flatten(1).float())

    def _get(self, name: PartName) -> Tensor | None:
        if name not in self.held and not self._group.fresh:
            part = self._parts[name]
            rows = self._states[:, part.columns].index_select(0, self._group.states)
            self.held[name] = rows.view(-1, *part.shape).to(part.dtype)
        return self.held.get(name)


def is_recurrent(config: Any) -> bool:
    """Whether transformers' common cache keeps a recurrent state for such a model."""
    try:
        return any(private.recurrent_layers(DynamicCache(config=config)))
    except (AttributeError, KeyError, ValueError):  # that cache does not serve this model
        return False


class RecurrentLayers:
    def __init__(self, module: Any) -> None:
        """Watches a plain call, to find the modules that keep a state. Raises CannotPack."""
        self.floats = 0  # of a state
        self._parts: dict[PartName, _StateSlice] = {}
        self._mixers: dict[nn.Module, _Mixer] = {}
        calls: dict[nn.Module, dict[Any, Any]] = {}
        tokens = torch.arange(_TRACED_TOKENS, device=module.device)[None]
        try:
            with ExitStack() as hooks, torch.no_grad():
                for each in module.modules():
                    hook = partial(self._watch, calls)
                    hooks.enter_context(each.register_forward_hook(hook, with_kwargs=True))
                module(input_ids=tokens, use_cache=True)
                hooks.close()
                for mixer in self._mixers.values():
                    # The scan of Mamba-1 starts from zeros, unless it goes token by token.
                    mixer.token_by_token = self._forgets(mixer, calls[mixer.module], tokens)
                    if mixer.token_by_token and self._forgets(mixer, calls[mixer.module], tokens):
                        raise ValueError("it cannot go on from a state with several tokens")
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise CannotPack(f"a recurrent layer raised {cause}") from error
        if not self.floats:
            raise CannotPack("its recurrent layers keep no state in transformers' cache")

    def _watch(
        self, calls: dict[nn.Module, Any], module: nn.Module, args: Any, kwargs: Any, _: Any
    ) -> None:
        """A new part belongs to the innermost module that got the cache, which returns first."""
        given = dict(enumerate(args)) | kwargs
        for place, cache in given.items():
            if isinstance(cache, Cache) and self._add_parts(cache):
                self._mixers[module], calls[module] = _Mixer(module, place), given

    def _add_parts(self, cache: Any) -> bool:
        before = self.floats
        for index, layer in private.recurrent_layers(cache):
            for kind in (_CONV, _RECURRENT):
                for number, tensor in getattr(layer, kind).items():
                    if tensor is not None and (kind, index, number) not in self._parts:
                        columns = slice(self.floats, self.floats + tensor.numel())
                        part = _StateSlice(columns, tensor.shape[1:], tensor.dtype)
                        self._parts[kind, index, number], self.floats = part, columns.stop
        return self.floats > before

    def _forgets(self, mixer: _Mixer, given: dict[Any, Any], rows: Tensor) -> bool:
        """Whether the mixer has a recurrent state, and yet a NaN there leaves no trace."""
        states = torch.zeros(1, self.floats, device=rows.device)
        for (kind, _, _), part in self._parts.items():
            states[:, part.columns] = torch.nan if kind == _RECURRENT else 0
        group = _Group(rows.new_zeros(1), rows, fresh=False)
        cache = _Cache(self._parts, states, group, mixer.token_by_token)
        output = mixer.call(mixer.module.forward, given, cache)
        return any(name[0] == _RECURRENT for name in cache.held) and not output.isnan().any()

    @contextmanager
    def packed(self, chunks: Sequence[Chunk], states: Tensor) -> Iterator[None]:
        """Meanwhile, the model takes the tokens of these chunks as one line."""
        groups = _grouped(chunks, states.device)
        with ExitStack() as undo:
            for module, mixer in self._mixers.items():
                if "forward" in vars(module):
                    undo.callback(setattr, module, "forward", module.forward)
                else:
                    undo.callback(delattr, module, "forward")
                module.forward = partial(self._mix, mixer, module.forward, groups, states)
            yield

    def _mix(
        self,
        mixer: _Mixer,
        forward: Callable[..., Tensor],
        groups: list[_Group],
        states: Tensor,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        given = dict(enumerate(args)) | kwargs
        rows = torch.cat([group.rows.flatten() for group in groups])
        by_token = {
            place: value[0]
            for place, value in given.items()
            if isinstance(value, Tensor) and value.shape[:2] == (1, len(rows))
        }
        outputs = []
        for group in groups:
            own = {place: value[group.rows] for place, value in by_token.items()}
            cache = _Cache(self._parts, states, group, mixer.token_by_token)
            with choosing_among(group.rows):
                outputs.append(mixer.call(forward, given | own, cache).flatten(0, 1))
            cache.store()
        return torch.cat(outputs)[rows.argsort()][None]


def _grouped(chunks: Sequence[Chunk], device: torch.device) -> list[_Group]:
    members: defaultdict[tuple[int, bool], list[tuple[int, int]]] = defaultdict(list)
    row = 0
    for chunk in chunks:
        members[len(chunk.tokens), not chunk.start].append((chunk.state, row))
        row += len(chunk.tokens)
    groups = []
    for (length, fresh), own in members.items():
        states, firsts = torch.tensor(own, device=device).unbind(1)
        groups.append(_Group(states, firsts[:, None] + torch.arange(length, device=device), fresh))
    return groups
