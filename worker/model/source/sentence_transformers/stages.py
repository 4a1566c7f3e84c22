"""The modules that follow the pooling, with their weights."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockq.worker.model.source.checkpoint import read_tensors
from blockq.worker.model.source.hub import ModelFiles
from blockq.worker.model.source.sentence_transformers.modules import Stage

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


def load_stage(files: ModelFiles, stage: Stage, device: torch.device) -> Head:
    """Raises ValueError."""
    if stage.kind == "Normalize":
        return partial(functional.normalize, dim=1)
    find = partial(files.find, stage.path)
    if not (path := find("model.safetensors") or find("pytorch_model.bin")):
        raise ValueError(f"it lacks the weights of {stage.path}")
    stored = read_tensors(path)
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
