"""What counts a request's tokens, and the guess where the model's tokenizer is not at hand."""

import zlib
from collections.abc import Callable, Mapping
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


class ByModel:
    """Each request is counted by its own model's counter, which `make` gives at first need."""

    def __init__(
        self, model_of: Callable[[Request], str], make: Callable[[str], TokenCounter]
    ) -> None:
        self.exact = True
        self._model_of, self._make = model_of, make
        self._counters: dict[str, TokenCounter] = {}

    def tokens(self, request: Request) -> list[int]:
        return self._of(request).tokens(request)

    def text(self, request: Request) -> str:
        return self._of(request).text(request)

    def close(self) -> None:
        for counter in self._counters.values():
            counter.close()

    def _of(self, request: Request) -> TokenCounter:
        if (model := self._model_of(request)) not in self._counters:
            self._counters[model] = self._make(model)
            self.exact &= self._counters[model].exact
        return self._counters[model]


def prefix_text(named_prompts: Mapping[str, str], request: Request) -> str | None:
    if request.prefix and request.prefix not in named_prompts:
        raise unknown_prefix(request.prefix)
    return named_prompts[request.prefix] if request.prefix else None
