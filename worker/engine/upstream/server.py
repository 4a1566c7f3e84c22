"""HTTP to the upstream server."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx
import msgspec

from blockq.errors import InvalidRequest, SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.upstream.dialects import DIALECTS, LLAMA_CPP, OPENAI, Body
from blockq.worker.engine.upstream.replies import Reply, Trouble, failure, parse_reply

_QUICK_SECONDS = 10.0  # to connect, and to answer what needs no model
_LONGEST_RETRY_AFTER = 300.0
_SMALLEST_CALLS = ({"prompt": "Hi"}, {"messages": [{"role": "user", "content": "Hi"}]})


class Server:
    """Calls raise InvalidRequest where the request is to blame, and Trouble otherwise."""

    def __init__(self, settings: EngineSettings) -> None:
        url, key = _parse(settings.upstream or ""), settings.upstream_api_key
        if key and not re.fullmatch(r"[!-~]+", key):
            raise SetupError("--upstream-api-key must be ASCII, with no space or line break")
        self._settings = settings
        self._secrets = [secret for secret in (key, url.password) if secret]
        # The login leaves the URL, which httpx logs.
        self.address = str(url.copy_with(userinfo=b"")).rstrip("/")
        self._root = self.address.removesuffix("/v1")
        self._api = self.address if re.search(r"/v\d", url.path) else self.address + "/v1"
        self._options: dict[str, Any] = {
            "auth": (url.username, url.password) if url.userinfo and not key else None,
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            "timeout": httpx.Timeout(settings.upstream_timeout, connect=_QUICK_SECONDS),
            "verify": httpx.create_ssl_context() if url.scheme == "https" else False,
            "trust_env": url.host not in ("localhost", "127.0.0.1", "::1"),  # for proxies
        }
        # A client for each connection: the work of httpx's pool grows with the square of its size.
        self._idle: list[httpx.AsyncClient] = []
        self.dialect = DIALECTS.get(settings.upstream_kind, OPENAI)
        self.slots: int | None = None  # how many requests it runs at once, if it tells

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    async def check(self, generate: bool) -> None:
        """Learn what kind of server it is. Raises SetupError if it can't be the one meant.

        Only `generate` proves that it works: a server can list its models and be dead behind that.
        """
        listing = (await self._ask(f"{self._api}/models")).get("data")
        models = [m for m in listing if isinstance(m, dict)] if isinstance(listing, list) else []
        owner = DIALECTS.get(str(models[0].get("owned_by")), OPENAI) if models else self.dialect
        self.dialect = DIALECTS.get(self._settings.upstream_kind, owner)
        if self.dialect is LLAMA_CPP:
            slots = (await self._ask(f"{self._root}/props")).get("total_slots")
            self.slots = slots if isinstance(slots, int) and slots > 0 else None
        names, wanted = [str(model.get("id")) for model in models], self._settings.model
        # Many servers answer to names that they do not list, and llama.cpp to any.
        doubtful = names and wanted not in names and self.dialect is not LLAMA_CPP
        try:
            if generate or doubtful:
                await self._generate()
        except Trouble as trouble:
            if trouble.status != 404 or wanted in names:
                raise
            served = ", ".join(map(repr, names[:10])) or "no model"
            raise SetupError(
                f"{self.address} serves {served}, not {wanted!r}; check --model and --upstream"
            ) from None

    async def _generate(self) -> None:
        for call in _SMALLEST_CALLS:  # it may have only one of the two routes
            try:
                with suppress(InvalidRequest):
                    await self.complete({**call, "max_tokens": 1}, False, lambda _: True)
                return
            except Trouble as trouble:
                if call is _SMALLEST_CALLS[-1] or trouble.status in (0, 429, 503):
                    raise

    async def complete(self, body: Body, stream: bool, take: Callable[[Reply], bool]) -> bool:
        """Give each reply to `take` while it returns true. False if the stream just broke off."""
        body = {**body, "model": self._settings.model}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        route = "chat/completions" if "messages" in body else "completions"
        async with self._call(f"{self._api}/{route}", body) as response:
            if "event-stream" not in response.headers.get("content-type", ""):
                take(parse_reply(_text(await response.aread())))
                return True
            whole, rest = False, b""
            # Not `aiter_lines`, which also cuts at separators that JSON leaves unescaped.
            async for received in response.aiter_bytes():
                *lines, rest = (rest + received).split(b"\n")
                for line in lines:
                    data = line[5:].strip() if line.startswith(b"data:") else b""
                    if data == b"[DONE]":
                        whole = True  # read on to the end, so that the connection is kept
                    elif data and not take(parse_reply(_text(data))):
                        return True
            return whole

    async def tokenize(self, text: str) -> list[int] | None:
        if not self.dialect.tokenize_field:
            return None
        body = {"model": self._settings.model, "add_special_tokens": False}
        answer = await self._ask(
            f"{self._root}/tokenize", body | {self.dialect.tokenize_field: text}
        )
        tokens = answer.get("tokens")
        return tokens if isinstance(tokens, list) else None

    async def _ask(self, url: str, body: Body | None = None) -> dict[str, Any]:
        """For routes that a server may lack, which gives an empty answer."""
        try:
            async with self._call(url, body, timeout=_QUICK_SECONDS) as response:
                answer = msgspec.json.decode(_text(await response.aread()))
        except (InvalidRequest, msgspec.DecodeError, RecursionError):
            return {}
        except Trouble as trouble:
            if trouble.status in (404, 405, 501):
                return {}
            raise
        return answer if isinstance(answer, dict) else {}

    @asynccontextmanager
    async def _call(
        self, url: str, body: Body | None, **options: Any
    ) -> AsyncIterator[httpx.Response]:
        client = self._idle.pop() if self._idle else httpx.AsyncClient(**self._options)
        try:
            method = "GET" if body is None else "POST"
            async with client.stream(method, url, json=body, **options) as response:
                if not response.is_success:
                    text = self.without_secrets(_text(await response.aread()))
                    raise failure(response.status_code, text, _retry_after(response))
                yield response
        except (httpx.HTTPError, OSError) as error:
            # Only in connecting is the text sure to hold nothing that was sent or received.
            cause = f": {error}" if isinstance(error, httpx.ConnectError) else ""
            raise Trouble(type(error).__name__ + cause) from None
        finally:
            self._idle.append(client)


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


def _text(content: bytes) -> str:
    return content.decode(errors="replace")


def _retry_after(response: httpx.Response) -> float:
    given = response.headers.get("retry-after", "")
    return min(float(given), _LONGEST_RETRY_AFTER) if re.fullmatch(r"\d+(\.\d+)?", given) else 0.0
