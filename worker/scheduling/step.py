"""A step, as the scheduler fills it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from blockq.protocol.fields import Priority
from blockq.worker.scheduling.chunk import Chunk
from blockq.worker.scheduling.memory.pages import PagePool
from blockq.worker.scheduling.pace import work_of, work_of_decodes
from blockq.worker.scheduling.sequence import S

# Each token of an answer waits for all the prefill in its step, which for a short answer is most
# of its latency. Beside one, long prompts get fewer tokens in proportion. That costs some
# throughput, which is all that `bulk` is after.
_SHORT_ANSWER = 32
_LEAST_PREFILL_SHARE = 0.25
_LEAST_PREFILL = 128
_HOST_SECONDS = 0.03  # for each tenant's slow masks and stops. Its other such sequences sit out


@dataclass(slots=True)
class Step(Generic[S]):
    tokens_left: int
    slots_left: int  # a chunk takes a slot, or one for each of its logits
    long_prompt: float = math.inf  # a prompt with more tokens left ends the step at this many
    tokens: int = 0  # that it computes
    prefill_tokens: int = 0
    shortest_answer: int = _SHORT_ANSWER
    work_limit: float = math.inf
    work: float = 0.0
    sequences: list[S] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    prefills: list[S] = field(default_factory=list)  # those of `sequences` that do not decode
    prefill_places: list[int] = field(default_factory=list)  # where they are in it
    served: set[Priority] = field(default_factory=set)
    promised: set[int] = field(default_factory=set)  # pages indexed ahead of their KV
    # Of the sequences that wait for the last step's logits: how many will end with those,
    ending: int = 0
    left_out: set[S] = field(default_factory=set)  # and which were preempted

    host_seconds: dict[str, float] = field(default_factory=dict)  # by tenant

    # Once it has been paused: what goes on with it for so many seconds, and how long it has run.
    resume: Callable[[float], Any] | None = None
    earlier_seconds: float = 0.0

    def has_room(self) -> bool:
        return self.tokens_left > 0 and self.slots_left > 0 and self.work < self.work_limit

    def prefill_room(self, remaining: int) -> int:
        """For a prompt with that many tokens to go. Short ones of the first priority fill it."""
        if remaining <= self.long_prompt and not self.served:
            return self.tokens_left
        return int(min(self.tokens_left, max(self.long_prompt - self.prefill_tokens, 0)))

    def decode(self, running: list[S], first: int, pause: int, pool: PagePool, many: bool) -> int:
        """Gives a token to each from place `first` on, up to one that prefills or finds no page.

        It stops at place `pause`, or after one unless `many`, and returns how many it has passed. A
        GPU's steps consist mostly of these, so the loop makes no call that it can do without.
        """
        room = min(self.tokens_left, self.slots_left) if many and self.work_limit == math.inf else 1
        end = min(first + room, pause) if pause > first else first + room
        sequences, chunks, size = self.sequences, self.chunks, pool.page_size
        shortest, before, ending, starts = self.shortest_answer, len(chunks), 0, 0
        resting = 0
        for sequence in running[first:end]:
            if not sequence.decoding:
                break
            start = sequence.computed
            tokens = sequence.stand_in if start > sequence.wanted else sequence.tokens[start:]
            if not tokens:
                ending += 1
                continue
            if sequence.host_seconds and not self._has_time_for(sequence):
                resting += 1
                continue
            if not start % size and start == len(sequence.pages) * size:
                if not pool.available:
                    break
                sequence.pages.append(pool.allocate())
            if sequence.max_tokens < shortest and sequence.request.priority != "bulk":
                shortest = self.shortest_answer = sequence.max_tokens
                share = max(shortest / _SHORT_ANSWER, _LEAST_PREFILL_SHARE)
                most = int((self.tokens_left - len(chunks) + before) * share)
                self.long_prompt = min(self.long_prompt, max(most, _LEAST_PREFILL))
            sequence.computed = start + 1
            starts += start
            sequences.append(sequence)
            chunks.append(Chunk(tokens, start, sequence.pages, 1))
        count = len(chunks) - before
        self.tokens += count
        self.tokens_left -= count
        self.slots_left -= count + resting  # or ever more would start, and each take its pages
        self.work += work_of_decodes(count, starts)
        self.ending += ending
        return count + ending + resting

    def _has_time_for(self, sequence: S) -> bool:
        taken = self.host_seconds.get(tenant := sequence.request.tenant, 0.0)
        self.host_seconds[tenant] = taken + sequence.host_seconds
        return taken < _HOST_SECONDS

    def prefill(self, sequence: S, count: int) -> None:
        start = sequence.computed
        end = sequence.computed = start + count
        logits = max(end - sequence.wanted, 0)
        self.prefills.append(sequence)
        self.prefill_places.append(len(self.chunks))
        self.sequences.append(sequence)
        self.chunks.append(Chunk(sequence.tokens[start:end], start, sequence.pages, logits))
        self.prefill_tokens += count
        self.tokens += count
        self.tokens_left -= count
        self.slots_left -= logits or 1
        self.work += work_of(start, count)
