"""What counts a request's tokens, and the guess where the model's tokenizer is not at hand."""

import zlib
from collections.abc import Mapping
from typing import Protocol

from blockq.protocol.images import outline_of
from blockq.protocol.request import Request
from blockq.store.queue.named_prompts import unknown_prefix


class TokenCounter(Protocol):
    exact: bool

    def tokens(self, request: Request) -> list[int]:
        """Raises InvalidRequest."""

    def text(self, request: Request) -> str:
        """The prompt as the model will see it."""

    def close(self) -> None: ...


class WordCounter:
    """A word stands for a token. The timed sample then shows how many tokens a word has."""

    exact = False

    def __init__(self, named_prompts: Mapping[str, str]) -> None:
        self._named_prompts = named_prompts

    def tokens(self, request: Request) -> list[int]:
        words = self.text(request).split()
        return request.prompt_token_ids or [zlib.crc32(word.encode()) for word in words]

    def text(self, request: Request) -> str:
        if request.kind != "generate":
            return " ".join(map(str, request.inputs.values()))
        turns = "\n".join(f"{turn['role']}: {outline_of(turn)}" for turn in request.messages or ())
        own = request.prompt or turns or " ".join(map(str, request.prompt_token_ids or ()))
        return (prefix_text(self._named_prompts, request) or "") + own

    def close(self) -> None:
        """It holds nothing."""


def prefix_text(named_prompts: Mapping[str, str], request: Request) -> str | None:
    if request.prefix and request.prefix not in named_prompts:
        raise unknown_prefix(request.prefix)
    return named_prompts[request.prefix] if request.prefix else None
