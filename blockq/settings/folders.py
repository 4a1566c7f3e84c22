"""Folders that belong to this user alone."""

import os
import socket
import stat
import tempfile
from pathlib import Path
from urllib.parse import quote

from blockq.protocol.codec import digest
from blockq.protocol.errors import SetupError
from blockq.settings.queue import DEFAULT_REDIS

_SOCKET_PATH_BYTES = 100  # Linux allows 107, and macOS 103
_SOCKET_NAME = "redis.sock"


def state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "blockq")


def default_data_dir() -> Path:
    return state_dir() / "up"


def redis_dir(data_dir: str | Path) -> Path:
    return Path(os.path.expanduser(data_dir)).resolve() / "redis"


def make_private(folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_ours(folder):
        raise SetupError(f"{folder} is a link, or belongs to another user")
    folder.chmod(0o700)
    return folder


def temporary_dir() -> Path:
    """A new folder, with a path that is short enough for a socket."""
    roomy = _fits(Path(tempfile.gettempdir(), "blockq-12345678", _SOCKET_NAME))
    return Path(tempfile.mkdtemp(prefix="blockq-", dir=None if roomy else "/tmp"))


def socket_path(folder: Path) -> Path:
    """Always the same for one folder, so that clients find a server that has restarted."""
    if _fits(folder / _SOCKET_NAME):
        return folder / _SOCKET_NAME
    return Path(f"/tmp/blockq-{os.getuid()}", f"{digest(os.fsencode(folder))}.sock")


def socket_url(path: Path) -> str:
    return f"unix://{quote(str(path))}"


def default_url() -> str:
    """Where a command or a client that is given no URL looks for Redis."""
    return os.environ.get("BLOCKQ_REDIS") or _url_of_running_up() or DEFAULT_REDIS


def _url_of_running_up() -> str | None:
    """The Redis of this user's `blockq up`, if one runs on the default folder."""
    path = socket_path(redis_dir(default_data_dir()))
    with socket.socket(socket.AF_UNIX) as probe:
        listening = _is_ours(path.parent) and probe.connect_ex(str(path)) == 0
    return socket_url(path) if listening else None


def _fits(path: Path) -> bool:
    return len(os.fsencode(path)) <= _SOCKET_PATH_BYTES


def _is_ours(folder: Path) -> bool:
    try:
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
