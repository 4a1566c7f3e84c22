"""Folders that belong to this user alone, and how a client finds the `blockq up` in one."""

import os
import socket
import stat
from contextlib import suppress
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


def job_store_dir(data_dir: str | Path) -> Path:
    return redis_dir(data_dir).with_name("jobs")


def make_private(folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_ours(folder):
        raise SetupError(f"{folder} is a link, or belongs to another user")
    folder.chmod(0o700)
    return folder


def is_ours(folder: Path) -> bool:
    try:
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()


def fits_socket(folder: Path) -> bool:
    return len(os.fsencode(folder / _SOCKET_NAME)) <= _SOCKET_PATH_BYTES


def socket_path(folder: Path) -> Path:
    """Always the same for one folder, so that clients find a server that has restarted."""
    if fits_socket(folder):
        return folder / _SOCKET_NAME
    return Path(f"/tmp/blockq-{os.getuid()}", f"{digest(os.fsencode(folder))}.sock")


def socket_url(path: Path) -> str:
    return f"unix://{quote(str(path))}"


def open_url_file(socket_file: str | Path) -> Path:
    """While a Redis of `up` is open to other machines, this holds their URL with its password."""
    return Path(f"{os.path.splitext(socket_file)[0]}.url")


def open_url(socket_file: str | Path) -> str | None:
    with suppress(OSError, UnicodeError):
        if is_ours(Path(socket_file).parent):
            return open_url_file(socket_file).read_text().strip() or None
    return None


def signpost(socket_file: Path) -> Path:
    """A link to the socket of a running `up`, wherever its data directory is."""
    return _signposts() / digest(os.fsencode(socket_file))


def default_url() -> str:
    """Where a command or a client that is given no URL looks for Redis."""
    return os.environ.get("BLOCKQ_REDIS") or running_up_url() or DEFAULT_REDIS


def running_up_url() -> str | None:
    """The Redis of this user's `blockq up`: that on the default folder, or else the only one."""
    if _listens(usual := socket_path(redis_dir(default_data_dir()))):
        return socket_url(usual)
    links = _signposts().glob("*") if is_ours(_signposts()) else ()
    urls = sorted(socket_url(path) for path in map(Path.resolve, links) if _listens(path))
    if urls[1:]:
        raise SetupError(
            f"several `blockq up` are running: give {' or '.join(urls)} as --redis or BLOCKQ_REDIS"
        )
    return urls[0] if urls else None


def _signposts() -> Path:
    return state_dir() / f"running-on-{socket.gethostname()}"  # machines may share a home


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return is_ours(path.parent) and probe.connect_ex(str(path)) == 0
