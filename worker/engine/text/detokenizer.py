"""Turns generated tokens into text, all at once or as they come."""

import re
from functools import cache

from transformers import PreTrainedTokenizerBase

from blockq.protocol.result import Token
from blockq.worker.model.stock.private import BYTE_OF_LETTER

_REPLACEMENT = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        added = tokenizer.added_tokens_decoder
        self.added = {token.content: id for id, token in added.items()}
        self.special = {*tokenizer.all_special_ids, *(id for id in added if added[id].special)}
        self.special_by_name = {self.name(token): token for token in self.special}
        # A run of these is decoded as a whole: one bad byte at its end spoils all of it.
        self.bytes = {id for name, id in tokenizer.get_vocab().items() if _BYTE_TOKEN.match(name)}
        # SentencePiece drops the space that opens a text, so a continuation is decoded after this.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode(self._anchor))
        self._singles: dict[int, str] = {}
        self.describe = cache(self._describe)
        self.special_in = cache(self._special_in)

    def text(self, tokens: list[int], continues: bool) -> str:
        """`continues` tells whether the tokens follow other text, or open one."""
        if not continues:
            return self._decode(tokens)
        if len(tokens) == 1 and tokens[0] in self._singles:
            return self._singles[tokens[0]]
        text = self._decode(self._anchor + tokens)[self._anchor_length :]
        if len(tokens) == 1:
            self._singles[tokens[0]] = text
        return text

    def name(self, token: int) -> str:
        """One token's text, where special tokens show too."""
        if token in self.special:
            return str(self._tokenizer.convert_ids_to_tokens(token))
        return self.text([token], True)

    def _describe(self, token: int) -> Token:
        described = Token(token=self.name(token), token_id=token)
        if _REPLACEMENT in described["token"]:
            spelling = str(self._tokenizer.convert_ids_to_tokens(token))
            if token in self.bytes:
                described["bytes"] = [int(spelling[3:5], 16)]
            elif set(spelling) <= BYTE_OF_LETTER.keys():
                described["bytes"] = [BYTE_OF_LETTER[letter] for letter in spelling]
            else:
                described["bytes"] = list(described["token"].encode())
        return described

    def _special_in(self, marks: frozenset[str]) -> frozenset[int]:
        named = self.special_by_name.items()
        return frozenset(token for name, token in named if any(name in mark for mark in marks))

    def _decode(self, tokens: list[int]) -> str:
        if self._backend is not None:
            return str(self._backend.decode(tokens, skip_special_tokens=False))
        known = [token for token in tokens if token < len(self._tokenizer)]
        return str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False))


class Detokenizer:
    """Holds tokens back until their text is final."""

    __slots__ = ("_continues", "_held", "_shown", "_vocabulary")

    def __init__(
        self, vocabulary: Vocabulary, continues: bool, shown: frozenset[int] = frozenset()
    ) -> None:
        """Special tokens have no text, unless they are `shown`."""
        self._shown = shown
        self._vocabulary = vocabulary
        self._continues = continues
        self._held: list[int] = []

    def push(self, token: int) -> bool:
        """Whether the token has text."""
        if token in self._vocabulary.special and token not in self._shown:
            return False
        self._held.append(token)
        return True

    def push_all(self, tokens: list[int]) -> None:
        if self._vocabulary.special.isdisjoint(tokens):
            self._held += tokens
        else:
            for token in tokens:
                self.push(token)

    def read(self, final: bool) -> str:
        held = self._held
        if not held or (not final and held[-1] in self._vocabulary.bytes):
            return ""
        text = self._vocabulary.text(held, self._continues)
        if not final and (not text or text.endswith(_REPLACEMENT)):
            return ""
        self._held, self._continues = [], True
        return text
