"""The files of a model, in a folder or on the hub."""

import json
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import get_cached_repo_tree, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Files:
    """Those of a folder, or of a model on the hub. The cache is tried first."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = path if (path := Path(name).expanduser()).is_dir() else None

    def at_hand(self, *parts: str) -> Path | None:
        """Without asking the hub."""
        if self.folder:
            return path if (path := self.folder / _inside(parts)).is_file() else None
        found = try_to_load_from_cache(self.name, _inside(parts))
        return Path(found) if isinstance(found, str) else None

    def has_weights(self) -> bool:
        """Those of a whole model, at hand."""
        return any(map(self.at_hand, _WEIGHTS))

    def has(self, *parts: str) -> bool | None:
        """Without asking the hub. None if the cache does not tell."""
        if self.folder or try_to_load_from_cache(self.name, _inside(parts)) is not None:
            return self.at_hand(*parts) is not None
        with suppress(CachedRepoTreeNotFoundError):
            return any(file.path == _inside(parts) for file in get_cached_repo_tree(self.name))
        return None

    def find(self, *parts: str) -> Path | None:
        """None if the model has no such file. A file that is only not cached is never taken so."""
        if (path := self.at_hand(*parts)) or self.has(*parts) is False:
            return path
        snapshot = config.parent if (config := self.at_hand("config.json")) else None
        try:
            # Of the cached revision: asking for the newest would have all the weights fetched anew.
            revision = snapshot.name if snapshot else None
            return Path(hf_hub_download(self.name, _inside(parts), revision=revision))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            # A mirror may say 404 without the hub's word for it.
            if getattr(getattr(error.__cause__, "response", None), "status_code", 0) == 404:
                if snapshot:
                    _note_absence(snapshot, _inside(parts))
                return None
            if not (snapshot and self.has_weights()):
                raise
        raise ConnectionError(
            f"its {_inside(parts)} is not in the cache, and the hub is out of reach. Start once "
            f"with the network, or, to use the files as they are, give the folder {snapshot}"
        )

    def read(self, *parts: str) -> Any:
        """Empty if the model has no such file."""
        try:
            return json.loads(path.read_bytes()) if (path := self.find(*parts)) else {}
        except ValueError as error:
            raise ValueError(f"{_inside(parts)} is not JSON: {error}") from None


def _note_absence(snapshot: Path, name: str) -> None:
    """Where the hub's client would, so that later starts need no network."""
    with suppress(OSError):  # the cache may be read-only
        mark = snapshot.parents[1] / ".no_exist" / snapshot.name / name
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def _inside(parts: tuple[str, ...]) -> str:
    path = PurePosixPath(*parts)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"modules.json names {str(path)!r}, which is outside the model")
    return str(path)
