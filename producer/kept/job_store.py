"""`--job-store`: a folder or an fsspec URL, with the parts of kept jobs.

It holds `jobs/JOB/PART`, and an empty file `ids/ID` by which it is known under whatever path or URL
a runner reaches it. Runners that find it new at the same moment each add an id, and all of these
count. A store that has lost its ids is away, as a disk that is not mounted, and takes no parts.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from blockq.producer.tables.urls import is_url, open_url, require_libraries, shown_url
from blockq.protocol.errors import BlockqError, SetupError, shown

_WORD = re.compile(r"[\w-]{1,64}", re.ASCII)
_EMPTIED = "what it held is not there; bring that back, or restart the runner to begin anew"


class StoreTrouble(BlockqError):
    """The job store is full or away, for now."""


class JobStore:
    """Its calls raise StoreTrouble, and may take as long as its server likes."""

    def __init__(self, where: str) -> None:
        if is_url(where) and not where.startswith("file://"):
            self.name = shown_url(where)
            self._files: _Files = _Remote(where)
        else:
            self.name = os.path.abspath(os.path.expanduser(where.removeprefix("file://")))
            self._files = _Folder(Path(self.name))
        self.ids: list[str] = []  # empty until it has been reached
        self.trouble = ""  # of the last `find`
        self._where = where

    def find(self) -> None:
        """Learn its ids. It is made if it is not there, unless it has been seen before."""
        try:
            with self._explained("cannot be reached"):
                if not (ids := self._files.names("ids")) and not self.ids:
                    self._files.make()
                    self._files.write(f"ids/{os.urandom(12).hex()}", b"")
                    ids = self._files.names("ids")
                ids = sorted(filter(_WORD.fullmatch, ids))
                if not ids or not set(ids).issuperset(self.ids[:1]):
                    raise FileNotFoundError(_EMPTIED)
        except StoreTrouble as error:
            self.trouble = str(error)
            raise
        self.ids, self.trouble = ids, ""

    def put(self, job_id: str, name: str, part: bytes) -> None:
        if not self.ids or self.trouble:
            raise StoreTrouble(self.trouble or f"the job store {self.name} has not answered yet")
        with self._explained("takes no more"):
            self._files.write(_path(job_id, name), part)

    def get(self, job_id: str, name: str) -> bytes:
        with self._explained("cannot be read"):
            return self._files.read(_path(job_id, name))

    def delete(self, job_id: str) -> None:
        with self._explained("cannot delete"), suppress(FileNotFoundError):
            self._files.delete(_path(job_id))
        self.find()  # or else it only seemed to be gone

    @contextmanager
    def _explained(self, problem: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each kind of store has errors of its own
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            cause = shown_url(cause.replace(self._where, self.name))[:300]
            raise StoreTrouble(f"the job store {self.name} {problem}: {cause}") from None


def _path(*words: str) -> str:
    for word in words:
        if not _WORD.fullmatch(word):
            raise ValueError(f"{shown(word)} names no part")
    return "/".join(("jobs", *words))


class _Files(Protocol):
    def make(self) -> None:
        """Its two folders."""

    def names(self, folder: str) -> list[str]:
        """Empty if it is not there."""

    def write(self, path: str, content: bytes) -> None: ...

    def read(self, path: str) -> bytes: ...

    def delete(self, folder: str) -> None: ...


class _Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def make(self) -> None:
        self._root.mkdir(0o700, parents=True, exist_ok=True)  # it holds rows and answers
        for name in ("jobs", "ids"):
            (self._root / name).mkdir(exist_ok=True)

    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError):
            return os.listdir(self._root / folder)
        return []

    def write(self, path: str, content: bytes) -> None:
        """All or nothing, and on the disk before Redis lets go of it."""
        target = self._root / path
        with suppress(FileExistsError):
            target.parent.mkdir()
            _sync(target.parent.parent)
        draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        _sync(target.parent)

    def read(self, path: str) -> bytes:
        return (self._root / path).read_bytes()

    def delete(self, folder: str) -> None:
        shutil.rmtree(self._root / folder)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some network file systems cannot, and need not
        os.fsync(descriptor)
    os.close(descriptor)


class _Remote:
    _PURPOSE = "a --job-store that is a URL"

    def __init__(self, url: str) -> None:
        require_libraries(url, self._PURPOSE)
        import fsspec

        try:
            fsspec.get_filesystem_class(url.partition("://")[0])
        except (ValueError, ImportError) as error:
            raise SetupError(f"--job-store {shown_url(url)}: {error}") from None
        self._url = url

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        """At first need, since some kinds connect at once."""
        files, root = open_url(self._url, self._PURPOSE, use_listings_cache=False)
        return files, root.rstrip("/")

    def make(self) -> None:
        files, root = self._opened
        for name in ("jobs", "ids"):
            files.makedirs(f"{root}/{name}", exist_ok=True)

    def names(self, folder: str) -> list[str]:
        files, root = self._opened
        with suppress(FileNotFoundError):
            return [name.rpartition("/")[2] for name in files.ls(f"{root}/{folder}", detail=False)]
        return []

    def write(self, path: str, content: bytes) -> None:
        files, root = self._opened
        try:
            files.pipe_file(f"{root}/{path}", content)
        except OSError:  # it may be of a kind that has real folders
            if not self.names("ids"):
                raise
            files.makedirs(f"{root}/{path}".rpartition("/")[0], exist_ok=True)
            files.pipe_file(f"{root}/{path}", content)

    def read(self, path: str) -> bytes:
        files, root = self._opened
        return bytes(files.cat_file(f"{root}/{path}"))

    def delete(self, folder: str) -> None:
        files, root = self._opened
        files.rm(f"{root}/{folder}", recursive=True)
