"""The routes of the upstream server, and what is known of it."""

import asyncio
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from blockq.protocol.fields import Kind
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.upstream import ollama
from blockq.worker.engine.upstream.connections import QUICK_SECONDS, Connections, text_of
from blockq.worker.engine.upstream.dialects import DIALECTS, OPENAI, Body
from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.upstream.replies import Completion, parse_completion

# OpenAI's thinking models take only the new name, which other servers may ignore.
_NEW_LIMIT_NAME = re.compile(r"use 'max_completion_tokens' instead", re.IGNORECASE)
GREETING = [{"role": "user", "content": "Hi"}]

Take = Callable[[Completion], bool | None]


class OwnServer(NamedTuple):
    """One that the worker has started itself."""

    socket: Path
    slots: int
    ready: threading.Event


class UpstreamServer(Connections):
    """A call that fails raises UpstreamError."""

    def __init__(self, settings: EngineSettings, own: OwnServer | None = None) -> None:
        if own:
            super().__init__("http://localhost", None, own.socket)
        else:
            super().__init__(settings.upstream or "", settings.upstream_api_key)
        self.settings, self._own = settings, own
        self.heard_at = 0.0  # when it last gave something that its model had computed
        self._limit_name = "max_tokens"  # in a chat
        # What has been learned about the server. `identify` starts it anew, as after a restart.
        self.dialect = DIALECTS.get(settings.upstream_kind, OPENAI)
        self.slots = own.slots if own else 0  # how many requests it runs at once, if it tells
        self.kv_tokens = 0  # that its cache holds, if it tells
        self.shows_load = False  # in its metrics
        self.tried_traits: set[str] = set()  # of its chat template; their values are in the dialect
        self.opens_thoughts: dict[str, bool] = {}  # its template, by the settings for thinking

    @property
    def is_own(self) -> bool:
        return self._own is not None

    @property
    def is_restarting(self) -> bool:
        """A request that killed it now would pass for a failure to start."""
        return self._own is not None and not self._own.ready.is_set()

    async def pool(self, kind: Kind, body: Body) -> Any:
        """Embed or rerank. Returns the answer as it is."""
        url, body = f"{self.api}/rerank", {"model": self.settings.model} | body
        if kind == "embed" and self.dialect.name == "ollama":  # its other route cuts in silence
            url, body = f"{self.root}/api/embed", {"truncate": False} | body
        elif kind == "embed":
            url = f"{self.api}/embeddings"
            body |= {} if self.dialect.name == "sglang" else {"encoding_format": "base64"}
        try:
            async with self.call(url, body, self.settings.upstream_timeout) as (response, _):
                answer = msgspec.json.decode(await text_of(response))
        except (msgspec.DecodeError, RecursionError):
            raise UpstreamError("an answer that is not JSON", 502) from None
        except UpstreamError as error:
            if mended := self._without_priority(body, error):
                return await self.pool(kind, mended)
            raise
        self.heard_at = time.monotonic()
        return answer

    async def whole(self, body: Body) -> Completion:
        replies: list[Completion] = []
        await self.complete(body, False, replies.append)
        return replies[0] if replies else Completion()

    async def complete(self, body: Body, stream: bool, take: Take) -> bool:
        """Give each reply to `take` until that returns true. False if the stream just broke off."""
        try:
            return await self._complete(body, stream, take)
        except UpstreamError as error:
            if mended := self._without_priority(body, error):
                return await self.complete(mended, stream, take)
            if "messages" not in body or not _NEW_LIMIT_NAME.search(error.detail):
                raise
        self._limit_name = "max_completion_tokens"
        return await self._complete(body, stream, take)

    def _without_priority(self, body: Body, error: UpstreamError) -> Body | None:
        """Some releases of vLLM refuse a priority, unless they schedule by it. None tells which."""
        if "priority" not in body or "priority scheduling" not in error.detail.lower():
            return None
        self.dialect = replace(self.dialect, urgent=0)
        return {name: value for name, value in body.items() if name != "priority"}

    async def _complete(self, body: Body, stream: bool, take: Take) -> bool:
        body, translate = {"model": self.settings.model} | body, None
        if "messages" in body and "max_tokens" in body:
            body[self._limit_name] = body.pop("max_tokens")
        url = f"{self.api}/{'chat/' * ('messages' in body)}completions"
        if self.dialect.name == "ollama":
            route, body = ollama.native_call(body, stream)
            url, translate = f"{self.root}/{route}", ollama.standard_reply
        elif stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        patience, whole = self.settings.upstream_timeout, False
        # llama.cpp hangs up after a stream without saying so, and the next call would be lost.
        reuse = not (stream and self.dialect.name == "llamacpp")
        async with self.call(url, body, patience, reuse) as (response, timeout):
            kind = response.headers.get("content-type", "")
            if "event-stream" not in kind and "ndjson" not in kind:
                take(parse_completion(await text_of(response), translate))
                self.heard_at = time.monotonic()
                return True
            rest = b""
            async for received in response.content.iter_any():
                *lines, rest = (rest + received).split(b"\n")
                for data in lines if "ndjson" in kind else map(_event_data, lines):
                    if data == b"[DONE]":
                        whole = True  # read on to the end, so that the connection is kept
                    elif data:
                        reply = parse_completion(data.decode(errors="replace"), translate)
                        if take(reply):
                            return True
                        if reply.is_progress:
                            self.heard_at = time.monotonic()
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
        seconds: float = QUICK_SECONDS,
    ) -> Body:
        """Empty if the server lacks the route. Unless `strict`, also if it refuses the body."""
        body = body and body | {"model": self.settings.model}
        try:
            async with self.call(url, body, seconds) as (response, _):
                answer = msgspec.json.decode(await text_of(response))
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
            async with self.call(f"{self.root}/metrics", None, QUICK_SECONDS) as (response, _):
                return await text_of(response)
        return ""


def _event_data(line: bytes) -> bytes:
    return line[5:].strip() if line.startswith(b"data:") else b""
