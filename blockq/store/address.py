"""What a Redis URL says: the servers to ask first, and how to connect to any server."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.credentials import CredentialProvider
from redis.retry import Retry

from blockq.protocol.errors import SetupError
from blockq.settings.folders import open_url

Node = tuple[str, int]

_DEFAULTS = {"socket_timeout": 10.0, "socket_connect_timeout": 3.0, "max_connections": 10_000}
_LOGIN = ("username", "password")
_FORMS = "redis://, rediss://, unix:// or redis+sentinel://HOST:PORT,HOST:PORT/NAME"


class _PasswordOfUp(CredentialProvider):
    """A Redis that `up` has opened to other machines asks for its password on its socket too.

    It is looked up for each connection, so a client outlasts a restart that opens or closes it.
    """

    def __init__(self, socket_file: str) -> None:
        self._socket_file = socket_file

    def get_credentials(self) -> Any:
        password = urlsplit(open_url(self._socket_file) or "").password
        return (unquote(password),) if password else ()


@dataclass(frozen=True, slots=True, repr=False)
class Address:
    options: dict[str, Any]  # for redis-py, all but the host and port
    seeds: tuple[Node, ...]  # none for a Unix socket
    service: str | None  # the name under which the seeds, being Sentinels, know the master
    sentinel_login: dict[str, str | None]
    shown: str  # with no secret in it

    @classmethod
    def parse(cls, url: str) -> "Address":
        try:
            return cls._parse(url)
        except (ValueError, TypeError, KeyError):
            # Neither the URL nor the cause is repeated: both may hold a password.
            raise SetupError(
                f"the Redis URL is not valid: use {_FORMS}, and percent-encode a password"
            ) from None

    @classmethod
    def _parse(cls, url: str) -> "Address":
        parts = urlsplit(url)
        scheme, _, variant = parts.scheme.partition("+")
        login, at, hosts = parts.netloc.rpartition("@")
        if variant not in ("", "sentinel", "cluster") or (not at and "@" in url and hosts):
            raise ValueError
        query = dict(parse_qsl(parts.query))
        sentinel_login = {name: query.pop(f"sentinel_{name}", None) for name in _LOGIN}
        path, service = parts.path, None
        if variant == "sentinel":
            name, _, database = path.strip("/").partition("/")
            path, service = f"/{database}", unquote(name) or "mymaster"
        seeds = tuple(
            (node.hostname or "localhost", node.port or (26379 if service else 6379))
            for node in (urlsplit(f"//{host}") for host in hosts.split(","))
            if scheme != "unix"
        )
        options = parse_url(f"{scheme}://{login}{at}{path}?{urlencode(query)}")
        if scheme == "unix" and options.keys().isdisjoint(_LOGIN):
            options["credential_provider"] = _PasswordOfUp(options["path"])
        # One reply shape, bytes, and no hidden retries, which would repeat a write.
        fixed = {"protocol": 2, "decode_responses": False, "retry": Retry(NoBackoff(), 0)}
        address = cls(
            _DEFAULTS | options | fixed,
            seeds,
            service,
            sentinel_login,
            f"{parts.scheme}://{hosts}{parts.path}",
        )
        address.pool(seeds[0] if seeds else None).make_connection()  # refuses unknown options
        return address

    def pool(self, node: Node | None, **overrides: Any) -> redis.ConnectionPool:
        place: dict[str, Any] = {"host": node[0], "port": node[1]} if node else {}
        return redis.ConnectionPool(**self.options | place | overrides)
