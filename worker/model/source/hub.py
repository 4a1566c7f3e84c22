"""The files of a model, in a folder or on the hub."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import (
    constants,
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

from blockq.protocol.errors import SetupError

logger = logging.getLogger(__name__)

Opened = TypeVar("Opened")

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def local_folder(name: str) -> Path:
    """That folder, or else the hub's cache of that repository. Raises OSError."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    repo = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    return repo / "snapshots" / (repo / "refs/main").read_text().strip()


def open_model(name: str, read: Callable[[str, str], Opened], subfolder: str = "") -> Opened:
    """Tries the cache before the hub, so that a model once fetched starts with no network.

    `read` gets a folder or a repository, and a subfolder of it, as transformers takes them.
    """
    files = ModelFiles(name)
    if files.folder:
        if not files.has(subfolder, "config.json"):
            raise SetupError(f"the folder {name!r} holds no config.json, so it is not a model")
        return read(str(files.folder / subfolder), "")
    if files.is_missing_folder:
        raise SetupError(f"the model folder {name!r} does not exist")
    try:
        return read(str(local_folder(name) / subfolder), "")
    except Exception as error:  # it may be absent, or there only in part
        cached = error.with_traceback(None)
    logger.info("fetching %s from the hub", name)
    try:
        return read(name, subfolder)
    except ConnectionError:
        if files.has_weights():  # what is wrong with them says more
            raise cached from None
        raise


@contextmanager
def loading(what: str, hint: str = "") -> Iterator[None]:
    """Turns whatever goes wrong into a SetupError of one line."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # transformers, the hub and the files' readers share no base class
        cause = f"{hint} ({one_line(error)})" if hint else one_line(error)
        raise SetupError(f"cannot load {what}: {cause}") from error


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


class ModelFiles:
    """Those of a folder, or of a model on the hub. The cache is tried first."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = path if (path := Path(name).expanduser()).is_dir() else None

    @property
    def is_missing_folder(self) -> bool:
        """No repository has such a name."""
        name = self.name
        return not self.folder and (name.startswith(("/", ".", "~")) or name.count("/") > 1)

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
