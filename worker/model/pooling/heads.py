"""From the states of a text's tokens to its one output."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from blockq.worker.model.pooling.files import Stage
from blockq.worker.model.source.hub import ModelFiles

Head = Callable[[Tensor], Tensor]

_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")
_TENSORS = {
    "Dense": {"linear.weight", "linear.bias", "residual.weight"},
    "LayerNorm": {"norm.weight", "norm.bias"},
}


def activation(path: str) -> nn.Module:
    """By its class's name. Nothing that a model's file names is imported."""
    if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise ValueError(f"the activation {path!r} is not supported")
    module: nn.Module = getattr(nn, name)()
    return module


def pool(
    states: Tensor, counts: Sequence[int], skips: Sequence[int], modes: Sequence[str]
) -> Tensor:
    """`states` has the tokens of all texts in turn. The first `skips` of each are left out."""
    lengths, skipped = (torch.tensor(each, device=states.device) for each in (counts, skips))
    ends, texts = lengths.cumsum(0), torch.arange(len(counts), device=states.device)
    text = texts.repeat_interleave(lengths, output_size=len(states))
    place = torch.arange(len(states), device=states.device) - (ends - lengths)[text]
    used, states = (place >= skipped[text])[:, None], states.float()

    def reduce(values: Tensor, how: str = "sum") -> Tensor:
        return torch.segment_reduce(values.float(), how, lengths=lengths, unsafe=True)

    def by(mode: str) -> Tensor:
        if mode in ("cls", "lasttoken"):
            return states[ends - lengths + skipped if mode == "cls" else ends - 1]
        if mode == "max":
            return reduce(states.masked_fill(~used, -torch.inf), "max")
        weights = used * (place[:, None] + 1 if mode == "weightedmean" else 1)
        total = reduce(weights)
        return reduce(states * weights) / (total.sqrt() if "sqrt" in mode else total)

    return torch.cat([by(mode) for mode in modes], 1)


def chain(heads: Sequence[Head]) -> Head:
    def run(rows: Tensor) -> Tensor:
        for head in heads:
            rows = head(rows)
        return rows

    return run


def load_stage(files: ModelFiles, stage: Stage, device: torch.device) -> Head:
    """Raises ValueError."""
    if stage.kind == "Normalize":
        return partial(functional.normalize, dim=1)
    if path := files.find(stage.path, "model.safetensors"):
        stored = load_file(path)
    elif path := files.find(stage.path, "pytorch_model.bin"):
        stored = torch.load(path, "cpu", weights_only=True)
    else:
        raise ValueError(f"it lacks the weights of {stage.path}")
    if unused := stored.keys() - _TENSORS[stage.kind]:
        raise ValueError(f"the tensor {min(unused)} of {stage.path} is not supported")
    weights = {name: tensor.to(device, torch.float32) for name, tensor in stored.items()}
    if stage.kind == "LayerNorm":
        weight, bias = weights["norm.weight"], weights["norm.bias"]
        return lambda rows: functional.layer_norm(rows, weight.shape, weight, bias)
    if not (config := stage.config):
        raise ValueError(f"it lacks {stage.path}/config.json, which names its activation")
    activate = activation(config.get("activation_function", "torch.nn.Tanh") or "torch.nn.Identity")

    def dense(rows: Tensor) -> Tensor:
        product = functional.linear(rows, weights["linear.weight"], weights.get("linear.bias"))
        out: Tensor = activate(product)
        if not config.get("use_residual"):
            return out
        shortcut = weights.get("residual.weight")
        return out + (rows if shortcut is None else functional.linear(rows, shortcut))

    return dense
