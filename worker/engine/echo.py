"""An engine with no model, for testing a deployment and for measuring the queue alone."""

import math
import re
import time
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from blockq.protocol.errors import Code, bad_field
from blockq.protocol.fields import FIELDS, Priority
from blockq.protocol.images import text_of
from blockq.protocol.result import Choice, FinishReason, Piece
from blockq.protocol.vectors import Vector
from blockq.settings.engine import ECHO_MODEL, EngineSettings, is_echo
from blockq.worker.engine.contract import (
    Embedded,
    EngineInfo,
    EngineLoad,
    Event,
    Finished,
    Room,
    Scored,
    Streamed,
    Task,
    refuse,
)
from blockq.worker.engine.loops import loop_detector
from blockq.worker.engine.text.stops import StopMatcher
from blockq.worker.engine.work import checkpoint
from blockq.worker.scheduling.line import Line

_DIMENSIONS = 384
_SLICE = 1 << 16  # characters
_WORD_END = re.compile(r"\S(?=\s)")
_WORD = re.compile(r"\s*\S+|\s+")
# An echo has no tokens to choose from. Of the fields that ask for more than a text, it takes these.
_TAKEN = ("n", "metadata", "reasoning_effort", "tool_choice")
_NEED_A_MODEL = [
    name for name, field in FIELDS.items() if (field.adds or field.prolongs) and name not in _TAKEN
] + ["logit_bias", "continue_final_message"]
_PROMPT_NAMES = (None, "", "query", "document")  # which every model takes


@dataclass(slots=True)
class Echo:
    task: Task
    words: list[str]
    prompt_tokens: int
    finish_reason: FinishReason
    sent: list[int]  # words, for each variant
    pooled: Vector | float = 0.0  # the answer, where that is no text
    started_at: float = 0.0


class EchoEngine:
    """Repeats the prompt, a word for a token: at once, or a word a step when it streams.

    An embedding counts a text's words by their hashes. A score is the share of the query's words
    that the document has.
    """

    def __init__(self, settings: EngineSettings) -> None:
        name = settings.model if is_echo(settings.model) else ECHO_MODEL
        about = name, name, "cpu", "none", settings.batching, "echo"
        self.info = EngineInfo(*about, kinds=("generate", "embed", "rerank"))
        self._capacity = settings.max_sequences or 256
        self._line = Line[Echo]()
        self._running: dict[int, Echo] = {}
        self._generated = 0

    def prepare(self, task: Task) -> Echo:
        request = task.request
        refuse(request, _NEED_A_MODEL, "needs a real model")
        if request.kind != "generate":
            return _pooled(task)
        if request.messages:
            prompt = text_of(request.messages[-1])
        else:
            prompt = request.prompt or " ".join(map(str, request.prompt_token_ids or ()))
        words, prompt_tokens, loop = list[str](), 0, loop_detector(request)
        reason: FinishReason = "stop"
        for some in _slices((task.prefix_text or "") + prompt):
            prompt_tokens += len(found := _WORD.findall(some))
            if reason == "stop":
                words += found[: request.output_limit - len(words)]
                if loop and loop.found(words):
                    del words[loop.due :]
                    reason = "repetition"
                elif prompt_tokens > request.output_limit:
                    reason = "length"
        if request.stop:
            matcher = StopMatcher(request.stop)
            words = _WORD.findall(matcher.feed("".join(words), final=True))
            reason = "stop" if matcher.stopped else reason
        sent = [0] * request.n
        for index, piece in task.published.items():
            sent[index] = len(piece.token_ids)
        return Echo(task, words, prompt_tokens, reason, sent)

    def add(self, block: Sequence[Echo]) -> None:
        for echo in block:
            self._line.add(echo.task.key, echo, echo.task.request, echo.prompt_tokens)

    def abort(self, key: int) -> None:
        self._line.remove(key)
        self._running.pop(key, None)

    def busy(self) -> bool:
        return bool(self._running or self._line)

    def step(self) -> list[Event]:
        now = time.monotonic()
        while len(self._running) < self._capacity and (echo := self._line.pop()):
            echo.started_at = now
            self._running[echo.task.key] = echo
        events: list[Event] = []
        for key, echo in list(self._running.items()):
            if echo.task.request.stream and (sent := min(echo.sent)) < len(echo.words):
                index = echo.sent.index(sent)
                echo.sent[index] += 1
                events.append(Streamed(key, Piece(echo.words[sent], index, [sent])))
            else:
                events.append(self._finish(self._running.pop(key)))
        return events

    def wake(self) -> None:
        """Its steps never wait."""

    def room(self, priority: Priority) -> Room:
        return Room(self._capacity - self._line.waiting(priority).requests, 1 << 20)

    def load(self) -> EngineLoad:
        return EngineLoad(len(self._running), len(self._line), generated_tokens=self._generated)

    def close(self) -> None:
        self._running.clear()

    def _finish(self, echo: Echo) -> Event:
        request = echo.task.request
        common = echo.task.key, echo.prompt_tokens, echo.finish_reason == "length", echo.started_at
        if isinstance(echo.pooled, array):
            return Embedded(*common, echo.pooled)
        if request.query is not None:
            return Scored(*common, echo.pooled)
        text, count = "".join(echo.words), len(echo.words)
        choices = [
            Choice(
                index=index, text=text, finish_reason=echo.finish_reason, completion_tokens=count
            )
            for index in range(len(echo.sent))
        ]
        self._generated += count * len(choices)
        return Finished(
            echo.task.key, choices, echo.prompt_tokens, 0, echo.started_at, echo.started_at
        )


def _slices(text: str) -> Iterator[str]:
    """Each ends with a word. Few enough of those for the GIL and the memory."""
    start = 0
    while start < len(text):
        checkpoint()
        end = found.end() if (found := _WORD_END.search(text, start + _SLICE)) else len(text)
        yield text[start:end]
        start = end


def _pooled(task: Task) -> Echo:
    request = task.request
    if request.prompt_name not in _PROMPT_NAMES:
        refuse(request, ["prompt_name"], "needs a real model")
    if (request.dimensions or 0) > _DIMENSIONS:
        raise bad_field("dimensions", f"is more than the model's {_DIMENSIONS}")
    read = request.embed or request.document or ""
    count = sum(1 for _ in _words(read))
    first, end = 0, min(count, request.max_tokens_per_doc or count)
    if end > (most := request.truncate_prompt_tokens or end):
        if request.truncate == "none":
            problem = f"is 'none', and the input is over {most} tokens"
            raise bad_field("truncate", problem, Code.CONTEXT_LENGTH)
        first, end = (end - most, end) if request.truncate == "start" else (0, most)
    echo = Echo(task, [], end - first, "length" if end - first < count else "stop", [0])
    kept = islice(_words(read), first, end)
    if request.query is None:
        echo.pooled = _counted(kept, request.dimensions or _DIMENSIONS)
    else:
        asked = set(islice(_words(request.query), request.max_tokens_per_query))
        echo.pooled = len(asked.intersection(kept)) / max(len(asked), 1)
    return echo


def _words(read: str | list[int]) -> Iterator[str]:
    if isinstance(read, list):
        return map(str, read)
    return (word for some in _slices(read) for word in some.split())


def _counted(words: Iterable[str], dimensions: int) -> Vector:
    counts = Counter(zlib.crc32(word.encode()) % dimensions for word in words)
    vector, length = array("f", bytes(4 * dimensions)), math.hypot(*counts.values())
    for place, count in counts.items():
        vector[place] = count / length
    return vector
