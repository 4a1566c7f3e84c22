"""The files that a folder, a glob, a URL or a saved Hugging Face dataset stands for, in order."""

import glob
import logging
import mimetypes
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import msgspec

from blockq.producer.tables.read.source import format_by_suffix, suffix_of
from blockq.producer.tables.urls import naming_url, open_url, shown_url
from blockq.protocol.errors import SetupError, listed
from blockq.settings.temporary import naming_full_disk

log = logging.getLogger(__name__)

_DESCRIPTION = re.compile(
    r"_?(readme|licen[cs]e|copying|notice|citation|changelog)([-_.].*)?"
    r"|_?(notes|(dataset[-_])?(infos?|meta(data)?)|schema|manifest|config|\w+sums)"
)
_NO_TABLES = frozenset(
    {".md", ".rst", ".pdf", ".html", ".cff", ".webp", ".yaml", ".yml", ".toml"}
    | {".py", ".pyc", ".sh", ".ipynb", ".crc", ".md5", ".sha256", ".lock"}
)


class _DataFile(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    """The `state.json` that `save_to_disk` writes."""

    shards: list[_DataFile] = msgspec.field(name="_data_files")


class _Splits(msgspec.Struct):
    splits: list[str]


def find_files(origin: str, skipped: Path | None) -> list[str]:
    """`skipped` is the run's own output, which may lie among them."""
    if os.path.isdir(origin):
        if not (files := _in_dataset(Path(origin)) or _in_folder(origin, skipped)):
            raise _no_format(origin)
        return files
    if os.path.exists(origin) or not glob.has_magic(origin):
        return [origin]
    matches = sorted(glob.glob(os.path.expanduser(origin), recursive=True), key=_natural)
    matches = [name for name in matches if not (lies_in(name, skipped) or _is_hidden(name))]
    entered = {folder for name in matches for folder in Path(name).parents}  # as by `**`
    files = []
    for name in matches:
        if not os.path.isdir(name):
            files.append(name)
        elif Path(name) not in entered:
            files += _in_dataset(Path(name)) or _in_folder(name, skipped)
    if not files:
        raise SetupError(f"no file matches {origin}")
    return files


def lies_in(name: str, output: Path | None) -> bool:
    """`output` is a file, or a folder of shards."""
    return output is not None and Path(name).resolve().is_relative_to(output)


def partition_of(file: str, root: str) -> dict[str, str | None]:
    """The columns that Spark and pandas keep in the names of folders, as in `year=2024/`."""
    folders = Path(os.path.relpath(file, root)).parts[:-1]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:])
    return {name: None if text == "__HIVE_DEFAULT_PARTITION__" else text for name, text in pairs}


def fetch(url: str, folder: str) -> str:
    """Copy what a URL such as `s3://bucket/rows/` names, since an input is read several times.

    Returns the path or glob that stands for it in the folder.
    """
    with naming_url("read", url):
        store, path = open_url(url, "reading a URL")
        plain = path.partition("?")[0]
        if "*" in plain:
            root, pattern = posixpath.dirname(plain.partition("*")[0]), "**"
            files = [name for name in store.glob(path) if store.isfile(name)]
        elif store.isfile(path):
            root, pattern = posixpath.split(plain)
            files = [path]
        else:
            root, pattern, files = path, "", store.find(path)
        if not files:
            raise FileNotFoundError("there is no such file")
        for name in files:
            target = Path(folder, posixpath.relpath(name.partition("?")[0], root or ".")).resolve()
            if target.is_relative_to(Path(folder).resolve()):
                with naming_full_disk(f"a copy of {shown_url(url)}"):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    store.get_file(name, str(target))
    return os.path.join(folder, pattern)


def _in_dataset(folder: Path) -> list[str]:
    """Empty for any other folder. Those of a dataset also hold caches, which are not its rows."""
    try:
        if (index := folder / "dataset_dict.json").is_file():
            splits = msgspec.json.decode(index.read_bytes(), type=_Splits).splits
            if len(splits) != 1:
                raise SetupError(
                    f"{folder} has the splits {listed(splits)}; "
                    f"give one, as in {folder / (splits or ['train'])[0]}"
                )
            folder = folder / splits[0]
        if (index := folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            shards = msgspec.json.decode(index.read_bytes(), type=_SavedState).shards
            return [str(folder / shard.filename) for shard in shards]
    except msgspec.DecodeError as error:
        raise SetupError(f"{index} is damaged: {error}") from None
    return []


def _in_folder(folder: str, skipped: Path | None) -> list[str]:
    """Raises SetupError rather than leave out a file that may hold rows."""
    found = sorted(_walk(folder, set()), key=_natural)
    found = [name for name in found if not lies_in(name, skipped)]
    data = [name for name in found if not _is_companion(name)]
    examples = {kind: name for name in data or found if (kind := format_by_suffix(name))}
    if not examples and not data:
        return []
    if not examples:
        raise _no_format(folder)
    kind, example = next(iter(examples.items()))
    ending = suffix_of(example) + ".gz" * example.endswith(".gz")
    way_out = f"choose with a glob, as in '{os.path.join(folder, '*' + ending)}'"
    inside = {name: os.path.relpath(name, folder) for name in found}
    # Spark and Delta Lake keep unfinished shards and their logs under such names.
    private = [inside[name] for name in data if any(map(_is_private, Path(inside[name]).parts))]
    if len(examples) > 1:
        names = listed([inside[name] for name in examples.values()])
        raise SetupError(
            f"{folder} holds files of several formats ({', '.join(examples)}), such as {names}; "
            + way_out
        )
    if unread := private or [inside[name] for name in data if not format_by_suffix(name)]:
        cause = "a name that starts with _" if private else "no known format"
        raise SetupError(
            f"{folder} holds {listed(unread, 5)}, with {cause}, which would not be read; " + way_out
        )
    if others := [inside[name] for name in found if format_by_suffix(name) != kind]:
        log.info("in %s, leaving out %s", folder, listed(others, 5))
    return [name for name in found if format_by_suffix(name) == kind]


def _no_format(folder: str) -> SetupError:
    return SetupError(f"{folder} holds no file of a known format; name the files with a glob")


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    """Also into linked folders, but into each only once."""
    seen.add(os.path.realpath(folder))
    for entry in sorted(os.scandir(folder), key=os.DirEntry.is_symlink):
        if not entry.is_dir():
            yield from () if _is_hidden(entry.path) else [entry.path]
        elif not entry.name.startswith(".") and os.path.realpath(entry) not in seen:
            yield from _walk(entry.path, seen)


def _is_hidden(path: str) -> bool:
    """Or the `~$` lock of an open workbook, or a marker such as Spark's `_SUCCESS`."""
    name = os.path.basename(path)
    return name.startswith((".", "~$")) or (_is_private(name) and "." not in name)


def _is_private(name: str) -> bool:
    return name.startswith("_") and "=" not in name


def _is_companion(path: str) -> bool:
    """Whether it is known to be something that lies beside tables, and holds no rows."""
    name, suffix = os.path.basename(path).lower(), suffix_of(path)
    if suffix in ("", ".txt", ".json"):
        return bool(_DESCRIPTION.fullmatch(name.removesuffix(suffix)))
    media = (mimetypes.guess_type(name)[0] or "").startswith(("image/", "audio/", "video/"))
    return media or suffix in _NO_TABLES or name in ("thumbs.db", "desktop.ini")


def _natural(name: str) -> list[str | int]:
    """`part-2` comes before `part-10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]
