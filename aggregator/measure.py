"""Counts a prompt's tokens with the tokenizer that the queue's workers have published."""

import logging
import zlib
from array import array
from collections.abc import Sequence
from functools import lru_cache

import msgspec
from tokenizers import Tokenizer

from blockq.aggregator.packing import TOKEN_BYTES
from blockq.protocol.images import outline_of
from blockq.protocol.request import Request

log = logging.getLogger(__name__)

_HEAD_BYTES = 16_384 * TOKEN_BYTES
_SAMPLE_CHARACTERS = 1 << 16  # a longer text is judged by its start, in bounded time and memory


class PromptSize(msgspec.Struct, gc=False):
    length: int
    head: bytes
    tokens: bytes = b""  # all ids of a plain prompt, so that the worker need not tokenize it again


class PromptSizer:
    """With no tokenizer, as before the first worker or behind `--upstream`, it counts bytes."""

    def __init__(self, digest: str = "", packed: bytes | None = None) -> None:
        self.digest = digest
        self._tokenizer: Tokenizer | None = None
        self._measure_prefix = lru_cache(maxsize=64)(lambda text: self._measure([text])[0])
        if packed:
            try:
                self._tokenizer = Tokenizer.from_str(zlib.decompress(packed).decode())
            except Exception as error:  # all that the library raises
                log.warning("cannot load the workers' tokenizer, so sorting by bytes: %s", error)
            else:
                self._tokenizer.no_truncation()
                self._tokenizer.no_padding()

    def measure(
        self, requests: Sequence[Request], prefixes: Sequence[str | None]
    ) -> list[PromptSize]:
        sizes = self._measure([_text(request) for request in requests])
        for index, (request, prefix) in enumerate(zip(requests, prefixes, strict=True)):
            if request.kind != "generate":  # it leaves no KV, so its start does not matter
                given = request.embed if isinstance(request.embed, list) else ()
                sizes[index] = PromptSize(len(given) or sizes[index].length, b"")
            elif ids := request.prompt_token_ids:
                sizes[index] = PromptSize(len(ids), _head(ids))
            elif prefix:
                before, own = self._measure_prefix(prefix), sizes[index]
                head = (before.head + own.head)[:_HEAD_BYTES]
                sizes[index] = PromptSize(before.length + own.length, head)
            elif request.messages:
                sizes[index].tokens = b""
        return sizes

    def _measure(self, texts: Sequence[str]) -> list[PromptSize]:
        if self._tokenizer is None:
            contents = (text.encode() for text in texts)
            return [PromptSize(-(-len(raw) // TOKEN_BYTES), raw[:_HEAD_BYTES]) for raw in contents]
        samples = [text[:_SAMPLE_CHARACTERS] for text in texts]
        sizes = []
        for text, encoding in zip(texts, self._tokenizer.encode_batch_fast(samples), strict=True):
            ids = encoding.ids
            if len(text) > _SAMPLE_CHARACTERS:
                sizes.append(PromptSize(len(ids) * len(text) // _SAMPLE_CHARACTERS, _head(ids)))
            else:
                sizes.append(PromptSize(len(ids), _head(ids), msgspec.msgpack.encode(ids)))
        return sizes


def _text(request: Request) -> str:
    """A chat template adds about the same to every request, so it is left out."""
    if request.prompt:
        return request.prompt
    if request.kind != "generate":
        return " ".join(text for text in request.inputs.values() if isinstance(text, str))
    tools = [msgspec.json.encode(request.tools).decode()] if request.tools else []
    turns = map(outline_of, request.messages or ())
    return "\n".join([*tools, *turns])


def _head(ids: Sequence[int]) -> bytes:
    return array("I", ids[: _HEAD_BYTES // TOKEN_BYTES]).tobytes()
