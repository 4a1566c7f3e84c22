"""Makes a stock transformers model run packed, by standing in for its attention function."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.kv import LayerShape
from blockq.worker.model.stock import private
from blockq.worker.model.stock.adapters import choosing

Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionOptions], Tensor]

_NAME = "blockq_paged"
_ATTENTION_KINDS = {"full_attention", "sliding_attention"}
_RECURRENT_KINDS = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "mlp", "moe", "dummy"}
# Not an argument, because some models do not pass keyword arguments down to their attention.
_step: ContextVar[tuple[Attend, Iterator[int]]] = ContextVar("step")


def _window(module: Any, passed: dict[str, Any]) -> int | None:
    if "sliding_window" in passed:
        return passed["sliding_window"] or None
    # Some models put their window only into the mask, which is not built here.
    return configured_window(getattr(module, "config", None), getattr(module, "layer_idx", 0))


def configured_window(config: Any, layer: int) -> int | None:
    if not hasattr(type(config), "sliding_window"):
        return None
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] not in ("sliding_attention", "hybrid_sliding"):
        return None
    return getattr(config, "sliding_window", None) or None


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **passed: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise CannotPack("its attention takes a mask or bias of its own")
    attend, layers = _step.get()
    options = AttentionOptions(
        scale=passed.get("scaling") or query.shape[-1] ** -0.5,
        window=_window(module, passed),
        softcap=passed.get("softcap"),
        sinks=passed.get("s_aux"),
    )
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return attend(next(layers), query, key, value, options)[None], None


AttentionInterface.register(_NAME, _attention)


@contextmanager
def _paged(module: Any, attend: Attend) -> Iterator[None]:
    token = _step.set((attend, count()))
    try:
        with private.using_attention(module, _NAME):
            yield
    finally:
        _step.reset(token)


def run_packed(
    module: Any,
    tokens: Tensor,
    positions: Tensor,
    rows: Tensor,
    attend: Attend,
    adapters: Tensor | None = None,
) -> Any:
    """The logits of `rows`, in the model's dtype. The module is as before once this returns."""
    for_head = None if adapters is None else adapters[rows]
    with _paged(module, attend), choosing(adapters, for_head), torch.no_grad():
        output = module(
            input_ids=tokens[None],
            position_ids=positions.unsqueeze(-2),
            use_cache=False,
            logits_to_keep=rows,
        )
    return output.logits[0]


def trace_layers(
    module: Any, *, recurrent: bool
) -> tuple[list[LayerShape], list[AttentionOptions]]:
    """The shape and the options of each call of attention, in order. Raises CannotPack.

    With `recurrent`, the caller sees to the layers that keep a state, and there may be no others.
    """
    _check_config(module, _ATTENTION_KINDS | _RECURRENT_KINDS if recurrent else _ATTENTION_KINDS)
    shapes, options = [], []

    def record(_: int, query: Tensor, key: Tensor, value: Tensor, own: AttentionOptions) -> Tensor:
        sizes = query.shape[1], key.shape[1], key.shape[2], value.shape[2]
        shapes.append(LayerShape(*sizes, own.window))
        options.append(own)
        return query.new_zeros(*query.shape[:2], value.shape[2])

    index = torch.arange(2, device=module.device)
    try:
        run_packed(module, index, index, index[1:], record)
    except CannotPack:
        raise
    except Exception as error:
        raise CannotPack(f"a packed step raised {type(error).__name__}: {error}") from error
    if not shapes and not recurrent:
        raise CannotPack("it does not use transformers' attention interface")
    return shapes, options


def _check_config(module: Any, known_kinds: set[str]) -> None:
    config = module.config.get_text_config()
    if module.config.is_encoder_decoder:
        raise CannotPack("it is an encoder-decoder")
    kinds = set(getattr(config, "layer_types", None) or ())
    if other := kinds - known_kinds:
        raise CannotPack(f"it has layers of type {min(other)}")
    if not kinds and getattr(config, "attention_chunk_size", None):
        raise CannotPack("its attention is chunked")
    attends = not kinds or kinds - {"linear_attention"}
    needed = {"position_ids", "logits_to_keep"} if attends else {"logits_to_keep"}
    if not needed <= inspect.signature(module.forward).parameters.keys():
        raise CannotPack("it does not take the position of each token")


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """A model has one set of them, or one for each kind of layer."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]
