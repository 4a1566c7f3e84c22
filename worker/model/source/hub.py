"""The files of a model, in a folder or on the hub."""

import json
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import (
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class ModelFiles:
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
        name, config = _inside(parts), self.at_hand("config.json")
        # Of the cached revision: asking for the newest would have all the weights fetched anew.
        revision = config.parent.name if config else None
        try:
            if config and self.has_weights():
                self._ask_once(config.parent, name)
            return Path(hf_hub_download(self.name, name, revision=revision))
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            if not (_says_absent(error) or _says_absent(error.__cause__)):
                raise
        if config:
            _note_absence(config.parent, name)
        return None

    def read(self, *parts: str) -> Any:
        """Empty if the model has no such file."""
        try:
            return json.loads(path.read_bytes()) if (path := self.find(*parts)) else {}
        except ValueError as error:
            raise ValueError(f"{_inside(parts)} is not JSON: {error}") from None

    def _ask_once(self, snapshot: Path, name: str) -> None:
        """A download would try for half a minute, at each start of a machine with no network."""
        try:
            get_hf_file_metadata(hf_hub_url(self.name, name, revision=snapshot.name))
        except Exception as error:  # the hub's client and its transport share no base class
            if _says_absent(error):
                raise
            raise ConnectionError(
                f"its {name} is not in the cache, and the hub is out of reach. Start once with "
                f"the network; or, if the model has no such file, give its folder: {snapshot}"
            ) from error


def _says_absent(error: BaseException | None) -> bool:
    """Of a file. A mirror may say 404 without the hub's word for what is missing."""
    status = getattr(getattr(error, "response", None), "status_code", 0)
    return status == 404 and not isinstance(error, RepositoryNotFoundError | RevisionNotFoundError)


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
