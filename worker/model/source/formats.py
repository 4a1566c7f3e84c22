"""A model in one of the formats that this package reads."""

import hashlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from blockq.worker.model.source import checkpoint
from blockq.worker.model.source.quantized.layers import read_quantized
from blockq.worker.model.stock.refusals import read_chat_tokenizer
from blockq.worker.model.stock.stand_in import StandIn, StoredMatrix


class ModelSource(ABC):
    path: Path  # of the folder, or of the first file
    config: Any

    @abstractmethod
    def tokenizer(self) -> Any: ...

    @abstractmethod
    def read(self, dtype: torch.dtype | None) -> Any:
        """The transformers model. With no `dtype`, its matrices stay as they are stored."""

    @abstractmethod
    def digest(self) -> str:
        """A hash of the config and of every byte of the weights."""


class QuantizedFolder(ModelSource):
    def __init__(self, folder: Path, config: Any) -> None:
        self.path, self.config = folder, config

    def tokenizer(self) -> Any:
        return read_chat_tokenizer(str(self.path))

    def read(self, dtype: torch.dtype | None) -> Any:
        module = read_quantized(self.path, self.config, dtype)
        if (self.path / "generation_config.json").is_file():
            module.generation_config = GenerationConfig.from_pretrained(self.path)
        return module

    def digest(self) -> str:
        return checkpoint.full_digest(self.path)


def fingerprint(module: Any) -> str:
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
