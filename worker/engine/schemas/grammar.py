"""Compiles schemas, and says which tokens may come next."""

import json
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from numpy.typing import NDArray

from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.protocol.request import Request
from blockq.worker.engine.schemas.errors import explained
from blockq.worker.engine.schemas.sandbox import LIMITS, BadSchema, SchemaSandbox
from blockq.worker.engine.schemas.tree import Schema
from blockq.worker.engine.schemas.unique import schemas_of
from blockq.worker.engine.subprocesses import STACK_BYTES
from blockq.worker.engine.text.parsing.asking import call_schema
from blockq.worker.engine.work import checkpoint

Value = TypeVar("Value")

_REMEMBERED = 32  # schemas
_REMEMBERED_BYTES = 192 << 20
_LARGE_BYTES = 128 << 10
_COMPILED_FACTOR = 50  # over its JSON
_LEXER_BYTES_A_SECOND = 150e6  # at most, while it makes masks
_MOST_WEAR = 0.3  # seconds, in which a lexer gets about half way to its limit of states

_stack_lock = threading.Lock()


@dataclass(slots=True)
class _Start:
    """All copies of its matcher share one lexer, which keeps each state that a mask has met."""

    matcher: LLMatcher
    mask: bytes  # its first, which all variants need in the same step
    seconds: float
    wear: float  # seconds of masks, beyond those that make it worth compiling again


class Grammar:
    """One variant's place in its schema."""

    def __init__(self, start: _Start, field: str, schema: Schema) -> None:
        """The `field` and its `schema` are for the message of an error."""
        self._start = start
        self._matcher, self._mask = start.matcher, start.mask
        self.seconds = start.seconds  # that its first mask took
        self._schema = schema
        self._field = field

    def copy(self) -> "Grammar":
        """Of one that has accepted nothing."""
        copy = Grammar(self._start, self._field, self._schema)
        copy._matcher = self._matcher.deep_copy()
        return copy

    def allowed(self) -> NDArray[np.uint8]:
        """A bit for each token, the lowest first. It may not be changed."""
        began = time.perf_counter()
        mask = self._mask or self._matcher.compute_bitmask()
        self._start.wear += time.perf_counter() - began
        return np.frombuffer(mask, np.uint8)

    def check(self) -> None:
        """Raises InvalidRequest if it has come to a dead end, or to a limit of its work."""
        if self._has_failed():
            raise _invalid(self._field, explained(self._matcher.get_error(), self._schema))

    def accept(self, token: int) -> bool:
        """Whether the value is complete with this token."""
        self._mask = b""
        self._matcher.consume_token(token)
        self.check()
        return self._matcher.is_stopped()

    def try_accept(self, tokens: list[int]) -> bool:
        """Whether they are allowed. If not, the grammar is of no more use."""
        self._mask = b""
        taken = self._matcher.try_consume_tokens(tokens)
        return taken == len(tokens) and not self._has_failed()

    def is_whole(self) -> bool:
        """Whether it may end here."""
        return self._matcher.is_accepting()

    def _has_failed(self) -> bool:
        if (failed := self._matcher.is_error()) and "lexer error" in self._matcher.get_error():
            self._start.wear = math.inf  # it would fail every later request too
        return failed


class _Once(Generic[Value]):
    """Work that the first thread to ask does for all. A bad schema stays bad."""

    def __init__(self, work: Callable[..., Value], *arguments: Any) -> None:
        self._work = partial(work, *arguments)
        self._lock = threading.Lock()
        self.values: list[Value] = []
        self._refusal: str | None = None

    def get(self, field: str) -> Value:
        checkpoint()
        with self._lock:
            if not self.values and self._refusal is None:
                try:
                    self.values.append(self._work())
                except BadSchema as error:
                    self._refusal = str(error)
        if self._refusal is not None:
            raise _invalid(field, self._refusal)
        return self.values[0]


