"""The folder of `--prompt-cache-dir`: one file for each run of tokens, within a size limit."""

import logging
import os
import re
import tempfile
import time
from bisect import insort
from contextlib import suppress
from pathlib import Path
from stat import S_ISVTX

from safetensors import SafetensorError
from torch import Tensor

from blockq.protocol.errors import SetupError
from blockq.worker.engine.prompt_cache.file_format import (
    NAME_PATTERN,
    UNREADABLE,
    FileFormat,
    file_size,
)
from blockq.worker.scheduling.memory.prefixes import Keys, closest, longest_start

logger = logging.getLogger(__name__)

_OURS = re.compile(NAME_PATTERN + r"(\.\w+\.tmp)?")
_FILE_MODE, _FOLDER_MODE = 0o600, 0o700  # a file holds the very tokens of somebody's prompt
_ABANDONED_SECONDS = 3600  # a temporary file this old was left by a killed worker
_RESCAN_SECONDS = 1.0  # a folder's time of change may be too coarse to show a new file


class PromptFolder:
    """Several workers may share one. A fault of the disk costs a warning, never a request."""

    def __init__(
        self,
        path: Path,
        model_key: str,
        limit_bytes: int,
        *,
        read_only: bool,
        with_state: bool = False,
    ) -> None:
        """The files are `with_state` if the model has recurrent layers."""
        self._path = path
        self._format = FileFormat(model_key, with_state)
        self._with_state = with_state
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

    def read(self, keys: Keys, at_least: int) -> tuple[int, list[Tensor]] | None:
        """How many of `keys` the best file holds, and its tensors. A state serves only whole."""
        self._scan()
        find = longest_start if self._with_state else closest
        while (found := find(self._sorted, keys)) and found[0] >= at_least:
            shared, name = found
            try:
                tensors = self._format.read_tensors(self._path / name)
            except UNREADABLE as error:
                self._reject(name, error)
            else:
                self._touch(name)
                return shared, tensors
        return None

    def wants(self, keys: Keys, named: bool) -> bool:
        """Whether to write these. If they are there already, they count as used."""
        if self._read_only:
            return False
        self._scan()
        if named and keys in self._named:
            self._touch(self._named[keys])
            return False
        name = self._format.name(keys)
        if not named and (found := closest(self._sorted, keys)) and found[0] == len(keys):
            # A longer file has the pages of these keys, but not the state after them.
            return self._with_state and found[1] != name
        return name not in self._refused

    def write(self, keys: Keys, tensors: list[Tensor], named: bool) -> None:
        name = self._format.name(keys)
        size = file_size(keys, tensors)
        temporary = self._path / f"{name}.{os.urandom(8).hex()}.tmp"
        try:
            if size > self._limit:
                raise OSError(f"its {size / 2**20:.1f} MiB are more than --prompt-cache-mb")
            self._path.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)
            self._trim(size)
            temporary.touch(_FILE_MODE)
            # No fsync: what a power cut leaves incomplete fails its checksum.
            self._format.write(temporary, keys, tensors, named)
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
        names = set(filter(self._format.is_of_this_model, self._names()))
        self._forget(self._seen - names)
        for name in names - self._seen:
            try:
                self._list(name, *self._format.read_keys(self._path / name))
            except UNREADABLE as error:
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
