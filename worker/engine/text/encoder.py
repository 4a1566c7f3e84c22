"""Turns a task's prompt into tokens, or into the error that says why it has none."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tokenizers.models import BPE
from transformers import PreTrainedTokenizerBase

from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.worker.engine.contract import Task
from blockq.worker.engine.subprocesses import (
    Subprocess,
    SubprocessDied,
    pickle_by_fields,
    try_offload,
    warn_of_fallback,
)
from blockq.worker.engine.text.chat import ChatTemplate, Thoughts
from blockq.worker.engine.text.reading import most_characters, read_enough
from blockq.worker.engine.text.template import MANY_TURNS
from blockq.worker.scheduling.memory.prefixes import common_length

if TYPE_CHECKING:  # the child that tokenizes is spared torch
    from blockq.worker.model.images.inputs import ImageInputs

_WINDOW = 512  # characters at a named prompt's end that are tokenized again with each request
_OPEN = 16  # tokens at its end that the text after it may change
_OVERLAP = 16  # tokens before those, on which the window and the whole must agree

pickle_by_fields(Task)


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    named: int = 0  # how many of the first tokens come from a named prompt alone
    thoughts: Thoughts | None = None
    images: tuple[tuple[int, str], ...] = ()  # where each begins, and its digest
    image_inputs: "ImageInputs | None" = None  # what the runner needs of them


@dataclass(frozen=True, slots=True)
class _EncodedPrefix:
    """A text that ends in a named prompt, tokenized once."""

    tokens: tuple[int, ...]
    window: list[int] | None  # the tokens of its last characters, if they end as `tokens` does


class PromptEncoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocabulary_size: int,
        longest: int,
        limit: str,
        offload: bool = False,
    ) -> None:
        """Prompts may have `longest` tokens; `limit` says why, in words.

        With `offload`, a child process does the work of `encode` whenever it is free.
        """
        self.chat = ChatTemplate(tokenizer)
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary_size
        self._longest = longest
        self._limit = limit
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
        self._head = lru_cache(maxsize=64)(self._encode_head)
        self._child: Subprocess[[Task], Prompt] | None = None
        self._child_free = threading.Lock()
        if offload:
            given = tokenizer, vocabulary_size, longest, limit
            self._child = try_offload("tokenizing", _encode_function, *given)

    def portable(self) -> str | None:
        """The tokenizer as JSON, if that alone gives the same ids."""
        if self._backend is None:
            return None
        sample = " Ünïcode,  12345 and 文字\n"
        same = self._backend.encode(sample).ids == self._tokenizer.encode(sample)
        return str(self._backend.to_str()) if same else None

    def encode(self, task: Task) -> Prompt:
        tokenized = task.request.prompt_token_ids or (task.token_ids and not task.prefix_text)
        child = self._child  # which has no checkpoints, and so gets no long chat
        if child and not (tokenized or _is_long(task)) and self._child_free.acquire(blocking=False):
            try:
                return child(task)
            except SubprocessDied as death:
                warn_of_fallback("tokenizing", death)
                self._child = None
            finally:
                self._child_free.release()
        request, named = task.request, task.prefix_text or ""
        if request.prompt_token_ids is not None:
            field, prompt = "prompt_token_ids", Prompt(request.prompt_token_ids)
        elif request.messages is not None:
            return self.encode_chat(task, self.chat)
        elif task.token_ids is not None and not named:
            field, prompt = "prompt", Prompt(list(task.token_ids))
        else:
            text = named + (request.prompt or "")
            field, prompt = "prompt", self._join("prompt", text, len(named), special=True)
        self._check(field, prompt.tokens, self._longest)
        return prompt

    def encode_chat(self, task: Task, chat: ChatTemplate) -> Prompt:
        request, named = task.request, task.prefix_text or ""
        said = sum(bool(each["content"]) for each in request.messages or ())
        self.check_length("messages", said + len(request.callable_tools))
        text = chat.render(request, named)
        opening = chat.opening(named) if named else ""
        cut = len(opening) if text.startswith(opening) else 0
        # The template has written the start token, if the model wants one.
        prompt = self._join("messages", text, cut, special=False)
        self._check("messages", prompt.tokens, self._longest)
        return Prompt(prompt.tokens, prompt.named, chat.thoughts(request, text))

    def check_length(self, field: str, length: int) -> None:
        """Of a prompt that may yet grow."""
        if length > self._longest:
            raise self._too_long(field, f"at least {length}", self._longest)

    def encode_label(self, label: str, prompt_tokens: int) -> list[int]:
        tokens = self._encode_bounded("labels", label, special=False)
        self._check("labels", tokens, self._longest + 1 - prompt_tokens)
        return tokens

    def encode_text(self, text: str) -> list[int]:
        return self._encode(text, special=False)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()

    def _check(self, field: str, tokens: list[int], longest: int) -> None:
        if not tokens:
            raise bad_field(field, "gives no tokens", Code.EMPTY_PROMPT)
        if len(tokens) > longest:
            raise self._too_long(field, str(len(tokens)), longest)
        if max(tokens) >= self._vocabulary_size:
            raise bad_field(
                field,
                f"holds token {max(tokens)}, "
                f"outside the model's vocabulary of {self._vocabulary_size}",
                Code.INVALID_TOKEN,
            )

    def _too_long(self, field: str, count: str, longest: int) -> InvalidRequest:
        message = f"has {count} tokens, but only {longest} fit {self._limit}"
        return bad_field(field, message, Code.CONTEXT_LENGTH)

    def _join(self, field: str, text: str, cut: int, special: bool) -> Prompt:
        """The tokens of `text`, whose first `cut` characters many requests share."""
        if not cut:
            return Prompt(self._encode_bounded(field, text, special))
        head = self._head(field, text[:cut], special)
        # The head's last token is left out, so that the count seldom depends on what follows.
        stable = head.tokens[:-1]
        if head.window:
            settled = len(head.window) - _OPEN
            rest = self._encode_bounded(field, text[cut - _WINDOW :], special=False)
            if rest[:settled] == head.window[:settled]:
                kept = len(head.tokens) - _OPEN
                named = kept + common_length(stable[kept:], rest[settled:])
                return Prompt([*head.tokens[:kept], *rest[settled:]], named)
        tokens = self._encode_bounded(field, text, special)
        return Prompt(tokens, common_length(stable, tokens))

    def _encode_head(self, field: str, text: str, special: bool) -> _EncodedPrefix:
        tokens = self._encode_bounded(field, text, special)
        # BPE merges neighbours, so a change spreads token by token and the overlap would show it.
        local = self._backend is not None and isinstance(self._backend.model, BPE)
        if local and len(text) > 2 * _WINDOW:
            window, shared = self._encode(text[-_WINDOW:], special=False), _OPEN + _OVERLAP
            if len(window) > shared and window[-shared:] == tokens[-shared:]:
                return _EncodedPrefix(tuple(tokens), window)
        return _EncodedPrefix(tuple(tokens), None)

    def _encode_bounded(self, field: str, text: str, special: bool) -> list[int]:
        """Refuses a huge text after a look at its start."""
        read = 0

        def look(size: int) -> list[int]:
            nonlocal read
            return self._encode(text[: (read := size)], special)

        most = most_characters(self._longest)
        tokens = read_enough(field, look, len(text), self._longest + _OPEN, most)
        if read < len(text):
            raise self._too_long(field, f"over {self._longest}", self._longest)
        return tokens

    def _encode(self, text: str, special: bool) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=special, verbose=False)
        return tokens


def _is_long(task: Task) -> bool:
    return len(task.request.messages or ()) > MANY_TURNS


def _encode_function(*arguments: Any) -> Callable[[Task], Prompt]:
    return PromptEncoder(*arguments).encode
