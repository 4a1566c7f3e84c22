"""Goes through all rows of a job: which will fail, and how many tokens the others have."""

import logging
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from blockq.producer.job.forecast.counters import TokenCounter
from blockq.producer.job.likeness import shared_bytes
from blockq.producer.job.scratch import Scratch
from blockq.producer.tables.prompts.rows import Row
from blockq.protocol import codec
from blockq.protocol.errors import Code, InvalidRequest
from blockq.protocol.request import Request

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

    def runnable(
        self, rows: Iterable[Row], counter: TokenCounter
    ) -> Iterator[tuple[Row, Request, bytes]]:
        """Each with its request, also packed. The counts are complete once this has ended."""
        log_at = time.monotonic() + _LOG_SECONDS
        with closing(Prompts()) as prompts:
            for number, row in enumerate(rows):
                if (began := time.monotonic()) >= log_at:
                    log_at = began + _LOG_SECONDS
                    log.info("checked %d rows", number)
                packed = self._count(row, counter, prompts)
                self.counting_seconds += time.monotonic() - began
                if row.request and packed:
                    yield row, row.request, packed
            began = time.monotonic()
            self.prompt_tokens, self.distinct_tokens = prompts.tokens, prompts.distinct_tokens()
            self.counting_seconds += time.monotonic() - began

    def _count(self, row: Row, counter: TokenCounter, prompts: Prompts) -> bytes | None:
        failure = row.result.error if row.result else None
        if row.request:
            try:
                packed = codec.encode_entry(row.request)
                prompts.add(row.request, counter.tokens(row.request))
                return packed
            except InvalidRequest as error:
                failure = str(error)
                self.too_long += error.error_code == Code.CONTEXT_LENGTH
        self.failing += 1
        if len(self.first_failures) < _SHOWN_FAILURES:
            self.first_failures.append(f"{row.place}: {failure}")
        return None
