"""Compiles each new schema in a child process first, where a crash or a long wait harms nobody.

The child reads one JSON schema on each line, and answers with a line of its own: the schema as
llguidance takes it, or why there is none.
"""

import json
import queue
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from blockq.worker.engine.schemas.errors import explained
from blockq.worker.engine.schemas.rewrite import rewrite
from blockq.worker.engine.schemas.tree import as_map

Result = TypeVar("Result")
Child = subprocess.Popen[bytes]

LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the output
CPU_SECONDS = 3
STACK_BYTES = 8 << 20
_MEMORY_BYTES = 2 << 30
_MOST_CHILDREN = 8
_PATIENCE_SECONDS = 0.3  # for a busy child, which is about what starting another takes

# Given free whitespace, small models spend all their tokens on it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# A key that is spelled with `\u` would get past the pattern that it matches.
_PLAIN_KEYS = {"json_allowed_escapes": 'nrbtf"\\'}
_TOO_DEEP = "it is too large, or its '$ref's or a 'pattern' nest too deeply"
_DEATHS = {
    -signal.SIGPROF: f"it takes over {CPU_SECONDS} seconds to compile; "
    "make it smaller, as with a shorter 'enum' or fewer 'properties'",
    **dict.fromkeys([-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT], _TOO_DEEP),
}

_stack_lock = threading.Lock()


class BadSchema(Exception):
    """Its text says why, in words for the user."""


class Trials:
    """Any number of threads may try at once. A child ends when its input is closed."""

    def __init__(self) -> None:
        self._idle = queue.SimpleQueue[Child]()
        self._places = threading.Semaphore(_MOST_CHILDREN)
        self._choosing = threading.Lock()
        self._children: set[Child] = set()

    def run(self, schema: bytes) -> str:
        """From JSON on one line, the JSON of a schema that is safe to compile."""
        with self._places:
            child, line = self._child(), b""
            assert child.stdin
            assert child.stdout
            with suppress(BrokenPipeError):
                child.stdin.write(schema + b"\n")
                child.stdin.flush()
                line = child.stdout.readline()
            if not line.endswith(b"\n"):
                status = self._end(child)
                if status not in _DEATHS:
                    raise RuntimeError(f"the schema compiler ended with status {status}")
                raise BadSchema(_DEATHS[status])
            if self._idle.empty():
                self._idle.put(child)
            else:
                self._end(child)
        if line.startswith(b'"'):
            raise BadSchema(json.loads(line))
        return line.decode().rstrip()

    def close(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._end(self._idle.get_nowait())

    def _child(self) -> Child:
        with self._choosing:
            with suppress(queue.Empty):
                child = self._idle.get(bool(self._children), _PATIENCE_SECONDS)
                if child.poll() is None:
                    return child
                self._end(child)
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # a crash report would quote the schema
                start_new_session=True,
            )
            self._children.add(child)
            return child

    def _end(self, child: Child) -> int:
        self._children.discard(child)
        child.communicate()
        return child.returncode


def on_stack(size: int, work: Callable[[], Result]) -> Result:
    """The compiler recurses, and the stack that a thread has by default differs by system."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_lock:
            before = threading.stack_size(size)
            future = pool.submit(work)
            threading.stack_size(before)
        return future.result()


def _answer(line: bytes, tokens: LLTokenizer) -> str:
    try:
        schema = json.loads(line)
        rewrite(schema)
        options = _OPTIONS | (_PLAIN_KEYS if b'"patternProperties"' in line else {})
        schema["x-guidance"] = options | as_map(schema.get("x-guidance"))
        text = json.dumps(schema)
        matcher = LLMatcher(
            tokens, LLMatcher.grammar_from_json_schema(text), log_level=0, limits=LIMITS
        )
    except (MemoryError, RecursionError):
        return json.dumps(_TOO_DEEP)
    matcher.compute_bitmask()
    if matcher.is_error():
        return json.dumps(explained(matcher.get_error(), json.loads(line)))
    return text


def _serve() -> None:
    tokens = LLTokenizer("byte")
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
        print(_answer(line, tokens), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    on_stack(STACK_BYTES, _serve)
