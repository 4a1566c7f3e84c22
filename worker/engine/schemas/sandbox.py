"""Compiles each new schema in a child process first, where a crash or a long wait harms nobody."""

import json
import queue
import resource
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from blockq.worker.engine.schemas.errors import explained
from blockq.worker.engine.schemas.rewrite import rewrite
from blockq.worker.engine.schemas.tree import as_map
from blockq.worker.engine.subprocesses import Subprocess, SubprocessDied

LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the output
# Of CPU time: about five times what real schemas of each size take. 2,000 properties take one.
_SMALL_SECONDS, _LARGE_SECONDS, _SECONDS_A_MEGABYTE = 0.8, 3, 5
_LARGE_BYTES = 8 << 10
_MEMORY_BYTES = 384 << 20  # the largest grammar that llguidance takes needs about 220
_MOST_CHILDREN = 8
_PATIENCE_SECONDS = 0.3  # for a busy child, which is about what starting another takes

# Given free whitespace, small models spend all their tokens on it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# A key that is spelled with `\u` would get past the pattern that it matches.
_PLAIN_KEYS = {"json_allowed_escapes": 'nrbtf"\\'}
_TOO_DEEP = "it is too large, or its '$ref's or a 'pattern' nest too deeply"
_DEATHS = {
    -signal.SIGPROF: f"it is over the limit of {_SMALL_SECONDS} seconds to compile, or from 8 KiB "
    f"on of {_LARGE_SECONDS} and {_SECONDS_A_MEGABYTE} more for each MB; "
    "make it smaller, as with a shorter 'enum' or fewer 'properties'",
    **dict.fromkeys([-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT], _TOO_DEEP),
}

_Child = Subprocess[[bytes], str]


class BadSchema(Exception):
    """Its text says why, in words for the user."""


class SchemaSandbox:
    """Any number of threads may use it at once. It keeps one child, and starts more at need."""

    def __init__(self) -> None:
        self._idle = queue.SimpleQueue[_Child]()
        self._places = threading.Semaphore(_MOST_CHILDREN)
        self._choosing = threading.Lock()
        self._started = False

    def check(self, schema: bytes) -> str:
        """From JSON, the JSON of a schema that is safe to compile. Raises BadSchema."""
        with self._places:
            child = self._child()
            try:
                return child(schema)
            except SubprocessDied as death:
                if death.status in _DEATHS:
                    raise BadSchema(_DEATHS[death.status]) from None
                raise
            finally:
                if self._idle.empty():
                    self._idle.put(child)  # even a dead one, so that nobody waits for it in vain
                else:
                    child.close()

    def close(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._idle.get_nowait().close()

    def _child(self) -> _Child:
        with self._choosing, suppress(queue.Empty):
            started, self._started = self._started, True
            child = self._idle.get(started, _PATIENCE_SECONDS)
            if child.is_alive():
                return child
            child.close()
        return Subprocess(_confined_compiler, quiet=True)  # a crash report would quote the schema


def _confined_compiler() -> Callable[[bytes], str]:
    rewrite({"$ref": "#"})  # what that imports is not a schema's time
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    return partial(_compile, LLTokenizer("byte"))


def _compile(tokens: LLTokenizer, given: bytes) -> str:
    large = _LARGE_SECONDS + _SECONDS_A_MEGABYTE * len(given) / 1e6
    seconds = _SMALL_SECONDS if len(given) < _LARGE_BYTES else large
    signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
    try:
        schema = json.loads(given)
        rewrite(schema)
        options = _OPTIONS | (_PLAIN_KEYS if b'"patternProperties"' in given else {})
        schema["x-guidance"] = options | as_map(schema.get("x-guidance"))
        text = json.dumps(schema)
        matcher = LLMatcher(
            tokens, LLMatcher.grammar_from_json_schema(text), log_level=0, limits=LIMITS
        )
    except (MemoryError, RecursionError):
        raise BadSchema(_TOO_DEEP) from None
    matcher.compute_bitmask()
    if matcher.is_error():
        raise BadSchema(explained(matcher.get_error(), json.loads(given)))
    return text
