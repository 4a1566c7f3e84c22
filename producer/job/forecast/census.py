"""Goes through all rows of a job: which will fail, and how many tokens the others have."""

import logging
import time
from array import array
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from blockq.producer.job.forecast.counters import TokenCounter
from blockq.producer.job.forecast.rehearsal import Rehearsal
from blockq.producer.job.scratch import Scratch
from blockq.producer.job.sorting.likeness import shared_bytes
from blockq.producer.tables.prompts.rows import Row
from blockq.protocol import codec
from blockq.protocol.errors import Code
from blockq.protocol.request import Request
from blockq.protocol.result import Result

log = logging.getLogger(__name__)

_TOKEN_BYTES = array("I").itemsize
_SHOWN_FAILURES = 5
_LOG_SECONDS = 10.0


class Prompts:
    """Counts tokens. Those of a start that prompts share are distinct only once."""

    def __init__(self) -> None:
        self.tokens = 0
        self._scratch = Scratch("CREATE TABLE prompts (salt TEXT, tokens BLOB);")

    def add(self, request: Request, tokens: list[int]) -> None:
        self.tokens += len(tokens)
        packed = array("I", tokens).tobytes()
        # Without KV, only equal texts share their work.
        salt = request.cache_salt if request.kind == "generate" else codec.digest(packed)
        salt = f"{request.model} {salt}"
        self._scratch.run("INSERT INTO prompts VALUES (?, ?)", salt, packed)

    def distinct_tokens(self) -> int:
        count, salt_before, before = 0, None, b""
        for salt, packed in self._scratch.select("SELECT * FROM prompts ORDER BY salt, tokens"):
            shared = shared_bytes(before, packed) if salt == salt_before else 0
            count += len(packed) // _TOKEN_BYTES - shared // _TOKEN_BYTES
            salt_before, before = salt, packed
        return count

    def close(self) -> None:
        self._scratch.close()


@dataclass
class Census:
    prompt_tokens: int = 0  # of the rows that can run
    distinct_tokens: int = 0
    failing: int = 0
    too_long: int = 0  # of the failing
    first_failures: list[str] = field(default_factory=list)
    counting_seconds: float = 0.0  # which a real run does not spend
    requests: Counter[int] = field(default_factory=Counter)  # by step, like the next
    step_tokens: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(
        cls,
        rehearsal: Rehearsal,
        counter: TokenCounter,
        take: Callable[[Row, int, Request], None] = lambda row, step, request: None,
    ) -> "Census":
        """`take` gets each request that can run, with its row and its step."""
        census, log_at = cls(), time.monotonic() + _LOG_SECONDS

        def ask(row: Row, step: int, request: Request) -> None:
            began = time.monotonic()
            try:
                prompts.add(request, tokens := counter.tokens(request))
            finally:
                census.counting_seconds += time.monotonic() - began
            census.requests[step] += 1
            census.step_tokens[step] += len(tokens)
            take(row, step, request)

        with closing(Prompts()) as prompts:
            for number, (row, failure) in enumerate(rehearsal.walk(ask)):
                if time.monotonic() >= log_at:
                    log_at = time.monotonic() + _LOG_SECONDS
                    log.info("checked %d rows", number)
                if failure:
                    census._fail(row, failure)
            began = time.monotonic()
            census.prompt_tokens, census.distinct_tokens = prompts.tokens, prompts.distinct_tokens()
            census.counting_seconds += time.monotonic() - began
        return census

    def _fail(self, row: Row, failure: Result) -> None:
        self.failing += 1
        self.too_long += failure.error_code == Code.CONTEXT_LENGTH
        if len(self.first_failures) < _SHOWN_FAILURES:
            self.first_failures.append(f"{row.place}: {failure.error}")
