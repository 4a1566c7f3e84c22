"""A GGUF file as the source of a model."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from blockq.worker.model.source.formats import ModelSource
from blockq.worker.model.source.gguf.config import build_config
from blockq.worker.model.source.gguf.file import GgufFile
from blockq.worker.model.source.gguf.model import read_gguf
from blockq.worker.model.source.gguf.tokenizer import build_tokenizer


class GgufSource(ModelSource):
    def __init__(self, parts: Sequence[Path]) -> None:
        self._parts, self._file = parts, GgufFile(parts)
        self.path, self.config = parts[0], build_config(self._file)

    def tokenizer(self) -> Any:
        return build_tokenizer(self._file.metadata)

    def read(self, dtype: torch.dtype | None) -> Any:
        return read_gguf(self._file, dtype)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in self._parts:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()
