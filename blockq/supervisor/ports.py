"""The ports that a pipeline listens on."""

import os
import socket

from blockq.protocol.errors import SetupError


def free_port(host: str, port: int, flags: str) -> int:
    """Fails before a model is loaded. For 0, it picks one that stays over a restart."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise SetupError(f"cannot listen on {host}:{port} ({cause}): change {flags}") from None


def listens(host: str, port: int) -> bool:
    try:
        socket.create_connection((from_here(host), port), timeout=1).close()
    except OSError:
        return False
    return True


def from_here(host: str) -> str:
    """The address by which its own machine reaches a server that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def host_and_port(host: str, port: int) -> str:
    """As in a URL."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
