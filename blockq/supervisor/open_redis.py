"""The Redis of `up`, opened to other machines: its port, its password, and how a worker joins."""

import fcntl
import hashlib
import os
import secrets
import shlex
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import quote

from blockq.protocol.catalog import DEFAULT_PARTITION
from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.settings.queue import QueueSettings
from blockq.settings.variables import flag
from blockq.supervisor.plan import Plan
from blockq.supervisor.ports import free_port, host_and_port
from blockq.worker.engine.vllm.arguments import EngineArguments

# The settings that decide what a worker serves. The others suit only the machine they are for.
_SERVED = ("dtype", "quantize", "upstream_kind")
_SHORTEST_PASSWORD = 32
_SIOCGIFADDR = 0x8915  # asks Linux for the address of an interface


class OpenRedis:
    """Makes the password at the first start, and keeps it in `folder`."""

    def __init__(self, host: str, port: int, folder: Path) -> None:
        host = _address_of(host)
        port = free_port(host, port, "--open-redis")
        self.password_file = folder / "password"
        password = _kept_password(self.password_file)
        self.address = host_and_port(
            _own_address() if ip_address(host).is_unspecified else host, port
        )
        self.url = f"redis://:{quote(password, safe='')}@{self.address}"
        # Any user of the machine can read a command line, so the server is told only the hash.
        # Without @admin, not even the password lets anybody change the server or its files.
        hashed = "#" + hashlib.sha256(password.encode()).hexdigest()
        user = ["default", "on", "resetpass", hashed, "~*", "&*", "+@all", "-@admin"]
        self.options = {"bind": [host], "port": [str(port)], "user": user}


def write_private(path: Path, line: str) -> None:
    """Whole or not at all, and for this user alone."""
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        print(line, file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(path)


def join_commands(plan: Plan, url: str) -> Iterator[str]:
    """For a shell, one for each model. `url` is a word of that shell."""
    for partition, engine in plan.engines.items():
        words = ["blockq", "worker", "--model", _from_anywhere(engine.model)]
        if partition != DEFAULT_PARTITION:
            words.append("--extra-model")
        if plan.queue.queue != QueueSettings().queue:
            words += "--queue", plan.queue.queue
        for name, place in engine.adapters.items():
            words += "--lora", f"{name}={_from_anywhere(place)}"
        for name in engine.aliases:
            words += "--alias", name
        for each in fields(EngineSettings):
            if each.name in _SERVED and (value := getattr(engine, each.name)) != each.default:
                words += flag(each.name), value
        if needed := EngineArguments(engine).changing_answers:
            words += "--engine-args", shlex.join(needed)
        # Its URL may hold a secret, and is seldom the same on another machine.
        upstream = ' --upstream "${BLOCKQ_UPSTREAM:?}"' if engine.upstream else ""
        yield f"BLOCKQ_REDIS={url} {shlex.join(words)}{upstream}"


def _from_anywhere(model: str) -> str:
    return os.path.abspath(model) if os.path.exists(model) else model


def _kept_password(path: Path) -> str:
    if not path.exists():
        write_private(path, secrets.token_hex(32))
    password = path.read_text(errors="replace").strip()
    if len(password) < _SHORTEST_PASSWORD:
        raise SetupError(
            f"the password in {path} has fewer than {_SHORTEST_PASSWORD} characters: "
            "delete the file, and a new one is made"
        )
    return password


def _address_of(host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise SetupError(f"--open-redis: {host!r} is no address; 0.0.0.0 stands for all") from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def _own_address() -> str:
    """The likeliest way to this machine. Its name often stands for a loopback address."""
    found = []
    with suppress(OSError, UnicodeError):
        found.append(socket.gethostbyname(socket.gethostname()))
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
                found.append(socket.inet_ntoa(reply[20:24]))
    return next((each for each in found if not ip_address(each).is_loopback), socket.gethostname())
