"""The folder of `--prompt-cache-dir`: one safetensors file for each run of tokens.

A file is named `<model key>-<hash of its keys>.safetensors`. It holds the tensors `keys` (the
tokens, as their namespace has them) and `pages`, and in its metadata `version`, `kind` (`named` or
`conversation`) and `crc32` of `pages`. Version 1 knew no namespaces, and holds plain `tokens`.

Version 3 is written only for a model with recurrent layers. It adds the tensor `state`, as it is
after the last key, and that tensor's `state_crc32`. Such a file is of use only as a whole.
"""

import hashlib
import logging
import os
import re
import tempfile
import time
import zlib
from bisect import insort
from contextlib import suppress
from pathlib import Path
from stat import S_ISVTX
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from blockq.protocol.errors import SetupError
from blockq.worker.scheduling.memory.prefixes import Keys, closest, longest_start

logger = logging.getLogger(__name__)

VERSION, STATE_VERSION = "2", "3"
# The name and the dtype, by version.
_KEY_TENSORS = {"1": ("tokens", "<i4"), "2": ("keys", "<i8"), "3": ("keys", "<i8")}

_CHECKSUMS = {"pages": "crc32", "state": "state_crc32"}

_OURS = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.safetensors(\.\w+\.tmp)?")
_FILE_MODE, _FOLDER_MODE = 0o600, 0o700  # a file holds the very tokens of somebody's prompt
_ABANDONED_SECONDS = 3600  # a temporary file this old was left by a killed worker
_RESCAN_SECONDS = 1.0  # a folder's time of change may be too coarse to show a new file
_UNREADABLE = (
    OSError,
    SafetensorError,
    ValueError,
    KeyError,
    TypeError,
    RuntimeError,
    OverflowError,
)


