"""A task is made of subtasks, each of which keeps at most one call in flight."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from blockq.protocol.result import Choice, PromptLogprob
from blockq.worker.engine.contract import Finished, Task
from blockq.worker.engine.upstream.discovery import try_template
from blockq.worker.engine.upstream.retry import RetryState
from blockq.worker.engine.upstream.server import UpstreamServer


class Subtask(ABC):
    def __init__(self, server: UpstreamServer, task: Task) -> None:
        self._server, self.task = server, task
        self.size = 0  # of a call's body, about
        self.retries = RetryState()
        self.running: asyncio.Task[None] | None = None  # its latest try
        self.done = False
        self.started_at = self.first_token_at = 0.0
        self.prompt_tokens = self.cached_tokens = 0
        self.choice: Choice | None = None
        self.scores: dict[str, float] | None = None
        self.prompt_logprobs: list[PromptLogprob] | None = None

    async def run(self) -> None:
        """Raises InvalidRequest, or UpstreamError. After that it can be run again."""
        self.started_at = self.started_at or time.monotonic()
        await try_template(self._server, self.task)
        await self._work()
        self.first_token_at = self.first_token_at or time.monotonic()
        self.done = True

    @abstractmethod
    async def _work(self) -> None: ...


def finished(subtasks: Sequence[Subtask]) -> Finished:
    """From all subtasks of one task."""
    return Finished(
        subtasks[0].task.key,
        [subtask.choice for subtask in subtasks if subtask.choice],
        max(subtask.prompt_tokens for subtask in subtasks),
        min(subtask.cached_tokens for subtask in subtasks),
        min(subtask.started_at for subtask in subtasks),
        min(subtask.first_token_at for subtask in subtasks),
        subtasks[-1].scores,
        subtasks[-1].prompt_logprobs,
    )
