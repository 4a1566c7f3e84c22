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

_VERSION, _STATE_VERSION = "2", "3"
# The name and the dtype, by version.
_KEY_TENSORS = {"1": ("tokens", "<i4"), "2": ("keys", "<i8"), "3": ("keys", "<i8")}
_CHECKSUMS = {"pages": "crc32", "state": "state_crc32"}
_HEADER_BYTES = 1024  # at most


class FileFormat:
    """Names, reads and writes the files of one model."""

    def __init__(self, model_key: str) -> None:
        """`model_key` names all that KV depends on, besides the keys."""
        self._prefixes = {
            version: hashlib.sha256(f"{version} {model_key}".encode()).hexdigest()[:16] + "-"
            for version in _KEY_TENSORS
        }

    def is_of_this_model(self, name: str) -> bool:
        return name.startswith(tuple(self._prefixes.values())) and name.endswith(SUFFIX)

    def name(self, keys: Keys, *, with_state: bool) -> str:
        return self._name(keys, _STATE_VERSION if with_state else _VERSION)

    def read_keys(self, path: Path) -> tuple[Keys, bool]:
        """And whether they are a named prompt."""
        with safe_open(path, "pt") as file:
            return self._checked_keys(path, file), file.metadata()["kind"] == "named"

    def read_tensors(self, path: Path, *wanted: str) -> list[Tensor]:
        """Of `pages` and `state`, mapped into memory."""
        with safe_open(path, "pt") as file:
            self._checked_keys(path, file)
            tensors = [file.get_tensor(each) for each in wanted]
            for each, tensor in zip(wanted, tensors, strict=True):
                if _checksum(tensor) != file.metadata()[_CHECKSUMS[each]]:
                    raise ValueError("its checksum is wrong")
        return tensors

    def _name(self, keys: Keys, version: str) -> str:
        digest = hashlib.sha256(np.array(keys, _KEY_TENSORS[version][1]).tobytes()).hexdigest()
        return f"{self._prefixes[version]}{digest[:32]}{SUFFIX}"

    def _checked_keys(self, path: Path, file: Any) -> Keys:
        version = file.metadata()["version"]
        keys = tuple(file.get_tensor(_KEY_TENSORS[version][0]).tolist())
        if self._name(keys, version) != path.name:
            raise ValueError("its content does not match its name")
        return keys


def file_size(keys: Keys, pages: Tensor, state: Tensor | None) -> int:
    return _HEADER_BYTES + 8 * len(keys) + pages.nbytes + (0 if state is None else state.nbytes)


def write_file(path: Path, keys: Keys, pages: Tensor, named: bool, state: Tensor | None) -> None:
    pages, kind = pages.contiguous(), "named" if named else "conversation"
    tensors = {"keys": torch.tensor(keys, dtype=torch.int64), "pages": pages}
    metadata = {"version": _VERSION, "kind": kind, "crc32": _checksum(pages)}
    if state is not None:
        tensors["state"] = state
        metadata |= {"version": _STATE_VERSION, "state_crc32": _checksum(state)}
    save_file(tensors, path, metadata)


def _checksum(tensor: Tensor) -> str:
    """Of the shape and dtype too, which a damaged header could change."""
    header = zlib.crc32(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    return f"{zlib.crc32(tensor.view(torch.uint8).numpy().data, header):08x}"