class PromptFolder:
    """Several workers may share one. A fault of the disk costs a warning, never a request."""

    def __init__(self, path: Path, model_key: str, limit_bytes: int, *, read_only: bool) -> None:
        """`model_key` names all that KV depends on, besides the keys."""
        self._path = path
        self._prefixes = {
            version: hashlib.sha256(f"{version} {model_key}".encode()).hexdigest()[:16] + "-"
            for version in _KEY_TENSORS
        }
        self._limit = limit_bytes
        self._read_only = read_only
        self._sorted: list[tuple[Keys, str]] = []
        self._named: dict[Keys, str] = {}
        self._seen: set[str] = set()  # bad files too, so that each draws one warning
        self._refused: set[str] = set()
        self._scanned = (0, 0.0)
        if read_only and not path.is_dir():
            logger.warning("the prompt cache %s is not a folder; there is nothing to read", path)
        elif not read_only:
            try:
                path.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=path).close()
            except OSError as error:
                raise SetupError(
                    f"--prompt-cache-dir {path} cannot be written ({error.strerror}); "
                    "choose another, or add --prompt-cache-ro"
                ) from None
            self._make_private()
            self._trim(0)
        self._scan()
        if not self._seen and any(_OURS.fullmatch(name) for name in self._names()):
            logger.warning(
                "the files in %s are for other weights, another dtype or another format; "
                "prompts will be computed again",
                path,
            )

    def named(self) -> list[Keys]:
        """The named prompts, the one used last first."""
        used = {}
        for keys, name in self._named.items():
            with suppress(OSError):
                used[keys] = (self._path / name).stat().st_mtime
        return sorted(used, key=used.__getitem__, reverse=True)

    def read(self, keys: Keys, at_least: int) -> tuple[int, Tensor] | None:
        """How many of `keys` the best file holds, and its pages, mapped into memory."""
        self._scan()
        while (found := closest(self._sorted, keys)) and found[0] >= at_least:
            shared, name = found
            if tensors := self._open(name, "pages"):
                return shared, tensors[0]
        return None

    def read_snapshot(self, keys: Keys, at_least: int) -> tuple[int, Tensor, Tensor] | None:
        """Of the longest file that is a start of `keys`: its length, its pages and its state."""
        self._scan()
        while (found := longest_start(self._sorted, keys)) and len(found[0]) >= at_least:
            if tensors := self._open(found[1], "pages", "state"):
                return len(found[0]), tensors[0], tensors[1]
        return None

    def _open(self, name: str, *wanted: str) -> list[Tensor] | None:
        try:
            with safe_open(self._path / name, "pt") as file:
                self._checked_keys(name, file)
                tensors = [file.get_tensor(each) for each in wanted]
                for each, tensor in zip(wanted, tensors, strict=True):
                    if _checksum(tensor) != file.metadata()[_CHECKSUMS[each]]:
                        raise ValueError("its checksum is wrong")
        except _UNREADABLE as error:
            self._reject(name, error)
            return None
        self._touch(name)
        return tensors

    def wants(self, keys: Keys, named: bool, version: str = VERSION) -> bool:
        """Whether to write these. If they are there already, they count as used."""
        if self._read_only:
            return False
        self._scan()
        if named and keys in self._named:
            self._touch(self._named[keys])
            return False
        name = self._name(keys, version)
        if not named and (found := closest(self._sorted, keys)) and found[0] == len(keys):
            return version == STATE_VERSION and found[1] != name
        return name not in self._refused

    def write(self, keys: Keys, pages: Tensor, named: bool, state: Tensor | None = None) -> None:
        version = VERSION if state is None else STATE_VERSION
        name, pages = self._name(keys, version), pages.contiguous()
        tensors = {"keys": torch.tensor(keys, dtype=torch.int64), "pages": pages}
        kind = "named" if named else "conversation"
        metadata = {"version": version, "kind": kind, "crc32": _checksum(pages)}
        if state is not None:
            tensors["state"], metadata["state_crc32"] = state, _checksum(state)
        size = sum(tensor.nbytes for tensor in tensors.values()) + 1024  # and the header
        temporary = self._path / f"{name}.{os.urandom(8).hex()}.tmp"
        try:
            if size > self._limit:
                raise OSError(f"its {size / 2**20:.1f} MiB are more than --prompt-cache-mb")
            self._path.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)
            self._trim(size)
            temporary.touch(_FILE_MODE)
            # No fsync: what a power cut leaves incomplete fails its checksum.
            save_file(tensors, temporary, metadata)
            temporary.chmod(_FILE_MODE)  # some releases of safetensors make the file anew
            temporary.replace(self._path / name)
        except (OSError, SafetensorError) as error:
            logger.warning("a prompt cannot be kept in %s: %s", self._path, error)
            if named:
                self._refused.add(name)
            with suppress(OSError):
                temporary.unlink()
            return
        self._forget({name})
        self._list(name, keys, named)

    def _make_private(self) -> None:
        """A folder that holds other files too, such as /tmp, is not ours to close."""
        names = self._names()
        ours = list(filter(_OURS.fullmatch, names))
        for path in (self._path / name for name in ours):
            with suppress(OSError):  # it is gone, or another user's
                if not path.is_symlink():
                    path.chmod(_FILE_MODE)
        with suppress(OSError):
            if len(ours) == len(names) and not self._path.stat().st_mode & S_ISVTX:
                self._path.chmod(_FOLDER_MODE)

    def _name(self, keys: Keys, version: str) -> str:
        digest = hashlib.sha256(np.array(keys, _KEY_TENSORS[version][1]).tobytes()).hexdigest()
        return f"{self._prefixes[version]}{digest[:32]}.safetensors"

    def _checked_keys(self, name: str, file: Any) -> Keys:
        version = file.metadata()["version"]
        keys = tuple(file.get_tensor(_KEY_TENSORS[version][0]).tolist())
        if self._name(keys, version) != name:
            raise ValueError("its content does not match its name")
        return keys

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._path)
        except OSError:
            return []

    def _scan(self) -> None:
        """Follow what other workers have added and removed."""
        changed, now = 0, time.monotonic()
        with suppress(OSError):
            changed = self._path.stat().st_mtime_ns
        if changed == self._scanned[0] and now - self._scanned[1] < _RESCAN_SECONDS:
            return
        self._scanned = changed, now
        prefixes = tuple(self._prefixes.values())
        names = {n for n in self._names() if n.startswith(prefixes) and n.endswith("tensors")}
        self._forget(self._seen - names)
        for name in names - self._seen:
            try:
                with safe_open(self._path / name, "pt") as file:
                    keys, kind = self._checked_keys(name, file), file.metadata()["kind"]
                self._list(name, keys, kind == "named")
            except _UNREADABLE as error:
                self._reject(name, error)

    def _list(self, name: str, keys: Keys, named: bool) -> None:
        self._seen.add(name)
        insort(self._sorted, (keys, name))
        if named:
            self._named[keys] = name

    def _forget(self, names: set[str]) -> None:
        if names & self._seen:
            self._seen -= names
            self._sorted = [entry for entry in self._sorted if entry[1] not in names]
            self._named = {held: name for held, name in self._named.items() if name not in names}

    def _reject(self, name: str, error: Exception) -> None:
        self._forget({name})
        path = self._path / name
        if os.path.exists(path):
            problem = f"is damaged ({error})" if os.access(path, os.R_OK) else "is another user's"
            logger.warning("%s %s, so it is not used", path, problem)
            self._seen.add(name)

    def _touch(self, name: str) -> None:
        if not self._read_only:
            with suppress(OSError):
                os.utime(self._path / name)

    def _trim(self, incoming: int) -> None:
        """Remove the files used longest ago, of any model, until `incoming` more bytes fit."""
        files, kept = [], set(self._named.values())
        for name in filter(_OURS.fullmatch, self._names()):
            with suppress(OSError):
                stat = (self._path / name).stat()
                if not name.endswith(".tmp"):
                    files.append((name in kept, stat.st_mtime, stat.st_size, name))
                elif time.time() - stat.st_mtime > _ABANDONED_SECONDS:
                    (self._path / name).unlink()
        excess = incoming + sum(size for _, _, size, _ in files) - self._limit
        for _, _, size, name in sorted(files):  # this model's named prompts last
            if excess <= 0:
                break
            with suppress(OSError):
                (self._path / name).unlink()
            self._forget({name})
            excess -= size


def _checksum(pages: Tensor) -> str:
    """Of the shape and dtype too, which a damaged header could change."""
    header = zlib.crc32(f"{pages.dtype} {tuple(pages.shape)}".encode())
    return f"{zlib.crc32(pages.view(torch.uint8).numpy().data, header):08x}"
