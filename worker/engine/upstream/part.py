"""A task is made of parts, each of which keeps at most one call in flight."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from blockq.protocol.result import Choice, Piece, PromptLogprob
from blockq.worker.engine.contract import Finished, Task
from blockq.worker.engine.upstream.server import Server
from blockq.worker.engine.upstream.template import try_template


class Part(ABC):
    def __init__(self, task: Task) -> None:
        self.task = task
        self.done = False
        self.started_at = self.first_token_at = 0.0
        self.prompt_tokens = self.cached_tokens = 0
        self.choice: Choice | None = None
        self.scores: dict[str, float] | None = None
        self.prompt_logprobs: list[PromptLogprob] | None = None

    async def run(self, server: Server, publish: Callable[[Piece], None]) -> None:
        """Raises InvalidRequest, or Trouble. After that it can be run again."""
        self.started_at = self.started_at or time.monotonic()
        await try_template(server, self.task)
        await self._work(server, publish)
        self.first_token_at = self.first_token_at or time.monotonic()
        self.done = True

    @abstractmethod
    async def _work(self, server: Server, publish: Callable[[Piece], None]) -> None: ...


def finished(parts: Sequence[Part]) -> Finished:
    """From all parts of one task."""
    return Finished(
        parts[0].task.key,
        [part.choice for part in parts if part.choice],
        max(part.prompt_tokens for part in parts),
        min(part.cached_tokens for part in parts),
        min(part.started_at for part in parts),
        min(part.first_token_at for part in parts),
        parts[-1].scores,
        parts[-1].prompt_logprobs,
    )
