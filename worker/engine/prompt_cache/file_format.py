"""One file of the prompt cache. Only this module knows the versions of its format.

A file is named `<model key>-<hash of its keys>.safetensors`. It holds the tensors `keys` (the
tokens, as their namespace has them) and `pages`, and in its metadata `version`, `kind` (`named` or
`conversation`) and `crc32` of `pages`.

Version 3 is written only for a model with recurrent layers. It adds the tensor `state`, as it is
after the last key, and that tensor's `state_crc32`. Such a file is of use only as a whole.

Version 1 knew no namespaces, and holds plain `tokens`, which are the keys of the shared namespace.
It is read in place and never rewritten, since the folder may be read-only.
"""

import hashlib
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from blockq.worker.scheduling.memory.prefixes import Keys

SUFFIX = ".safetensors"
NAME_PATTERN = r"[0-9a-f]{16}-[0-9a-f]{32}" + re.escape(SUFFIX)
# What reading a damaged or missing file can raise.
UNREADABLE = (
    OSError,
    SafetensorError,
    ValueError,
    KeyError,
    TypeError,
    RuntimeError,
    OverflowError,
)

# The name and the dtype, by version.
_KEY_TENSORS = {"1": ("tokens", "<i4"), "2": ("keys", "<i8"), "3": ("keys", "<i8")}
_CHECKSUMS = {"pages": "crc32", "state": "state_crc32"}
_HEADER_BYTES = 1024  # at most


class FileFormat:
    """Names, reads and writes the files of one model."""

    def __init__(self, model_key: str, with_state: bool) -> None:
        """`model_key` names all that KV depends on, besides the keys."""
        self._version = "3" if with_state else "2"  # that it writes
        self._tensors = ("pages", "state") if with_state else ("pages",)
        self._prefixes = {
            version: hashlib.sha256(f"{version} {model_key}".encode()).hexdigest()[:16] + "-"
            for version in _KEY_TENSORS
        }

    def is_of_this_model(self, name: str) -> bool:
        return name.startswith(tuple(self._prefixes.values())) and name.endswith(SUFFIX)

    def name(self, keys: Keys, version: str = "") -> str:
        version = version or self._version
        digest = hashlib.sha256(np.array(keys, _KEY_TENSORS[version][1]).tobytes()).hexdigest()
        return f"{self._prefixes[version]}{digest[:32]}{SUFFIX}"

    def read_keys(self, path: Path) -> tuple[Keys, bool]:
        """And whether they are a named prompt."""
        with safe_open(path, "pt") as file:
            return self._checked_keys(path, file), file.metadata()["kind"] == "named"

    def read_tensors(self, path: Path) -> list[Tensor]:
        """The pages, and the state if the model has one, mapped into memory."""
        with safe_open(path, "pt") as file:
            self._checked_keys(path, file)
            tensors = [file.get_tensor(each) for each in self._tensors]
            for each, tensor in zip(self._tensors, tensors, strict=True):
                if _checksum(tensor) != file.metadata()[_CHECKSUMS[each]]:
                    raise ValueError("its checksum is wrong")
        return tensors

    def write(self, path: Path, keys: Keys, tensors: list[Tensor], named: bool) -> None:
        content = {"keys": torch.tensor(keys, dtype=torch.int64)}
        metadata = {"version": self._version, "kind": "named" if named else "conversation"}
        for each, tensor in zip(self._tensors, tensors, strict=True):
            content[each] = tensor.contiguous()
            metadata[_CHECKSUMS[each]] = _checksum(content[each])
        save_file(content, path, metadata)

    def _checked_keys(self, path: Path, file: Any) -> Keys:
        version = file.metadata()["version"]
        keys = tuple(file.get_tensor(_KEY_TENSORS[version][0]).tolist())
        if self.name(keys, version) != path.name:
            raise ValueError("its content does not match its name")
        return keys


def file_size(keys: Keys, tensors: list[Tensor]) -> int:
    return _HEADER_BYTES + 8 * len(keys) + sum(tensor.nbytes for tensor in tensors)


def _checksum(tensor: Tensor) -> str:
    """Of the shape and dtype too, which a damaged header could change."""
    header = zlib.crc32(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    return f"{zlib.crc32(tensor.view(torch.uint8).numpy().data, header):08x}"
