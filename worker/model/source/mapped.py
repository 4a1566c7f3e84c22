"""Opens a checkpoint of floats for a GPU, so that its matrices go there straight from their files.

transformers would first copy into the host's memory all experts, to stack them, and all weights
that are stored in another dtype.
"""

import logging
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from blockq.worker.model.source import checkpoint
from blockq.worker.model.source.hub import ModelFiles, one_line
from blockq.worker.model.source.quantized.experts import has_numbered_experts
from blockq.worker.model.source.quantized.layers import has_experts, read_layers
from blockq.worker.model.stock.pretrained import read_config
from blockq.worker.model.stock.separate_experts import SeparateExperts

logger = logging.getLogger(__name__)


def fetch_safetensors(name: str) -> Path:
    """The folder that has them, of a folder or a repository."""
    if Path(name).is_dir():
        return Path(name)
    shards = checkpoint.shard_names(ModelFiles(name).read(checkpoint.INDEX))
    patterns = ["model*.safetensors", *shards, "generation_config.json"]
    return Path(snapshot_download(name, allow_patterns=patterns))


def read_mixture(name: str, config: Any) -> Any:
    """In the dtype of its files. None for any other model, and as `read_mapped`."""
    if not has_experts(config.get_text_config()) or hasattr(config, "quantization_config"):
        return None
    folder = fetch_safetensors(name)
    dtype = checkpoint.stored_dtype(folder) or config.dtype
    is_stacked = not has_numbered_experts(checkpoint.mapped(folder))
    return None if is_stacked or not dtype else read_mapped(folder, dtype)


def read_mapped(folder: Path, dtype: torch.dtype) -> Any:
    """For `move_weights`. None if only transformers can read it."""
    if hasattr(config := read_config(str(folder)), "quantization_config"):
        return None
    try:
        return read_layers(folder, config, dtype, converts=False)
    except ValueError as error:
        logger.debug("transformers reads the weights: %s", one_line(error))
        return None


def stacked_fingerprint(module: Any) -> str:
    """The `checkpoint.fingerprint` that it has with its experts in stacks, as on a CPU."""
    tensors: dict[str, checkpoint.Pieces] = {
        name: (own.shape, [own]) for name, own in module.named_parameters()
    }
    for owner, experts in module.named_modules():
        if isinstance(experts, SeparateExperts):
            mlps: Any = experts.describe()
            for name, _ in experts.named_parameters(owner):
                del tensors[name]
            count, (hidden, inner) = len(mlps.down), mlps.down[0].shape
            both = list(chain(*zip(mlps.gate, mlps.up, strict=True)))
            tensors[f"{owner}.gate_up_proj"] = (count, 2 * inner, hidden), both
            tensors[f"{owner}.down_proj"] = (count, hidden, inner), mlps.down
    return checkpoint.fingerprint_of(tensors)
