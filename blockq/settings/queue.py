"""Settings of the queue itself: where it is, and how its roles use it."""

from typing import Literal
from urllib.parse import urlsplit

from blockq.protocol.errors import SetupError
from blockq.settings.declare import Settings, setting

DEFAULT_REDIS = "redis://localhost:6379"


class QueueSettings(Settings):
    redis: str | None = setting(
        None,
        "Redis URL. Without it, `run` and `up` start a server; the rest use that of a running "
        f"`blockq up`, or else {DEFAULT_REDIS}",
        secret=True,
    )
    queue: str = setting("default", "name of the queue")


class OpenRedisSettings(Settings):
    open_redis: str | None = setting(
        None,
        "`ADDRESS[:PORT]` on which other machines reach its Redis, with a password; "
        "`0.0.0.0` is every address, and the usual port is 6379",
    )

    @property
    def host_and_port(self) -> tuple[str, int] | None:
        if (given := self.open_redis) is None:
            return None
        try:
            parts = urlsplit(f"//[{given}]" if "::" in given and "[" not in given else f"//{given}")
            host, port = parts.hostname, parts.port
        except ValueError:
            host = None
        if not host or given.isdigit() or not {"/", "@"}.isdisjoint(given):
            raise SetupError("--open-redis takes an address, as in 0.0.0.0 or 10.0.0.5:6380")
        return host, 6379 if port is None else port


class AggregatorSettings(Settings):
    window_ms: float = setting(20.0, "longest wait for more requests to sort with", minimum=0)
    buffer_size: int = setting(1024, "requests that are sorted together at most", minimum=1)
    block_size: int = setting(16, "requests in a block; 1 is pure length sorting", minimum=1)
    sort: Literal["length", "none"] = setting("length", "`none` keeps arrival order")
    max_backlog: int = setting(
        10_000_000, "unfinished requests past which more are refused", minimum=1
    )


class WorkerSettings(Settings):
    lease_seconds: float = setting(
        15.0, "silence after which a worker's blocks go to another", minimum=0.5
    )
    stall_seconds: float = setting(
        300.0, "length of one step after which the engine counts as hung", minimum=0.1
    )
    replace_model: bool = setting(
        False, "take over a queue whose waiting requests were meant for another model"
    )


class SharingSettings(Settings):
    extra_model: bool = setting(
        False, "serve this model beside the queue's first one, for the requests that name it"
    )
    cores_file: str | None = setting(
        None, "workers that name one file share the cores, each taking all while the rest are idle"
    )
