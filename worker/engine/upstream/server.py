"""HTTP to the upstream server."""

import asyncio
import re
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx
import msgspec

from blockq.protocol.codec import digest
from blockq.protocol.errors import SetupError
from blockq.protocol.fields import Kind
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.upstream import ollama
from blockq.worker.engine.upstream.dialects import DIALECTS, OPENAI, Body
from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.upstream.replies import Completion, parse_completion

_QUICK_SECONDS = 10.0  # to connect, and to answer what needs no model
_LONGEST_RETRY_AFTER = 300.0
# OpenAI's thinking models take only the new name, which other servers may ignore.
_NEW_LIMIT_NAME = re.compile(r"use 'max_completion_tokens' instead", re.IGNORECASE)
GREETING = [{"role": "user", "content": "Hi"}]

Take = Callable[[Completion], bool | None]


class UpstreamServer:
    """A call that fails raises UpstreamError."""

    def __init__(self, settings: EngineSettings) -> None:
        url, key = _parse(settings.upstream or ""), settings.upstream_api_key
        if key and not re.fullmatch(r"[!-~]+", key):
            raise SetupError("--upstream-api-key must be ASCII, with no space or line break")
        self.settings = settings
        self._secrets = [secret for secret in (key, url.password) if secret]
        # The login leaves the URL, which httpx logs.
        self.address = str(url.copy_with(userinfo=b"")).rstrip("/")
        self.root = self.address.removesuffix("/v1")
        self.api = self.address if re.search(r"/v\d", url.path) else self.address + "/v1"
        local = url.host in ("localhost", "127.0.0.1", "::1")
        place = f"{socket.gethostname()}:{url.port}" if local else self.root
        self.identity = digest(place.encode())  # the same for all the workers that it serves
        self._options: dict[str, Any] = {
            "auth": (url.username, url.password) if url.userinfo and not key else None,
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            "timeout": httpx.Timeout(None, connect=_QUICK_SECONDS),
            "verify": httpx.create_ssl_context() if url.scheme == "https" else False,
            "trust_env": not local,  # for proxies
        }
        # A client for each connection: the work of httpx's pool grows with the square of its size.
        self._idle: list[httpx.AsyncClient] = []
        self._limit_name = "max_tokens"  # in a chat
        # What has been learned about the server. `identify` starts it anew, as after a restart.
        self.dialect = DIALECTS.get(settings.upstream_kind, OPENAI)
        self.slots = 0  # how many requests it runs at once, if it tells
        self.kv_tokens = 0  # that its cache holds, if it tells
        self.tried_traits: set[str] = set()  # of its chat template; their values are in the dialect
        self.opens_thoughts: dict[str, bool] = {}  # its template, by the settings for thinking

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    async def pool(self, kind: Kind, body: Body) -> Any:
        """Embed or rerank. Returns the answer as it is."""
        url, body = f"{self.api}/rerank", body | {"model": self.settings.model}
        if kind == "embed" and self.dialect.name == "ollama":  # its other route cuts in silence
            url, body = f"{self.root}/api/embed", {"truncate": False} | body
        elif kind == "embed":
            url = f"{self.api}/embeddings"
            body |= {} if self.dialect.name == "sglang" else {"encoding_format": "base64"}
        async with self._call(url, body, self.settings.upstream_timeout) as (response, _):
            try:
                return msgspec.json.decode(_text(await response.aread()))
            except (msgspec.DecodeError, RecursionError):
                raise UpstreamError("an answer that is not JSON", 502) from None

    async def whole(self, body: Body) -> Completion:
        replies: list[Completion] = []
        await self.complete(body, False, replies.append)
        return replies[0] if replies else Completion()

    async def complete(self, body: Body, stream: bool, take: Take) -> bool:
        """Give each reply to `take` until that returns true. False if the stream just broke off."""
        try:
            return await self._complete(body, stream, take)
        except UpstreamError as error:
            if "messages" not in body or not _NEW_LIMIT_NAME.search(error.detail):
                raise
        self._limit_name = "max_completion_tokens"
        return await self._complete(body, stream, take)

    async def _complete(self, body: Body, stream: bool, take: Take) -> bool:
        body, translate = {**body, "model": self.settings.model}, None
        if "messages" in body and "max_tokens" in body:
            body[self._limit_name] = body.pop("max_tokens")
        url = f"{self.api}/{'chat/' * ('messages' in body)}completions"
        if self.dialect.name == "ollama":
            route, body = ollama.native_call(body, stream)
            url, translate = f"{self.root}/{route}", ollama.standard_reply
        elif stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        patience, whole = self.settings.upstream_timeout, False
        async with self._call(url, body, patience) as (response, timeout):
            kind = response.headers.get("content-type", "")
            if "event-stream" not in kind and "ndjson" not in kind:
                take(parse_completion(_text(await response.aread()), translate))
                return True
            rest = b""
            # Not `aiter_lines`, which also cuts at separators that JSON leaves unescaped.
            async for received in response.aiter_bytes():
                *lines, rest = (rest + received).split(b"\n")
                for data in lines if "ndjson" in kind else map(_event_data, lines):
                    if data == b"[DONE]":
                        whole = True  # read on to the end, so that the connection is kept
                    elif data:
                        reply = parse_completion(_text(data), translate)
                        if take(reply):
                            return True
                        if reply.is_progress:
                            timeout.reschedule(asyncio.get_running_loop().time() + patience)
        return whole

    async def tokenize(self, text: str, special: bool = False) -> list[int] | None:
        """With `special`, as a prompt: after the start token, if the model has one."""
        if not self.dialect.tokenize_field:
            return None
        options = {"add_special_tokens": special, "add_special": special}
        return await self._tokens({self.dialect.tokenize_field: text} | options)

    async def tokenize_chat(self, body: Body) -> list[int] | None:
        if self.dialect.name == "llamacpp":
            text = await self.render(body)
            return None if text is None else await self.tokenize(text, special=True)
        if self.dialect.name == "sglang":  # its older releases refuse every chat here
            return await self._tokens(body)
        return await self._tokens(body, True) if self.dialect.name == "vllm" else None

    async def render(self, body: Body) -> str | None:
        """The prompt that the server makes of a chat, if it tells."""
        if self.dialect.name == "llamacpp":
            text = (await self.ask(f"{self.root}/apply-template", body, True)).get("prompt")
        elif self.dialect.name == "ollama":
            route, call = ollama.native_call(body | {"model": "", "max_tokens": 1}, False)
            call["_debug_render_only"] = True
            patience = self.settings.upstream_timeout  # it loads the model first
            answer = await self.ask(f"{self.root}/{route}", call, seconds=patience)
            info = answer.get("_debug_info")
            text = info.get("rendered_template") if isinstance(info, dict) else None
        else:
            tokens = await self.tokenize_chat(body)
            text = tokens and await self.detokenize(tokens)
        return text if text and isinstance(text, str) else None

    async def detokenize(self, tokens: list[int]) -> str:
        body = {"tokens": tokens, "skip_special_tokens": False}
        answer = await self.ask(f"{self.root}/detokenize", body)
        # Each kind of server has its own name for it.
        return str(answer.get("content") or answer.get("prompt") or answer.get("text") or "")

    async def _tokens(self, body: Body, strict: bool = False) -> list[int] | None:
        tokens = (await self.ask(f"{self.root}/tokenize", body, strict)).get("tokens")
        return tokens if isinstance(tokens, list) else None

    async def ask(
        self,
        url: str,
        body: Body | None = None,
        strict: bool = False,
        seconds: float = _QUICK_SECONDS,
    ) -> Body:
        """Empty if the server lacks the route. Unless `strict`, also if it refuses the body."""
        body = body and body | {"model": self.settings.model}
        try:
            async with self._call(url, body, seconds) as (response, _):
                answer = msgspec.json.decode(_text(await response.aread()))
        except (msgspec.DecodeError, RecursionError):
            return {}
        except UpstreamError as error:
            if error.lacks_route or (error.is_refusal and not strict):
                return {}
            raise
        return answer if isinstance(answer, dict) else {}

    async def metrics(self) -> str:
        """Empty if it shows none."""
        with suppress(UpstreamError):
            async with self._call(f"{self.root}/metrics", None, _QUICK_SECONDS) as (response, _):
                return _text(await response.aread())
        return ""

    @asynccontextmanager
    async def _call(
        self, url: str, body: Body | None, seconds: float
    ) -> AsyncIterator[tuple[httpx.Response, asyncio.Timeout]]:
        """The timeout is not httpx's, which any byte puts off, even a keep-alive ping."""
        client = self._idle.pop() if self._idle else httpx.AsyncClient(**self._options)
        try:
            method = "GET" if body is None else "POST"
            async with (
                asyncio.timeout(seconds) as timeout,
                client.stream(method, url, json=body) as response,
            ):
                if not response.is_success:
                    text = self.without_secrets(_text(await response.aread()))
                    raise UpstreamError.of(response.status_code, text, _retry_after(response))
                yield response, timeout
        except (httpx.HTTPError, OSError) as error:
            # Only in connecting is the text sure to hold nothing that was sent or received.
            cause = f": {error}" if isinstance(error, httpx.ConnectError) else ""
            raise UpstreamError(type(error).__name__ + cause) from None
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


def _event_data(line: bytes) -> bytes:
    return line[5:].strip() if line.startswith(b"data:") else b""


def _text(content: bytes) -> str:
    return content.decode(errors="replace")


def _retry_after(response: httpx.Response) -> float:
    given = response.headers.get("retry-after", "")
    return min(float(given), _LONGEST_RETRY_AFTER) if re.fullmatch(r"\d+(\.\d+)?", given) else 0.0
