"""Builds a transformers model around weights that we have read, without copying its matrices."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from blockq.worker.kernels.grouped import GroupedWeight, Weight
from blockq.worker.model.source.checkpoint import release
from blockq.worker.model.stock import private
from blockq.worker.model.stock.pretrained import load_whole
from blockq.worker.model.stock.stand_in import StandIn, StoredMatrix
from blockq.worker.model.stock.unused import is_of_other_senses


def assemble(
    kind: Any,
    config: Any,
    weights: Mapping[str, Weight],
    dtype: torch.dtype | None,
    *,
    converts: bool = True,
) -> Any:
    """A quantized matrix becomes a stand-in. With no `dtype`, so does every other one: the model
    then computes in float32, slowly, and all its matrices stay as they are stored. Unless it
    `converts`, so do those that are stored in another dtype, until they are moved to a GPU."""
    wanted = dtype or torch.float32
    casts = not private.keeps_float32(kind, wanted)  # else transformers knows which ones to cast
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}
    for name, weight in weights.items():
        if isinstance(weight, Tensor) and (
            (dtype and (converts or weight.dtype == dtype)) or not _is_plain_matrix(name, weight)
        ):
            tensors[name] = weight.to(wanted) if casts and weight.is_floating_point() else weight
            release(weight)
        else:
            # transformers finds its place. It takes no memory, and is known by its address.
            tensors[name] = torch.zeros((), dtype=wanted).expand(weight.shape)
            names[tensors[name].data_ptr()] = name
    module = load_whole(kind, None, config=config, state_dict=dict(tensors), dtype=wanted)
    placed: dict[str, Tensor] = {}  # tied layers get the same
    for owner in module.modules():
        if found := names.get(getattr(owner._parameters.get("weight"), "data_ptr", int)()):
            if found not in placed:
                placed[found] = _parameter(owner, weights[found], tensors[found])
            owner._parameters["weight"] = placed[found]
    if lost := sorted(set(names.values()) - placed.keys()):
        raise ValueError(f"{lost[0]} is not the weight of a plain linear layer")
    module.config.dtype = dtype
    return module.eval().requires_grad_(False)


def assembled_fingerprint(module: Any) -> str:
    """A hash of every weight's name and shape, and of a few of its rows."""
    digest = hashlib.sha256()
    for name, weight in sorted(module.named_parameters()):
        digest.update(f"{name}{tuple(weight.shape)}".encode())
        rows = torch.tensor([0, len(weight) // 2, len(weight) - 1] if weight.dim() else [])
        if isinstance(weight, StandIn) and isinstance(weight.matrix, StoredMatrix):
            sample = weight.matrix.look_up(rows)
        else:
            sample = weight if weight.dim() < 2 else weight[rows].flatten()[: 1 << 16]
        digest.update(sample.float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _parameter(owner: nn.Module, weight: Weight, like: Tensor) -> Tensor:
    """Any other module, such as a router, is small, and uses its weight in its own way."""
    if isinstance(owner, nn.Linear | nn.Embedding):
        return StandIn(StoredMatrix(weight), like)
    floats = weight.floats() if isinstance(weight, GroupedWeight) else weight
    return nn.Parameter(floats.to(like.dtype), requires_grad=False)


def _is_plain_matrix(name: str, weight: Tensor) -> bool:
    endings = ("_proj.weight", "_tokens.weight", "head.weight")
    return weight.dim() == 2 and name.endswith(".weight" if is_of_other_senses(name) else endings)
