"""What the name after `-o` stands for: which files, in which folder, and where the journal lies."""

import hashlib
import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from blockq.producer.job.output.folders import Folder, LocalFolder, RemoteFolder
from blockq.producer.tables.read.inputs import Input
from blockq.producer.tables.urls import is_url, shown_url
from blockq.protocol.codec import digest
from blockq.protocol.errors import SetupError
from blockq.protocol.values import mended
from blockq.settings.folders import state_dir

COMPLETE = "_SUCCESS"  # the empty file by which Spark and others know that all shards are there
_SHARD = re.compile(r"part-\d+[-.].*")
_KEEP_SECONDS = 30 * 86_400


class Place:
    """A file, or with no `file`, a folder of shards. It touches nothing."""

    folder: Folder
    file: str | None
    path: Path | None  # unless it is behind a URL
    journal_path: Path
    record_name: str  # only behind a URL

    def __init__(self, name: str) -> None:
        name = name.removeprefix("file://")
        self.name = shown_url(name) if is_url(name) else name
        self._digests: dict[str, str] = {}
        if is_url(name):
            self._at_url(name)
        else:
            self._at_path(name)

    @property
    def address(self) -> str:
        """The same from any working directory."""
        return mended(str(self.path or self.name.rstrip("/")))

    def files(self) -> dict[str, int]:
        """The sizes of those that are there, and that a run would replace."""
        if self.file is None:
            return {n: size for n, size in self.folder.sizes().items() if _SHARD.fullmatch(n)}
        size = self.folder.size(self.file)
        return {} if size is None else {self.file: size}

    def other_files(self) -> list[str]:
        """In a folder of shards."""
        names = self.folder.sizes() if self.file is None else ()
        return sorted(n for n in names if not (_SHARD.fullmatch(n) or n[0] == "." or n == COMPLETE))

    def digest(self, name: str) -> str:
        """Of a file as it was before the run."""
        if name not in self._digests:
            content = hashlib.sha256()
            with self.folder.open(name) as file:
                while block := file.read(1 << 20):
                    content.update(block)
            self._digests[name] = content.hexdigest()
        return self._digests[name]

    def origin(self, source: Input) -> bytes:
        return source.seen_from(self.path.parent) if self.path else source.identity()

    def check(self, source: Input) -> None:
        """Raises SetupError if not even --overwrite lets a run of that input write here."""
        if self.path is None:
            if any(_covers(shown_url(url).rstrip("/"), self.address) for url in source.urls):
                raise SetupError(f"{self.name} would be read as input; give another name")
            return
        folder = self.path.parent if self.file else self.path
        if any(source.includes(folder / name) for name in self.files()):
            raise SetupError(f"{self.name} is the input; give another name for the output")
        if not self.path.parent.is_dir():
            raise SetupError(
                f"cannot write {self.name}: there is no folder {Path(self.name).parent}"
            )
        if self.file is None and self.path.exists() and not self.path.is_dir():
            raise SetupError(f"{self.name} is a file, and not a folder; give another name")

    def _at_path(self, name: str) -> None:
        self.path = path = Path(name).resolve()
        self.journal_path = sidecar(path)
        if not (os.path.basename(name) in ("", ".") or path.is_dir()):
            self.folder = LocalFolder(path.parent, f".{path.name}.blockq-part")
            self.file = path.name
            return
        self.folder, self.file = LocalFolder(path, ".blockq-part"), None
        # Beside it where that can be, since Polars reads no folder that holds another kind of file.
        inside = path / ".blockq"
        alone = os.path.ismount(path) or (path.is_dir() and not os.access(path.parent, os.W_OK))
        if alone or inside.exists():
            self.journal_path = inside

    def _at_url(self, url: str) -> None:
        self.path = None
        self.journal_path = runs_dir() / digest(os.fsencode(self.address))
        folder = RemoteFolder(url, of_file=True)
        name = folder.last_name
        if url.endswith("/") or not folder.has_parent or folder.is_folder(name):
            self.folder, self.file = RemoteFolder(url, of_file=False), None
        else:
            self.folder, self.file = folder, name
        # The journal stays on this machine, so the record of what was run needs a file of its own.
        self.record_name = f".{name}.blockq.json"
        if self.file is None and folder.has_parent:
            self.record_name = f"../{self.record_name}"


def sidecar(path: Path) -> Path:
    return path.parent / f".{path.name}.blockq"


def output_beside(journal_path: Path) -> Path | None:
    """None if it is no `sidecar`."""
    found = re.fullmatch(r"\.(.+)\.blockq", journal_path.name, re.DOTALL)
    return journal_path.with_name(found[1]) if found else None


def earlier_output(name: str | None, inputs: Collection[str]) -> Path | None:
    """The file or the folder of this name, if a run has made it, and it is not all the input."""
    if not name or is_url(name.removeprefix("file://")):
        return None
    place = Place(name)
    if place.path and inputs and all(Path(e).resolve().is_relative_to(place.path) for e in inputs):
        return None
    return place.path if place.journal_path.exists() else None


def runs_dir() -> Path:
    """Of the journals that cannot lie beside their outputs."""
    return state_dir() / "runs"


def prepare_runs_dir() -> None:
    runs_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    for old in runs_dir().iterdir():
        with suppress(FileNotFoundError):
            if old.stat().st_mtime < time.time() - _KEEP_SECONDS:
                old.unlink()


def _covers(read: str, written: str) -> bool:
    return (
        fnmatchcase(written, read)
        or f"{written}/".startswith(f"{read}/")
        or (read.startswith(f"{written}/") and bool(_SHARD.fullmatch(read[len(written) + 1 :])))
    )
