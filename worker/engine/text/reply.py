"""Turns a variant's tokens into its thoughts, its text and its calls."""

from dataclasses import dataclass

from blockq.protocol.chat import ToolCall
from blockq.protocol.request import Request
from blockq.worker.engine.text.chat import Thoughts
from blockq.worker.engine.text.detokenizer import Detokenizer, Vocabulary
from blockq.worker.engine.text.parsing.calls import CallReader
from blockq.worker.engine.text.parsing.formats import CallFormat
from blockq.worker.engine.text.parsing.thoughts import ThoughtReader
from blockq.worker.engine.text.stops import StopMatcher, Stops


@dataclass(frozen=True, slots=True)
class ReplyRules:
    """What the replies of one request have in common."""

    vocabulary: Vocabulary
    continues: bool  # the reply goes on from other text, and so may start with a space
    stops: Stops | None
    thoughts: Thoughts | None
    format: CallFormat | None
    constrained: bool  # a grammar or the labels decide the answer

    def marks(self) -> frozenset[int]:
        """The special tokens that the readers must see."""
        if not (self.thoughts or self.format):
            return frozenset()
        marks = self.format.markers if self.format else frozenset()
        return self.vocabulary.special_in(marks.union(self.thoughts.marks if self.thoughts else ()))


class Reply:
    """Thoughts are taken out first, and calls next. Stop strings see only what is left."""

    def __init__(self, rules: ReplyRules, request: Request, index: int) -> None:
        self.text = ""
        self.thoughts = ""
        self.ended = False  # by a stop string, or by the one call that it may make
        self._rules = rules
        self._detokenizer = Detokenizer(rules.vocabulary, rules.continues, rules.marks())
        self._calls = CallReader(rules.format, request, index) if rules.format else None
        self._thoughts = rules.thoughts and ThoughtReader(
            rules.thoughts.marks, rules.thoughts.opened, self._calls
        )
        self._whole = False  # the model has ended it
        self._stops = rules.stops and StopMatcher(rules.stops.strings)
        self._stand_in = ""  # for the last token, if that is a special one which a stop names
        # Otherwise its tokens can wait, and become text all at once.
        self.eager = bool(request.stream or rules.stops or rules.thoughts or rules.format)

    @property
    def calls(self) -> list[ToolCall]:
        return self._calls.calls if self._calls else []

    @property
    def thinking(self) -> bool:
        return bool(self._thoughts and self._thoughts.thinking)

    @property
    def answering(self) -> bool:
        return not self._thoughts or self._thoughts.answering

    @property
    def span(self) -> str:
        """The text of a call that has begun, as far as it goes."""
        reader = self._thoughts if self.thinking else self._calls
        return reader.span if reader else ""

    def push(self, token: int, *, ends: bool) -> None:
        """An end token has no text."""
        self._whole = ends
        shown = not ends and self._detokenizer.push(token)
        if self._rules.stops and not shown and not self.thinking:
            self._stand_in = self._rules.stops.stand_ins.get(token, "")

    def push_quiet(self, tokens: list[int]) -> None:
        """Several tokens that end nothing, for a reply that is not `eager`."""
        self._detokenizer.push_all(tokens)

    def read(self, *, final: bool, may_stop: bool = True) -> None:
        """Take in the tokens that were pushed. While it may not stop, stop strings are text."""
        stand_in, self._stand_in = self._stand_in, ""
        if stand_in and may_stop and self._rules.stops and stand_in in self._rules.stops.strings:
            final = True
        text = self._detokenizer.read(final or bool(stand_in))
        if self._thoughts:
            closing = self._thoughts.thinking
            thought, text = self._thoughts.feed(text, final, cut=not self._whole)
            self.thoughts += thought
            if closing and self._rules.constrained:
                text = ""  # the rest of the token that closes the thoughts has passed no grammar
        if self._calls:
            text = self._calls.feed(text, final)
            self.ended = self._calls.full
        if self._stops:
            text = self._stops.feed(text + stand_in, final or self.ended, may_stop)
            text = Stops.without_stand_ins(text)
            self.ended |= self._stops.stopped
        self.text += text