class _Starts:
    """The compiled schemas that were used last, as long as their lexers have not grown too much."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[str, _Once[_Start]] = {}

    def get(self, tokens: LLTokenizer, source: str, field: str) -> _Start:
        with self._lock:
            kept = self._kept
            sizes = {each: _bytes_of(each, once.values) for each, once in kept.items()}
            while sum(sizes.values()) > _REMEMBERED_BYTES:
                del kept[largest := max(sizes, key=sizes.__getitem__)], sizes[largest]
            once = kept[source] = kept.pop(source, _Once[_Start](_matcher, tokens, source))
            if len(kept) > _REMEMBERED:
                del kept[next(iter(kept))]
        return once.get(field)


def _bytes_of(source: str, compiled: list[_Start]) -> float:
    wear = max(compiled[0].wear, 0) if compiled else 0
    grown = _LEXER_BYTES_A_SECOND * wear if wear < _MOST_WEAR else math.inf
    return _COMPILED_FACTOR * len(source) + grown


class GrammarCompiler:
    """Several threads may use it at once. A schema is known by its text, so key order counts."""

    def __init__(self, tokenizer: Any, vocabulary_size: int, end_tokens: frozenset[int]) -> None:
        size = max(vocabulary_size, len(tokenizer))
        # Takes a second and some memory, which a worker that sees no schema is spared.
        self._tokens = _Once(from_tokenizer, tokenizer, size, sorted(end_tokens) or None)
        self._sandbox = SchemaSandbox()
        self._tried = lru_cache(8 * _REMEMBERED)(partial(_Once[str], self._sandbox.check))
        self._large_tried = lru_cache(_REMEMBERED)(self._tried.__wrapped__)
        self._starts = _Starts()

    def compile(self, request: Request) -> Grammar:
        """Of its `json_schema`, or of a call to its tools. Variants take copies of it."""
        if not request.callable_tools:
            return self._compile(request.json_schema or {}, "json_schema")
        try:
            return self._compile(call_schema(request), "tools")
        except InvalidRequest:  # the part at fault fails on its own too, and has a name
            for field, schema in schemas_of(request).values():
                self.tried(schema, field)
            raise

    def tried(self, schema: Schema, field: str) -> str:
        """As JSON that is safe to compile."""
        given = msgspec.json.encode(schema)
        return (self._large_tried if len(given) > _LARGE_BYTES else self._tried)(given).get(field)

    def compile_lark(self, lark: str, field: str) -> Grammar:
        """Each schema in it must have been `tried`."""
        return self._grammar(json.dumps({"grammars": [{"lark_grammar": lark}]}), field, {})

    def tokenize(self, text: str) -> list[int]:
        """For a grammar that has been compiled. Unlike the model's tokenizer, it adds no space."""
        return self._tokens.get("").tokenize_str(text)

    def close(self) -> None:
        self._sandbox.close()

    def _compile(self, schema: Schema, field: str) -> Grammar:
        safe = self.tried(schema, field)
        return self._grammar(f'{{"grammars": [{{"json_schema": {safe}}}]}}', field, schema)

    def _grammar(self, source: str, field: str, schema: Schema) -> Grammar:
        try:
            tokens = self._tokens.get(field)
        except ValueError as error:
            message = f"does not work with this model's tokenizer: {error}"
            raise bad_field(field, message[:300], Code.UNSUPPORTED) from None
        return Grammar(self._starts.get(tokens, source, field), field, schema)


def _matcher(tokens: LLTokenizer, source: str) -> _Start:
    compile = partial(LLMatcher, tokens, source, log_level=0, limits=LIMITS)
    asked = time.perf_counter()
    matcher = _on_large_stack(compile)
    began = time.thread_time()
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        (grammar,) = json.loads(source)["grammars"]
        raise BadSchema(explained(matcher.get_error(), grammar.get("json_schema", {})))
    return _Start(matcher, mask, time.thread_time() - began, 4 * (asked - time.perf_counter()))


def _on_large_stack(work: Callable[[], Value]) -> Value:
    """The compiler recurses. What fitted the sandbox's stack fits this one with room to spare."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_lock:
            before = threading.stack_size(4 * STACK_BYTES)
            future = pool.submit(work)
            threading.stack_size(before)
        return future.result()


def _invalid(field: str, reason: str) -> InvalidRequest:
    return bad_field(field, f": {reason}", Code.INVALID_SCHEMA)
