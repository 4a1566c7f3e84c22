"""HTTP to one server, with a connection for each call in flight."""

import asyncio
import base64
import errno
import re
import resource
import socket
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import msgspec
from aiohttp.http import HttpProcessingError

from blockq.protocol.codec import digest
from blockq.protocol.errors import SetupError
from blockq.worker.engine.upstream.dialects import Body
from blockq.worker.engine.upstream.errors import UpstreamError

QUICK_SECONDS = 10.0  # to connect, and to answer what needs no model
_IDLE_SECONDS = 3.0  # servers close an idle connection after 5, and a call sent just then is lost
_LONGEST_RETRY_AFTER = 300.0
_OTHER_FILES = 64  # that a worker has open: Redis, pipes, and calls that check on the server


class Connections:
    """They use aiohttp, since httpx takes several times as long for a call."""

    def __init__(self, given_url: str, key: str | None, unix_socket: Path | None = None) -> None:
        url = _parse(given_url)
        if key and not re.fullmatch(r"[!-~]+", key):
            raise SetupError("--upstream-api-key must be ASCII, with no space or line break")
        self._secrets = [secret for secret in (key, url.password) if secret]
        self._unix_socket = unix_socket
        self._ssl = httpx.create_ssl_context() if url.scheme == "https" else False
        self._headers = {"Content-Type": "application/json"} | _authorization(url, key)
        self._session: aiohttp.ClientSession | None = None  # it is made within the event loop

        base = str(url.copy_with(userinfo=b"")).rstrip("/")
        self.root = base.removesuffix("/v1")
        self.api = base if re.search(r"/v\d", url.path) else base + "/v1"
        self.address = str(unix_socket or base)  # to be shown, so it holds no login
        local = url.host in ("localhost", "127.0.0.1", "::1")
        self._proxy = None if local else _proxy_for(url)
        place = f"{socket.gethostname()}:{unix_socket or url.port}" if local else self.root
        self.identity = digest(place.encode())  # the same for all the workers of one server

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    @asynccontextmanager
    async def call(
        self, url: str, body: Body | None, seconds: float, reuse: bool = True
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, asyncio.Timeout]]:
        """Raises UpstreamError. Only the caller can put the timeout off, so that no ping does."""
        session = self._session = self._session or self._open()
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        headers = None if reuse else {"Connection": "close"}
        try:
            async with (
                asyncio.timeout(seconds) as timeout,
                session.request(
                    method, url, data=data, headers=headers, allow_redirects=False
                ) as response,
            ):
                if not 200 <= response.status < 300:
                    text = self.without_secrets(await text_of(response))
                    raise UpstreamError.of(response.status, text, _retry_after(response))
                yield response, timeout
        except aiohttp.ClientConnectorError as error:
            raise UpstreamError(f"no connection: {error.os_error}") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            # Its text may hold what was sent or received.
            raise UpstreamError(type(error).__name__) from None

    def _open(self) -> aiohttp.ClientSession:
        pool: dict[str, Any] = {"limit": 0, "keepalive_timeout": _IDLE_SECONDS}
        connector: aiohttp.BaseConnector
        if self._unix_socket:
            connector = _PatientUnixConnector(str(self._unix_socket), **pool)
        else:
            connector = aiohttp.TCPConnector(ssl=self._ssl, **pool)
        return aiohttp.ClientSession(
            connector=connector,
            headers=self._headers,
            proxy=self._proxy,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=QUICK_SECONDS),
        )


class _PatientUnixConnector(aiohttp.UnixConnector):
    """It waits while the server's backlog is full, as TCP does. A Unix socket refuses at once."""

    async def _create_connection(self, *arguments: Any, **named: Any) -> Any:
        while True:
            try:
                return await super()._create_connection(*arguments, **named)
            except aiohttp.ClientConnectorError as error:
                if error.errno != errno.EAGAIN:
                    raise
            await asyncio.sleep(0.02)


async def text_of(response: aiohttp.ClientResponse) -> str:
    return (await response.read()).decode(errors="replace")


def most_connections() -> int:
    """Raises this process's limit of open files as far as it may, which is often from 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (10_240, 1 << 20):  # macOS allows no more than the first, whatever it says
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if limit > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OTHER_FILES, 1)


def _parse(given: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(given)
        stray = url.query or url.fragment or "@" in url.path  # from a password left unescaped, too
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16 and not stray:
            return url
    # The URL is not repeated: it may hold a password.
    raise SetupError(
        "--upstream must be a URL like http://HOST:PORT or https://HOST/v1, with no query; "
        "give a key with --upstream-api-key"
    )


def _authorization(url: httpx.URL, key: str | None) -> dict[str, str]:
    if key:
        return {"Authorization": f"Bearer {key}"}
    login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    return {"Authorization": f"Basic {login}"} if url.userinfo else {}


def _proxy_for(url: httpx.URL) -> str | None:
    """From the environment. aiohttp would look again for each call, in a thread."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _retry_after(response: aiohttp.ClientResponse) -> float:
    given = response.headers.get("retry-after", "")
    return min(float(given), _LONGEST_RETRY_AFTER) if re.fullmatch(r"\d+(\.\d+)?", given) else 0.0
