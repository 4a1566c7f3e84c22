"""Which model some files hold, found without loading it and without torch or the network.

An identity covers every byte of the weights, and the files that say how to prompt and run them.
"""

import hashlib
import json
import mmap
import os
import re
import struct
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from blockq.protocol.catalog import ServedModel
from blockq.protocol.codec import digest
from blockq.settings.engine import EngineSettings
from blockq.worker.model.source.gguf.find import find_gguf
from blockq.worker.model.source.hub import local_folder
from blockq.worker.model.source.memo import Memo

# Only files that loading fetches: a cache that holds more of a repository has the same model.
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_POOLING = ("modules.json", "config_sentence_transformers.json")
_MODULE = ("config.json", "sentence_bert_config.json", *_TOKENIZER)
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_GGUF_TEMPLATE = b"tokenizer.chat_template"
_GGUF_HEADER_BYTES = 64 << 20  # several times what the largest vocabulary takes
_REMEMBERED_BYTES = 32 << 20  # a smaller file is quickly read again
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file system


def read_model(settings: EngineSettings) -> ServedModel | None:
    """All but its `kinds`, which only loading tells. None if some file is absent or unreadable."""
    try:
        files, chat = _model_files(settings.model)
        identities = {settings.model: (own := _identity(files))}
        for name, place in settings.adapters.items():
            identities[name] = f"{own}+{_identity(_adapter_files(local_folder(place)))}"
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # loading will say why
        return None
    names = settings.model, (), tuple(settings.adapters), settings.aliases
    return ServedModel(*names, identities, chat, _revision(files[0]))


def _revision(file: Path) -> str:
    """The commit, of a file in the hub's cache."""
    snapshots = (folder for folder in file.parents if folder.parent.name == "snapshots")
    return next((each.name for each in snapshots if re.fullmatch("[0-9a-f]{40}", each.name)), "")


def _model_files(name: str) -> tuple[list[Path], bool]:
    """With whether they hold a chat template. The model may be an adapter, which names its base."""
    folder = None if _gguf_parts(name) else local_folder(name)
    if not folder or _weights(folder) or not (config := _read(folder / _ADAPTER_CONFIG)):
        return _base_files(name)
    files, chat = _base_files(config["base_model_name_or_path"])
    files += _adapter_files(folder)
    if all((folder / each).is_file() for each in _TOKENIZER[:2]):  # it replaces its model's
        return files + _present(folder, _TOKENIZER), _has_template(folder)
    return files, chat


def _base_files(name: str) -> tuple[list[Path], bool]:
    if parts := _gguf_parts(name):
        return parts, _gguf_has_template(parts[0])
    folder = local_folder(name)
    files, chat = _checkpoint_files(folder), _has_template(folder)
    of_processor = [] if chat else _present(folder, ["chat_template.json"])  # used only then
    return files + of_processor, chat or bool(of_processor)


def _gguf_parts(name: str) -> list[Path]:
    place, _, wish = name.rpartition(":")
    if place and not Path(name).expanduser().exists():
        name = f"{local_folder(place)}:{wish}"  # given a repository, it would download the file
    return find_gguf(name)


def _checkpoint_files(folder: Path) -> list[Path]:
    """In sentence-transformers' layout, each module has a folder, and perhaps weights."""
    modules = [folder / module["path"] for module in _read(folder / "modules.json")]
    first, *others = modules or [folder]
    if not ((first / "config.json").is_file() and _weights(first)):
        raise FileNotFoundError(first)
    files = _present(folder, _POOLING if modules else ["generation_config.json"])
    for module in (first, *others):
        files += _present(module, _MODULE) + _weights(module)
    return files


def _adapter_files(folder: Path) -> list[Path]:
    return [folder / _ADAPTER_CONFIG, _present(folder, _ADAPTER_WEIGHTS)[0]]


def _weights(folder: Path) -> list[Path]:
    """Those that transformers would choose."""
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        if index := _read(folder / f"{name}.index.json"):
            return [folder / shard for shard in sorted(set(index["weight_map"].values()))]
    return sorted(folder.glob("model*.safetensors"))  # quantized shards may come with no index


def _present(folder: Path, names: Iterable[str]) -> list[Path]:
    return [folder / name for name in names if (folder / name).is_file()]


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _has_template(folder: Path) -> bool:
    if (folder / "chat_template.jinja").is_file():
        return True
    return bool(_read(folder / "tokenizer_config.json").get("chat_template"))


def _gguf_has_template(path: Path) -> bool:
    """A key follows its length, so a search finds it without parsing the vocabulary before it."""
    key = struct.pack("<Q", len(_GGUF_TEMPLATE)) + _GGUF_TEMPLATE
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(key, 0, _GGUF_HEADER_BYTES) >= 0


def _identity(files: Sequence[Path]) -> str:
    with ThreadPoolExecutor(8, "digest") as pool:
        return digest("".join(pool.map(file_digest, files)).encode())


def file_digest(path: Path) -> str:
    """Its SHA-256. A large file is read only once, and one from the hub not at all."""
    blob = Path(os.readlink(path)) if path.is_symlink() else path
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name) and path.is_file():
        return blob.name  # the hub's cache names a large file by that hash
    found = path.stat()
    just_written = time.time_ns() - found.st_ctime_ns < _CLOCK_TICK_NS  # a next write may not show
    if just_written or found.st_size < _REMEMBERED_BYTES:
        return _sha256(path)
    # Copying can restore the time of modification, but never that of the last change.
    stamp = f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
    return _remembered(path.resolve(), stamp)


@cache  # a container may have nowhere to write
def _remembered(path: Path, stamp: str) -> str:
    memo = Memo("digests", str(path), stamp)
    if not (value := memo.read()):
        memo.write(value := _sha256(path))
    return value


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
