"""Parts a reply's thoughts from its answer."""

from typing import NamedTuple

from blockq.worker.engine.text.parsing.calls import CallReader
from blockq.worker.engine.text.parsing.marks import first_mark, undecided_from


class Marks(NamedTuple):
    open: str
    close: str
    before_answer: str = ""  # what the model writes between `close` and a plain answer
    again: str = ""  # with which it opens more thoughts, later in the reply


SWITCHES = ("enable_thinking", "thinking")  # what templates call the variable for thinking
THINK = Marks("<think>", "</think>")
THOUGHT_MARKS = (
    Marks(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant<|channel|>final<|message|>",
        "<|start|>assistant<|channel|>analysis<|message|>",
    ),
    Marks(  # Muse Glimmer
        "to=self<|message|>",
        "<|eom|>",
        "<|start|>assistant to=user<|message|>",
        "<|start|>assistant to=self<|message|>",
    ),
    Marks("<|channel>thought", "<channel|>"),  # Gemma 4
    Marks("[THINK]", "[/THINK]"),  # Mistral
    Marks("<seed:think>", "</seed:think>"),
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Marks("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Marks("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
    THINK,
)


def thought_marks(template: str) -> Marks | None:
    """Those that a chat template writes. Some only open thoughts, and some only cut them off."""
    for marks in THOUGHT_MARKS:
        if marks.open in template or (marks.close in template and not marks.before_answer):
            return marks
    return None


class ThoughtReader:
    """Thoughts count at the very start and where they open `again`, less the space around them.

    The outcome does not depend on how the text is cut into pieces.
    """

    def __init__(self, marks: Marks, opened: bool = False, calls: CallReader | None = None) -> None:
        """`opened` tells that the prompt ends within thoughts.

        Some models go from their thoughts to their `calls` without the closing mark. Others draft
        calls and think on, so only the end of the reply tells which it was.
        """
        self.thinking = opened
        self.answering = False
        self._marks, self._calls = marks, calls
        self._openings = calls.openings if calls else ()
        self._held = ""
        self._trim = opened  # whether white space is dropped, as it is just after a mark
        self._has_thought = False
        self._break = ""  # between earlier thoughts and the next

    @property
    def span(self) -> str:
        """What may be the start of a call, within thoughts."""
        starts = (self._held.rfind(opening) for opening in self._openings if self.thinking)
        return self._held[at:] if (at := max(starts, default=-1)) >= 0 else ""

    def feed(self, piece: str, final: bool = False, cut: bool = False) -> tuple[str, str]:
        """What is now known to be thought, and what to be answer.

        The `final` piece ends the reply. One that a limit has `cut` had only drafts of calls.
        """
        self._held += piece
        if not (self.thinking or self.answering):
            start, opening = self._held.lstrip(), self._marks.open
            if start.startswith(opening):
                self._switch(start[len(opening) :], thinking=True)
            elif opening.startswith(start):
                return "", self._held if final else ""
            else:
                self.answering = True
        thought, answer, was_thinking = "", "", None
        while was_thinking != self.thinking:
            was_thinking = self.thinking
            if self._trim:
                self._held = self._held.lstrip()
                self._trim = not self._held
            if self.thinking:
                thought += self._after_break(self._read_thought())
            else:
                answer += self._read_answer()
        if not final:
            return thought, answer
        held, self._held, at = self._held, "", 0
        if self.thinking:
            at = self._calls.calls_from(held) if self._calls and not cut else len(held)
        return thought + self._after_break(held[:at].rstrip()), answer + held[at:]

    def _read_thought(self) -> str:
        held = self._held
        thought, closed, rest = held.partition(self._marks.close)
        if closed:
            self._switch(rest, thinking=False)
            return thought.rstrip()
        end = undecided_from(held, [self._marks.close, *self._openings])
        if found := first_mark(held, self._openings):
            end = min(end, found[0])
        thought = held[:end].rstrip()
        self._held = held[len(thought) :]
        return thought

    def _read_answer(self) -> str:
        held, again = self._held, self._marks.again
        if again and again in held:
            answer, _, rest = held.partition(again)
            self._switch(rest, thinking=True)
            return answer
        end = undecided_from(held, [again]) if again else len(held)
        self._held = held[end:]
        return held[:end]

    def _switch(self, rest: str, thinking: bool) -> None:
        self.thinking, self.answering, self._trim, self._held = thinking, not thinking, True, rest
        if thinking and self._has_thought:
            self._break = "\n\n"

    def _after_break(self, thought: str) -> str:
        if thought:
            thought, self._break, self._has_thought = self._break + thought, "", True
        return thought
