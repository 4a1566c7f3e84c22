"""The three ways in which an output takes bytes: as a stream, a file that grows, or whole files."""

import hashlib
import os
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from blockq.producer.job.output.place import COMPLETE, Place
from blockq.producer.job.output.written import Written
from blockq.protocol.errors import SetupError


class Stream:
    """It gets every line on every run."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, data: bytes) -> None:
        _write_all(self._file, data)

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass


class GrowingFile:
    """Leaves in place what an earlier run wrote, up to the first difference."""

    def __init__(self, path: Path, written: Written) -> None:
        self._file = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0)  # noqa: SIM115
        self._written, self._matching = written, True

    def write(self, data: bytes) -> None:
        at = self._file.tell()
        if not data or (self._matching and self._file.read(len(data)) == data):
            return
        self._written.add_lines(data, at_start=at == 0)
        if self._matching:
            self._matching = False
            self._file.seek(at)
            self._file.truncate()
        _write_all(self._file, data)

    def finish(self) -> None:
        self._file.truncate()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class WholeFiles:
    """Each gets its name only once it is complete.

    Those of an earlier run stay up to the first that differs. There the rest of them go, so that
    a folder never holds shards of two runs.
    """

    def __init__(self, place: Place, written: Written) -> None:
        self._place, self._written = place, written
        self._earlier = place.files()
        self._changed = False
        self._cleanup = ExitStack()
        self._begin()  # so that a folder which takes no file shows before any work

    def write(self, data: bytes) -> None:
        self._content.update(data)
        _write_all(self._draft, data)

    def publish(self, name: str) -> None:
        """Give this name to what has been written since the last call."""
        place, content = self._place, self._content.hexdigest()
        if name not in self._earlier and place.folder.size(name) is not None:
            raise SetupError(f"{name} has appeared during the run, and is left alone")
        if not (self._earlier.pop(name, 0) and place.digest(name) == content):
            self._change()
            self._written.add_file(content)
            place.folder.publish(self._draft, name)
        self.close()
        self._begin()

    def finish(self) -> None:
        if self._place.file:
            return self.publish(self._place.file)
        if self._earlier:
            self._change()
        return self._place.folder.publish(self._draft, COMPLETE)

    def close(self) -> None:
        self._cleanup.close()

    def _begin(self) -> None:
        self._draft = self._cleanup.enter_context(self._place.folder.draft())
        self._content = hashlib.sha256()

    def _change(self) -> None:
        if self._place.file is None and not self._changed:
            for name in (COMPLETE, *sorted(self._earlier, reverse=True)):
                self._place.folder.remove(name)
        self._earlier, self._changed = {}, True


def _write_all(file: IO[bytes], data: bytes) -> None:
    while data:  # a file without a buffer may take only a part
        data = data[file.write(data) :]
    file.flush()
