"""The folder in which an output's files lie: on this machine, or in a store such as S3."""

import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol

from blockq.producer.tables.urls import naming_url, open_url


class Folder(Protocol):
    def sizes(self) -> dict[str, int]:
        """Of all that it holds, by name."""

    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]: ...

    def draft(self) -> AbstractContextManager[IO[bytes]]:
        """A file without a buffer, which is gone afterwards unless it has been published."""

    def publish(self, draft: IO[bytes], name: str) -> None:
        """Nobody ever sees a part of it under that name."""

    def remove(self, name: str) -> None: ...


class LocalFolder:
    """A draft always has the same name, so that the next run replaces what a kill has left."""

    def __init__(self, path: Path, draft_name: str) -> None:
        self.path, self._draft = path, path / draft_name

    def sizes(self) -> dict[str, int]:
        names = os.listdir(self.path) if self.path.is_dir() else []
        return {name: size for name in names if (size := self.size(name)) is not None}

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return (self.path / name).stat().st_size
        return None

    def open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    @contextmanager
    def draft(self) -> Iterator[IO[bytes]]:
        self.path.mkdir(exist_ok=True)
        try:
            self._draft.unlink(missing_ok=True)
            with self._draft.open("x+b", buffering=0) as file:
                yield file
        finally:
            self._draft.unlink(missing_ok=True)

    def publish(self, draft: IO[bytes], name: str) -> None:
        with suppress(FileNotFoundError):
            shutil.copymode(self.path / name, self._draft)
        os.fsync(draft.fileno())
        self._draft.replace(self.path / name)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)


class RemoteFolder:
    """`url` names the folder itself, or with `of_file`, a file in it."""

    def __init__(self, url: str, of_file: bool) -> None:
        self._url = url
        with self._explained():
            # An instance of its own, since a transaction takes in all that an instance writes.
            self._store, path = open_url(url, "writing to a URL", skip_instance_cache=True)
        parent, self.last_name = posixpath.split(path.rstrip("/"))
        self._path: str = parent if of_file else path.rstrip("/")
        self.has_parent = bool(parent)  # which a bucket has not

    def sizes(self) -> dict[str, int]:
        with self._explained(), suppress(FileNotFoundError):
            self._store.invalidate_cache()
            found = self._store.ls(self._path, detail=True)
            sizes = {posixpath.relpath(e["name"], self._path): e["size"] or 0 for e in found}
            sizes.pop(".", None)  # a store's own mark of a folder
            return sizes
        return {}

    def size(self, name: str) -> int | None:
        found = self._info(name)
        return None if found is None else found["size"] or 0

    def is_folder(self, name: str) -> bool:
        return (self._info(name) or {}).get("type") == "directory"

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with self._explained(), self._store.open(self._of(name), "rb") as file:
            yield file

    def draft(self) -> IO[bytes]:
        return tempfile.TemporaryFile(buffering=0)

    def publish(self, draft: IO[bytes], name: str) -> None:
        draft.seek(0)
        with self._explained():
            if not self._store.async_impl:  # stores of objects have no folders, only buckets
                self._store.makedirs(posixpath.dirname(self._of(name)), exist_ok=True)
            with self._store.transaction, self._store.open(self._of(name), "wb") as file:
                shutil.copyfileobj(draft, file, 1 << 20)

    def remove(self, name: str) -> None:
        with self._explained(), suppress(FileNotFoundError):
            self._store.rm_file(self._of(name))

    def _info(self, name: str) -> dict[str, Any] | None:
        with self._explained(), suppress(FileNotFoundError):
            self._store.invalidate_cache()
            return dict(self._store.info(self._of(name)))
        return None

    def _of(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self._path, name))

    def _explained(self) -> AbstractContextManager[None]:
        return naming_url("use", self._url)
