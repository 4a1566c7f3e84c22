"""Makes several tokens in a step where the batch is small.

A step of few sequences mostly waits for the weights, so more rows cost little. They go to drafts:
guesses at the next tokens. Each token is still picked from the model's logits in the usual way. A
draft only decides whether the logits after that token have been computed already.
"""

import logging
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from operator import itemgetter
from weakref import WeakKeyDictionary

from msgspec.structs import replace
from torch import Tensor

from blockq.protocol.fields import PRIORITIES
from blockq.worker.engine.local.picks import LogitConsumers
from blockq.worker.engine.local.sequences import TaskSequence
from blockq.worker.engine.local.variant import Variant
from blockq.worker.model.runner import Runner
from blockq.worker.scheduling.drafts import DraftCost, Drafter
from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.pace import tokens_within, work_of
from blockq.worker.scheduling.step import Step

logger = logging.getLogger(__name__)

Drafts = dict[TaskSequence, list[int]]
Take = Callable[[Tensor, LogitConsumers], list[TaskSequence]]

_SMALL_BATCH = 8
MOST_ROWS = 24  # in a step with drafts
_PAUSE = 1000  # steps without drafts, after one with them has failed


class Speculation:
    def __init__(self, runner: Runner, pool: PagePool, *, enabled: bool) -> None:
        self._runner, self._pool = runner, pool
        self._enabled = enabled and runner.rewinds
        self._drafters: WeakKeyDictionary[TaskSequence, Drafter] = WeakKeyDictionary()
        self._cost = DraftCost()
        self._drafted = 0  # tokens, in the step that runs
        self._paused = 0

    def propose(self, step: Step[TaskSequence], allowance: float) -> Drafts:
        """Those that are expected to pay, and fit in what the step and the pages have left."""
        self._drafted = 0
        if self._paused or not self._applies(step):
            return {}
        size = len(step.sequences)
        most = min(self._cost.most(_batch(step)), step.tokens_left, step.slots_left)
        if step.served != {"interactive"}:
            furthest = max(chunk.start for chunk in step.chunks)
            most = min(most, tokens_within(furthest, allowance - step.work))
        most = int(min(most, MOST_ROWS - size))
        if most <= 0:
            return {}
        guesses = sorted(self._guesses(step, most), key=itemgetter(0), reverse=True)[:most]
        count = self._cost.worthwhile(size, [chance for chance, _, _ in guesses])
        drafts: Drafts = {}
        for _, sequence, token in guesses[:count]:
            drafts.setdefault(sequence, []).append(token)
        return {each: draft for each, draft in drafts.items() if self._reserve(each, len(draft))}

    def verify(self, step: Step[TaskSequence], drafts: Drafts, take: Take) -> list[TaskSequence]:
        """Run the step with its drafts. Returns the sequences that are done."""
        self._drafted = sum(map(len, drafts.values()))
        chunks, consumers, row = [], LogitConsumers(), 0
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            tokens = [*chunk.tokens, *drafts.get(sequence, ())]
            chunks.append(replace(chunk, tokens=tokens, logits=len(tokens)))
            step.work += work_of(chunk.start, len(tokens)) - work_of(chunk.start, 1)
            consumers.add(row, sequence)
            row += len(tokens)
        logits = self._runner.forward(chunks)
        expected = {sequence: iter(drafts.get(sequence, ())) for sequence in step.sequences}
        done = take(logits, consumers)
        while (consumers := _guessed_right(consumers, expected)).variants:
            try:
                done += take(logits, consumers)
            except Exception as error:  # what was taken so far stands
                self.takes_blame(error)
                break
            # The KV of wrong guesses lies past `computed`, where the next step writes over it.
            for variant in consumers.variants:
                if variant.pages:  # else its task has failed
                    variant.computed += 1
            step.tokens += len(consumers.variants)
        return done

    def record(self, step: Step[TaskSequence], seconds: float) -> None:
        """Of every step that succeeds."""
        self._paused = max(self._paused - 1, 0)
        if self._applies(step):
            self._cost.record(_batch(step), self._drafted, seconds)

    def takes_blame(self, error: Exception) -> bool:
        """If the step that failed had drafts, it is worth trying without them."""
        if self._drafted:
            self._paused = _PAUSE
            logger.warning("a step with drafts failed with %s", type(error).__name__)
        return bool(self._drafted)

    def _applies(self, step: Step[TaskSequence]) -> bool:
        return self._enabled and not step.prefills and len(step.sequences) <= _SMALL_BATCH

    def _guesses(
        self, step: Step[TaskSequence], most: int
    ) -> list[tuple[float, TaskSequence, int]]:
        """Only for the step's highest priority, whose tokens must not wait for others' drafts."""
        priority = min(step.served, key=PRIORITIES.index)
        size = len(step.sequences)
        least = size * self._cost.of_token(size)  # a token that is less likely can't pay
        guesses: list[tuple[float, TaskSequence, int]] = []
        for sequence in step.sequences:
            if not isinstance(sequence, Variant) or sequence.request.priority != priority:
                continue
            if (drafter := self._drafters.get(sequence)) is None:
                drafter = self._drafters[sequence] = Drafter(sequence.tokens)
            drafter.catch_up()
            room = min(most, sequence.task.max_tokens - sequence.position - 1)
            likely = takewhile(lambda guess: guess[1] > least, islice(drafter.draft(), room))
            guesses += [(chance, sequence, token) for token, chance in likely]
        return guesses

    def _reserve(self, sequence: TaskSequence, count: int) -> bool:
        """Give it the pages for `count` more tokens, if that preempts nobody."""
        missing = self._pool.pages_for(sequence.computed + count) - len(sequence.pages)
        if missing > self._pool.available:
            return False
        sequence.pages.extend(self._pool.allocate_many(missing))
        return True


def _guessed_right(
    consumers: LogitConsumers, expected: dict[TaskSequence, Iterator[int]]
) -> LogitConsumers:
    """Those whose new token is the next of their draft, each with the row after that token."""
    following = LogitConsumers()
    for row, variant in zip(consumers.rows, consumers.variants, strict=True):
        # One that has taken forced tokens too is past that row, and has stopped decoding.
        goes_on = variant.decoding and not variant.done
        if goes_on and variant.tokens[-1] == next(expected[variant], None):
            following.add(row + 1, variant)
    return following


def _batch(step: Step[TaskSequence]) -> list[int]:
    return [sequence.task.key for sequence in step.sequences]
