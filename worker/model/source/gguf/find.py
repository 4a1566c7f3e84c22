"""Finds the GGUF file that `--model` names: FILE, FOLDER, FOLDER:TYPE or REPO:TYPE."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files

from blockq.worker.model.source.hub import local_folder

logger = logging.getLogger(__name__)

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_ON_THE_HUB = re.compile(r"\w[\w.-]*/[\w.-]+")


def find_gguf(model: str) -> list[Path]:
    """The file's parts in order, or none if that is another kind of model. Raises ValueError."""
    path = Path(model).expanduser()
    if path.is_file():
        return _present(path.parent, path.name)
    if path.is_dir():
        names = [] if (path / "config.json").exists() else _names_in(path)
        return _present(path, _choose(names, "")) if names else []
    place, _, wish = model.rpartition(":")
    if not place or not wish:
        if model.lower().endswith(".gguf"):
            raise ValueError("that file does not exist; for one on the hub, write REPO:FILE")
        return []
    if (folder := Path(place).expanduser()).is_dir():
        return _present(folder, _choose(_names_in(folder), wish))
    return _from_hub(place, wish) if _ON_THE_HUB.fullmatch(place) else []


def _from_hub(repo: str, wish: str) -> list[Path]:
    """Tries the cache first, so that a file once fetched starts with no network."""
    with suppress(OSError, ValueError):
        snapshot = local_folder(repo)
        return _present(snapshot, _choose(_names_in(snapshot), wish))
    name = _choose(list_repo_files(repo), wish)
    logger.info("fetching %s of %s from the hub", name, repo)
    return [Path(hf_hub_download(repo, part)) for part in _parts(name)]


def _names_in(folder: Path) -> list[str]:
    paths = [*folder.glob("*.gguf"), *folder.glob("*/*.gguf")]
    return [path.relative_to(folder).as_posix() for path in paths]


def _choose(names: Iterable[str], wish: str) -> str:
    """The first part of the one model whose name is `wish` or ends in it."""
    models = {_parts(name)[0] for name in names if name.endswith(".gguf") and "mmproj" not in name}
    if not models:
        raise ValueError("it holds no GGUF file")
    ending = re.compile(rf"(^|[-./_]){re.escape(wish)}(\.gguf)?$" if wish else "", re.IGNORECASE)
    fitting = [name for name in models if name == wish or ending.search(_PART.sub(".gguf", name))]
    if wish and fitting:  # `Q4_K` means x-Q4_K.gguf rather than x-UD-Q4_K.gguf
        shortest = min(map(len, fitting))
        fitting = [name for name in fitting if len(name) == shortest]
    if len(fitting) != 1:
        problem = "several GGUF files fit" if fitting else f"it has no GGUF file of type {wish}"
        raise ValueError(
            f"{problem}; after a colon, name one of {', '.join(sorted(fitting or models))}"
        )
    return fitting[0]


def _parts(name: str) -> list[str]:
    if not (match := _PART.search(name)) or not (count := int(match[1])):
        return [name]
    return [f"{name[: match.start()]}-{n:05}-of-{count:05}.gguf" for n in range(1, count + 1)]


def _present(folder: Path, name: str) -> list[Path]:
    paths = [folder / part for part in _parts(name)]
    if missing := [path for path in paths if not path.is_file()]:
        raise ValueError(f"its part {missing[0].name} is missing")
    return paths
