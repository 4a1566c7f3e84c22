"""A task inside a local engine, with a sequence for each variant or branch of its labels."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from blockq.protocol.errors import InvalidRequest
from blockq.protocol.request import Request
from blockq.protocol.result import Choice, Piece
from blockq.worker.engine.contract import Finished
from blockq.worker.engine.local.prompt_scores import PromptScores, ScoreMemory
from blockq.worker.engine.sampling.draw import Sampling
from blockq.worker.engine.text.detokenizer import Vocabulary
from blockq.worker.engine.text.encoder import Prompt
from blockq.worker.engine.work import Work, current
from blockq.worker.scheduling.memory.namespace import Namespace
from blockq.worker.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from blockq.worker.engine.local.label_search import LabelSearch
    from blockq.worker.engine.local.variant import Variant

_WORTH_A_WAIT = 4  # rows of a prompt's scores, that another prompt is about to compute


@dataclass(eq=False, slots=True)
class LocalTask:
    key: int
    request: Request
    prompt: Prompt
    namespace: Namespace
    sampling: Sampling
    end_tokens: frozenset[int]
    max_tokens: int  # the request's, or as many as the context leaves
    adapter: int = 0  # as in a `Chunk`
    forcing_width: int = 0  # of the logits, if forced tokens may go without theirs
    scored: "ScoredPrompt | None" = None
    variants: list["Variant"] = field(default_factory=list)  # with labels, at most the thoughts
    search: "LabelSearch | None" = None  # among its labels; it begins after the thoughts
    prompt_scores: PromptScores | None = None
    owed: list[Piece] = field(default_factory=list)  # what an earlier worker never streamed
    label_streamed: bool = False  # by an earlier worker
    work: Work = field(default_factory=current)  # is charged for its masks and its texts
    failure: InvalidRequest | None = None  # of a mask; it ends the task with its next token
    logprobs: int = 0  # in its answers so far
    unfinished: int = 0
    cached_tokens: int = 0
    started_at: float = 0.0
    first_token_at: float = 0.0

    @property
    def sequences(self) -> list["TaskSequence"]:
        branches = self.search.branches if self.search else ()
        return [*([self.scored] if self.scored else ()), *self.variants, *branches]

    @property
    def awaits_labels(self) -> bool:
        """Thoughts that ended in a loop lead to no answer."""
        waits = self.search is not None and not self.search.begun
        return waits and self.variants[0].reason != "repetition"

    def start_labels(self) -> None:
        """After the thoughts, or after the prompt if the model chose to have none."""
        (thinker,) = self.variants
        head = thinker.tokens if thinker.has_thought else thinker.tokens[: thinker.head_length]
        assert self.search
        self.search.begin(self, head)
        self.unfinished = len(self.search.branches)

    def finished(self, vocabulary: Vocabulary) -> Finished:
        choices, scores = [variant.choice() for variant in self.variants], None
        if self.search and self.search.begun:
            scores, best = self.search.scores, self.search.best
            choice = Choice(index=0, text="", finish_reason="stop", completion_tokens=0)
            if self.variants and self.variants[0].has_thought:
                choice = choices[0]
            choice["text"], choice["finish_reason"] = best.text, "stop"
            choice["completion_tokens"] += best.token_count
            choices = [choice]
        return Finished(
            self.key,
            choices,
            len(self.prompt.tokens),
            self.cached_tokens,
            self.started_at,
            self.first_token_at,
            scores,
            self.prompt_scores.entries(vocabulary) if self.prompt_scores else None,
        )


class TaskSequence(Sequence):
    def __init__(self, task: LocalTask, head: list[int]) -> None:
        """`head` is what the decoder has read before any output: in most models, the prompt."""
        super().__init__(task.request, list(head), len(head) - 1, task.namespace)
        self.task = task
        self.named = task.prompt.named
        self.head_length = len(head)
        self.done = False

    @property
    def position(self) -> int:
        """Of the next token, in the output."""
        return self.wanted + 1 - self.head_length


class ScoredPrompt(TaskSequence):
    """Wants the logits after each token of the prompt, for `prompt_logprobs`."""

    def __init__(self, task: LocalTask, scores: PromptScores) -> None:
        # The logits after the last token are only of use to variants that start from them.
        super().__init__(task, task.prompt.tokens[: None if task.max_tokens else -1])
        self.scores = scores
        self.wanted = 0

    def may_skip(self, shared: int) -> int:
        """The scores of shared tokens are remembered. That of the next needs the last one's row."""
        return shared - 1

    def recall(self, memory: ScoreMemory) -> None:
        """Skip the scores that are remembered. The last row is always left to compute."""
        self.wanted = memory.recall(self.scores, self.keys, self.wanted)

    def remember(self, memory: ScoreMemory, new_rows: int) -> None:
        keys = self.namespace.keys(self.task.prompt.tokens)
        memory.remember(self.scores, keys, min(self.wanted + new_rows, self.scores.rows))

    def should_wait_for(self, prefills: list[TaskSequence]) -> bool:
        """Whether one of them computes the scores that this one needs next."""
        end = self.wanted + 1 + _WORTH_A_WAIT
        return end <= len(self.tokens) and any(
            isinstance(other, ScoredPrompt)
            and other.scores.alternatives == self.scores.alternatives
            and other.tokens[:end] == self.tokens[:end]
            and other.keys[:end] == self.keys[:end]
            for other in prefills
        )

    def advance(self, rows: int) -> None:
        self.wanted += rows
        self.done = self.wanted == len(self.tokens)
