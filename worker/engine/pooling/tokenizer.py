"""Turns a request into the tokens that a model reads, cut to fit."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer, normalizers

from blockq.protocol.errors import Code, InvalidRequest, bad_field, shown
from blockq.protocol.limits import TEXT_CHARACTERS
from blockq.protocol.request import Request
from blockq.worker.engine.pooling.frames import (
    ChatFraming,
    Framing,
    Instruction,
    Pieces,
    TokenFraming,
)
from blockq.worker.engine.text.reading import read_enough
from blockq.worker.engine.work import checkpoint
from blockq.worker.model.runner import TokenizedText
from blockq.worker.model.source.sentence_transformers.modules import Setup

_MOST_TOKENS = TEXT_CHARACTERS // 4  # of all the chunks of a document
_MARGIN = 64  # tokens beyond those wanted: the last few may change with what follows
_TASKS = ("query", "document")


class Tokens(NamedTuple):
    text: TokenizedText
    truncated: bool
    chunks: Sequence[TokenizedText] = ()  # the query with each further part of a long document


class _Limits(NamedTuple):
    longest: int
    keeps_end: bool
    own: Sequence[int | None] = (None, None)  # of the query, and of the document
    chunks: int = 1
    strict: bool = False  # what does not fit is an error


class InputTokenizer:
    def __init__(self, tokenizer: Any, setup: Setup, longest: int, vocabulary: int) -> None:
        own = self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        own.no_truncation()
        own.no_padding()
        if setup.lower_case:
            others = [own.normalizer] if own.normalizer else []
            own.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
        self._setup, self._vocabulary = setup, vocabulary
        self._limits = _Limits(longest, tokenizer.truncation_side == "left")
        self._special = frozenset(tokenizer.all_special_ids)
        typed = "token_type_ids" in tokenizer.model_input_names
        self._framings: Mapping[int, Framing] = {
            count: ChatFraming(own, count, setup.templates[count])
            if count in setup.templates
            else TokenFraming(own, count, typed, setup.end_token)
            for count in (1, 2)
        }
        self._prompt_sizes = {text: self._sizes(text) for text in ("", *setup.prompts.values())}

    def read(self, request: Request) -> Tokens:
        """Raises InvalidRequest."""
        prompt, inputs = self._prompt(request.prompt_name), request.inputs
        limits = self._limits_of(request, prompt)
        if isinstance(request.embed, list):
            tokens = self._as_they_are(request.embed, limits)
        else:
            tokens = self._fit(inputs, prompt, limits)
        if not tokens.text.ids:
            raise bad_field(next(iter(inputs)), "has no tokens", Code.EMPTY_PROMPT)
        if any(max(text.ids) >= self._vocabulary for text in (tokens.text, *tokens.chunks)):
            problem = "holds a token outside the vocabulary"
            raise bad_field(next(iter(inputs)), problem, Code.INVALID_TOKEN)
        return tokens

    def tokenize(self, texts: list[str]) -> tuple[TokenizedText, bool]:
        """One text or a pair, with no prompt, and whether it was cut."""
        return self._fit(dict(zip(_TASKS, texts, strict=False)), Instruction(), self._limits)[:2]

    def _limits_of(self, request: Request, prompt: Instruction) -> _Limits:
        longest, keeps_end = self._limits[:2]
        longest = self._setup.inputs.lengths.get(prompt.task or "", longest)
        return _Limits(
            longest=min(longest, request.truncate_prompt_tokens or longest),
            keeps_end=request.truncate == "start" if request.truncate else keeps_end,
            own=(request.max_tokens_per_query, request.max_tokens_per_doc),
            chunks=request.max_chunks_per_doc,
            strict=request.truncate == "none",
        )

    def _fit(self, texts: dict[str, str], prompt: Instruction, limits: _Limits) -> Tokens:
        """Of a pair, the longer text is cut first. The frame and the prompt are never cut."""
        framing = self._framings[len(texts)]
        lead, _, _, size = framing.frame(prompt)
        room = limits.longest - size
        led, skip = self._prompt_sizes[lead]
        if room < led + len(texts):
            raise _no_room(limits.longest, size + led)
        parts, cut = [], False
        for at, (field, text) in enumerate(texts.items()):
            own, wanted = limits.own[at], room * limits.chunks if at else room
            start, extra = ("", 0) if at else (lead, led)
            if own is None:
                parts.append(_enough(field, framing, start, text, wanted, limits.keeps_end))
            else:  # as in vLLM and Cohere, this limit always keeps the start
                wanted = own + extra if limits.keeps_end else min(own + extra, wanted)
                part = _enough(field, framing, start, text, wanted, keeps_end=False)
                parts.append(part[: own + extra])
                cut |= len(part) > own + extra
        pairs, shortened = _shared(parts, room, led, limits)
        # As in sentence-transformers, a template loses its end, unless that is all of a document.
        plain = framing.cuts and not limits.keeps_end and len(pairs) == 1
        if plain and (len(parts) == 1 or len(parts[0]) < room):
            pairs, shortened = [parts], False
        joined = []
        for each in pairs:
            checkpoint()
            joined.append(framing.join(each, prompt, limits.longest))
        shortened |= any(was_cut for _, was_cut in joined)
        if shortened and limits.strict:
            raise _too_long(limits.longest)
        first, *chunks = (text for text, _ in joined)
        if skip:
            first = first._replace(skip=min(skip, len(first.ids) - 1))
        return Tokens(first, cut or shortened, chunks)

    def _as_they_are(self, ids: list[int], limits: _Limits) -> Tokens:
        """Token ids get no special tokens. If they are cut, those that they came with stay."""
        longest = limits.longest
        if cut := len(ids) > longest:
            if limits.strict:
                raise _too_long(longest)
            _, opening, ending, _ = self._framings[1].frame(Instruction())
            if limits.keeps_end:
                head = len(opening) if ids[: len(opening)] == opening else 0
            else:
                head = longest - (len(ending) if ids[len(ids) - len(ending) :] == ending else 0)
            head = min(max(head, 0), longest)
            ids = ids[:head] + ids[len(ids) - longest + head :]
        return Tokens(TokenizedText(ids, [0] * len(ids)), cut)

    def _prompt(self, name: str | None) -> Instruction:
        prompts = self._setup.prompts
        if name is None:
            return Instruction(prompts.get(self._setup.default_prompt or "", ""))
        if name not in prompts and name not in ("", *_TASKS):
            raise _no_such_prompt(name, prompts)
        # As `encode_query` and `encode_document` do, so that callers need not know the model.
        names = ("document", "passage", "corpus") if name == "document" else (name,)
        text = next((prompts[each] for each in names if prompts.get(each)), "")
        return Instruction(text, name if name in _TASKS else None)

    def _sizes(self, prompt: str) -> tuple[int, int]:
        """The tokens of a prompt, and how many the pooling skips for it."""
        own = len(self._tokenizer.encode(prompt.rstrip(), add_special_tokens=False).ids)
        if self._setup.pools_prompt or not prompt:
            return own, 0
        ids = self._tokenizer.encode(prompt).ids
        return own, len(ids) - (ids[-1] in self._special)


def _enough(
    field: str, framing: Framing, lead: str, text: str, wanted: int, keeps_end: bool
) -> Pieces:
    """Of a long text, only a little more than can be used."""

    def look(size: int) -> Pieces:
        return framing.split(lead + (text[-size:] if keeps_end else text[:size]))

    if (wanted := wanted + _MARGIN) > _MOST_TOKENS:
        part = _enough(field, framing, lead, text, _MOST_TOKENS - _MARGIN, keeps_end)
        if len(part) > _MOST_TOKENS:
            problem = f"has over the limit of {_MOST_TOKENS} tokens; lower 'max_chunks_per_doc'"
            raise bad_field(field, problem, Code.TOO_LARGE)
        return part
    return read_enough(field, look, len(text), wanted, TEXT_CHARACTERS)


def _shared(
    parts: list[Pieces], room: int, led: int, limits: _Limits
) -> tuple[list[list[Pieces]], bool]:
    """The parts within the room, once for each chunk, and whether any of them was lost."""
    lengths = [len(part) for part in parts]
    if sum(lengths) <= room:
        return [parts], False
    share = room
    if len(parts) == 2:
        shorter = min(*lengths, room // 2)
        share = max(shorter if lengths[0] <= lengths[1] else room - shorter, led + 1)
    first = parts[0][:share]
    if limits.keeps_end and lengths[0] > share:
        first = parts[0][:led] + parts[0][led - share :]
    if len(parts) == 1:
        return [[first]], True
    size = room - share
    most = size * limits.chunks
    kept = parts[1][-most:] if limits.keeps_end else parts[1][:most]
    chunks = [kept[at : at + size] for at in range(0, len(kept), size)] if kept else [[]]
    return [[first, chunk] for chunk in chunks], len(first) + len(kept) < sum(lengths)


def _no_room(longest: int, added: int) -> InvalidRequest:
    problem = f": a limit of {longest} tokens leaves no room beside the {added} that the model adds"
    return bad_field("truncate_prompt_tokens", problem)


def _too_long(longest: int) -> InvalidRequest:
    problem = f"forbids cutting, and the input is longer than {longest} tokens"
    return bad_field("truncate", problem, Code.CONTEXT_LENGTH)


def _no_such_prompt(name: str, prompts: dict[str, str]) -> InvalidRequest:
    known = ", ".join(map(repr, dict.fromkeys([*_TASKS, *prompts])))
    return bad_field("prompt_name", f"is {shown(name)}; the model has {known}")
