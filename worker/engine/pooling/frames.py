"""What surrounds a request's texts: the tokenizer's special tokens, or a chat template."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from tokenizers import Tokenizer

from blockq.worker.model.runner import TokenizedText
from blockq.worker.model.source.sentence_transformers.template import TextTemplate
from blockq.worker.scheduling.memory.prefixes import common_length

Pieces = list[Any]  # a text, with an item for each of its tokens


class Instruction(NamedTuple):
    text: str = ""
    task: str | None = None  # `query` or `document`, if the request says which its text is


class Frame(NamedTuple):
    lead: str  # what becomes the start of the first text
    opening: list[int]  # the tokens before the first text,
    ending: list[int]  # and those after the last
    size: int  # all the tokens that it adds


class Framing(Protocol):
    """For one text, or for a pair."""

    cuts: bool  # whether `join` itself cuts the end of parts that are too long

    def frame(self, prompt: Instruction) -> Frame: ...

    def split(self, text: str) -> Pieces: ...

    def join(
        self, parts: Sequence[Pieces], prompt: Instruction, longest: int
    ) -> tuple[TokenizedText, bool]:
        """With whether it cut them."""


class _Slot(NamedTuple):
    """A part of the tokenizer's template: one special token, or one of the texts."""

    text: int | None
    token: int
    type: int


class TokenFraming:
    """Its parts are token ids."""

    cuts = False

    def __init__(self, tokenizer: Tokenizer, texts: int, typed: bool, end: int | None) -> None:
        """`end` is a token to close with, whether or not the tokenizer adds it."""
        self._tokenizer, self._slots = tokenizer, list[_Slot]()
        slots, encoding = self._slots, tokenizer.encode("a", "a" if texts == 2 else None)
        for text, token, kind in zip(
            encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True
        ):
            if text is None or not slots or slots[-1].text != text:
                slots.append(_Slot(text, token if text is None else -1, kind if typed else 0))
        if end is not None and slots[-1].token != end:
            slots.append(_Slot(None, end, slots[-1].type))
        tokens = [slot.token for slot in slots]
        opening, ending = tokens[: tokens.index(-1)], tokens[len(tokens) - tokens[::-1].index(-1) :]
        self._around = opening, ending, len(slots) - texts

    def frame(self, prompt: Instruction) -> Frame:
        return Frame(prompt.text, *self._around)

    def split(self, text: str) -> Pieces:
        return _ids(self._tokenizer, text)

    def join(
        self, parts: Sequence[Pieces], prompt: Instruction, longest: int
    ) -> tuple[TokenizedText, bool]:
        ids, types = list[int](), list[int]()
        for slot in self._slots:
            own = [slot.token] if slot.text is None else parts[slot.text]
            ids += own
            types += [slot.type] * len(own)
        return TokenizedText(ids, types), False


class ChatFraming:
    """Its parts are stretches of text, since a template may change a text before it is read."""

    cuts = True

    def __init__(self, tokenizer: Tokenizer, texts: int, template: TextTemplate) -> None:
        self._tokenizer, self._texts, self._template = tokenizer, texts, template
        self._known: dict[Instruction, Frame] = {}

    def frame(self, prompt: Instruction) -> Frame:
        """What two texts with no token in common leave the same is the template's."""
        if prompt not in self._known:
            one, two = (self._render([text] * self._texts, prompt) for text in ("0", "1 2 3 4"))
            opening = one[: common_length(one, two)]
            ending = one[len(one) - common_length(one[::-1], two[::-1]) :]
            # The prompt is a system message, and so leads no text.
            self._known[prompt] = Frame("", opening, ending, len(one) - self._texts)
        return self._known[prompt]

    def split(self, text: str) -> Pieces:
        offsets = self._tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets
        bounds = [0, *(start for start, _ in offsets[1:]), len(text)]
        return [text[start:end] for start, end in pairwise(bounds)] if text else []

    def join(
        self, parts: Sequence[Pieces], prompt: Instruction, longest: int
    ) -> tuple[TokenizedText, bool]:
        ids = self._render(["".join(part) for part in parts], prompt)
        if cut := len(ids) > longest:  # the ending stays: it holds the token that is pooled
            ending = self.frame(prompt).ending if self._template.keeps_ending else []
            ids = ids[: longest - len(ending)] + ending
        return TokenizedText(ids, [0] * len(ids)), cut

    def _render(self, texts: Sequence[str], prompt: Instruction) -> list[int]:
        text = self._template.render(texts, *prompt)
        return _ids(self._tokenizer, text, self._template.wants_special_tokens(text))


def _ids(tokenizer: Tokenizer, text: str, special: bool = False) -> list[int]:
    # Unlike `encode`, this lets go of the GIL.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids
    return ids
