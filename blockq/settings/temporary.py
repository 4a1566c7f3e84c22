"""Temporary files: folders that the next run clears away after a kill, and a disk that is full."""

import errno
import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from blockq.protocol.errors import SetupError
from blockq.settings.folders import fits_socket, is_ours

_PREFIX = "blockq-"
_SHORT_PARENT = "/tmp"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # the last is a limit on a file's size


class TemporaryFolder:
    """Its maker holds a lock on a file in it, which the kernel frees however the process ends."""

    def __init__(self, for_socket: bool = False) -> None:
        clear_abandoned_folders()
        with naming_full_disk("a temporary folder"):
            parent = tempfile.gettempdir()
            if for_socket and not fits_socket(Path(parent, f"{_PREFIX}12345678")):
                parent = _SHORT_PARENT
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            self._lock, unnamed = tempfile.mkstemp(prefix=".", dir=self.path)
        # It gets its name only once it is locked. A disk without locks leaves it nameless.
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            os.rename(unnamed, self.path / _lock_name())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._lock)  # first, as NFS keeps a folder that has an open file
        shutil.rmtree(self.path, ignore_errors=True)


def clear_abandoned_folders() -> None:
    """Those whose maker was killed. Only a lock file that nobody holds marks a folder as one."""
    with suppress(OSError):
        for parent in {tempfile.gettempdir(), _SHORT_PARENT}:
            for folder in filter(is_ours, Path(parent).glob(f"{_PREFIX}*")):
                with suppress(OSError), open(folder / _lock_name(), "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def naming_full_disk(what: str) -> Iterator[None]:
    """Around writes of temporary data, whose own errors name no file."""
    try:
        yield
    except Exception as error:
        if not is_full_disk(error):
            raise
        raise full_disk(what, tempfile.gettempdir()) from None


def is_full_disk(error: BaseException | None) -> bool:
    """Also where a library has wrapped the system's error in one of its own."""
    if error is None or isinstance(error, SetupError):
        return False
    return getattr(error, "errno", None) in _NO_ROOM or is_full_disk(error.__context__)


def full_disk(what: str, folder: str) -> SetupError:
    return SetupError(
        f"the disk of {folder} is full, and has no space left for {what}: "
        "free some, or set TMPDIR to a folder on another disk"
    )


def _lock_name() -> str:
    """Machines that share a disk may not see each other's locks, so each clears only its own."""
    return f".held-on-{socket.gethostname()}"
