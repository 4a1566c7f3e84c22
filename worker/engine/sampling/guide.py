"""Says which tokens a variant may write next."""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from blockq.worker.engine.schemas.grammar import Grammar
from blockq.worker.engine.schemas.strict_calls import StrictCalls, StrictRules

Mask = NDArray[np.uint8]  # a bit for each token, the lowest first, which is set if it is allowed


@dataclass(frozen=True, slots=True)
class ThoughtTokens:
    opening: list[int]
    closing: list[int]
    gap: list[int]  # what comes between them and a constrained answer
    budget: float  # tokens, not counting those above

    @property
    def overhead(self) -> int:
        return len(self.opening) + len(self.closing) + len(self.gap)


@dataclass(frozen=True, slots=True)
class GuideRules:
    """What the guides of one request have in common."""

    end_tokens: list[int]
    min_tokens: int
    grammar: Grammar | None
    thoughts: ThoughtTokens | None
    thoughts_only: bool  # labels take the answer's place
    strict: StrictRules | None = None  # for the calls in an answer that has no grammar

    @property
    def constrained(self) -> bool:
        return self.thoughts_only or self.grammar is not None


class _Phase(Enum):
    START = auto()  # where the model chooses whether to think
    THOUGHTS = auto()
    GAP = auto()
    ANSWER = auto()


class Guide:
    """Follows a reply through its thoughts to its answer, where a grammar begins to apply.

    After each token, call `accept`, and then `follow` with what the reply's text says of it.
    """

    def __init__(self, rules: GuideRules, *, thinking: bool) -> None:
        self.has_thought = False
        self.thought_tokens = 0
        self.complete = False  # there is nothing more to write
        self.strict = StrictCalls(rules.strict) if rules.strict else None
        self._rules = rules
        self._grammar = rules.grammar and rules.grammar.copy()
        self._phase = _Phase.START if rules.thoughts else _Phase.ANSWER
        self._forced: deque[int] = deque()
        self._count = 0
        self._was_thought = False  # the last token was freely chosen within thoughts
        self._cut_short = False
        if thinking:
            self.follow(thinking=True, answering=False)

    def allowed(self, width: int) -> Mask | None:
        """None if all tokens are. The bits past `width` mean nothing. Raises InvalidRequest."""
        rules, phase, size = self._rules, self._phase, -(-width // 8)
        if self._forced:
            return _with(np.zeros(size, np.uint8), self._forced[0])
        if self.strict and (held := self.strict.allowed()) is not None:
            return held[:size]
        may_end = self._count >= rules.min_tokens
        if self._grammar and phase is not _Phase.THOUGHTS:
            mask = self._grammar.allowed()[:size]
            self._grammar.check()
            if rules.thoughts and phase is _Phase.START:
                mask = _with(mask, rules.thoughts.opening[0])
            if may_end:
                return mask
        elif may_end and not (rules.constrained and phase is _Phase.THOUGHTS):
            return None
        else:
            mask = np.full(size, 0xFF, np.uint8)
        stricter = mask.copy()
        stricter[-1] &= 0xFF >> -width % 8
        for token in rules.end_tokens:
            if token < width:
                stricter[token // 8] &= 0xFF ^ 1 << token % 8
        return stricter if stricter.any() else mask

    def accept(self, token: int) -> bool:
        """Whether the token is a part of the reply's text."""
        rules = self._rules
        self._count += 1
        if self.strict:
            self.strict.accept(token)
        self._was_thought = self._phase is _Phase.THOUGHTS and not self._forced
        if self._forced:
            self._forced.popleft()
        if self._phase is _Phase.GAP:
            if not self._forced:
                self._answer()
            return False
        if self._phase is _Phase.START and rules.thoughts and rules.constrained:
            if token == rules.thoughts.opening[0]:
                self._phase = _Phase.THOUGHTS
                self._forced.extend(rules.thoughts.opening[1:])
            else:
                self._answer()
        if self._phase is _Phase.ANSWER and self._grammar:
            self.complete = self._grammar.accept(token)
        return not (self._phase is _Phase.ANSWER and rules.thoughts_only)

    def follow(self, *, thinking: bool, answering: bool) -> None:
        thoughts = self._rules.thoughts
        if thinking and self._phase is _Phase.ANSWER and not self._rules.constrained:
            self._phase, self._cut_short = _Phase.THOUGHTS, False  # gpt-oss may think again
        if thoughts is None or self._phase in (_Phase.GAP, _Phase.ANSWER):
            return
        if thinking:
            self._phase, self.has_thought = _Phase.THOUGHTS, True
            self.thought_tokens += self._was_thought
            if self.thought_tokens >= thoughts.budget and not self._cut_short:
                self._cut_short = True
                self._forced.extend(thoughts.closing)
        elif answering:
            self._forced = deque(thoughts.gap if self._rules.constrained else ())
            self._phase = _Phase.GAP
            if not self._forced:
                self._answer()

    def _answer(self) -> None:
        self._phase, self.complete = _Phase.ANSWER, self._rules.thoughts_only


def only_token(mask: Mask | None, width: int) -> int | None:
    """The one that it allows, or None if there is a choice."""
    if mask is None or np.count_nonzero(mask) != 1:
        return None
    place = int(mask.argmax())
    bits = int(mask[place])
    token = 8 * place + bits.bit_length() - 1
    return token if bits.bit_count() == 1 and token < width else None


def _with(mask: Mask, token: int) -> Mask:
    mask = mask.copy()
    mask[token // 8] |= 1 << token % 8
    return mask
