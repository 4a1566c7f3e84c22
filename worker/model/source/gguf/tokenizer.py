"""Builds the tokenizer that a GGUF file describes. It gives the tokens that llama.cpp gives.

The one that transformers builds gives others: for "a  1" with SmolLM2, for "nhiều việc" with
Llama 3, and with SentencePiece for a text that begins with a space or follows a special token.
"""

from collections.abc import Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from blockq.worker.model.source.gguf.file import Metadata
from blockq.worker.model.stock.private import gguf_word_pattern

_ADDED = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names one end token, and often not the one that ends a turn.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>"),
    "<end_of_turn>",
}

# A file only names the way in which text is cut into words before their bytes are merged.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral")
_SPLITS = {
    name: patterns
    for names, patterns in {
        ("gpt-2", "phi-2", "mpt", "olmo"): [_GPT2],
        ("smollm", "starcoder", "refact", "command-r", "exaone"): [r"\p{N}", _GPT2],
        (*_LLAMA3, "dbrx", "smaug-bpe"): [gguf_word_pattern("llama3")],
        ("qwen2", "deepseek-r1-qwen", "stablelm2"): [gguf_word_pattern("qwen2")],
        ("tekken",): [gguf_word_pattern("tekken")],
        ("gpt-4o",): [gguf_word_pattern("gpt-4o")],
        ("default",): [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
    }.items()
    for name in names
}
_TAKE_WHOLE_WORDS = (*_LLAMA3, "tekken")  # these also begin a text with their start token


def build_tokenizer(metadata: Metadata) -> Any:
    tokens, kinds = _tokens(metadata)
    kind, split = metadata["tokenizer.ggml.model"], metadata.get("tokenizer.ggml.pre", "default")
    special = {
        f"{role}_token": tokens[index]
        for role, key in _ROLES.items()
        if 0 <= (index := metadata.get(f"tokenizer.ggml.{key}_token_id", -1)) < len(tokens)
    }
    if kind == "gpt2":
        backend = _byte_level(tokens, metadata.get("tokenizer.ggml.merges", ()), split)
    elif kind == "llama":
        backend = _sentence_piece(tokens, metadata, special.get("unk_token"))
    else:
        raise ValueError(f"its tokenizer is of the kind {kind!r}, which is not supported")
    # Phi-3's marks for roles and turns swallow the white space after them.
    strips = kind == "llama" and metadata["general.architecture"] == "phi3"
    backend.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=own != TokenType.USER_DEFINED,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, own in zip(tokens, kinds, strict=True)
            if own in _ADDED
        ]
    )
    usually_starts = kind == "llama" or split in _TAKE_WHOLE_WORDS
    if metadata.get("tokenizer.ggml.add_bos_token", usually_starts) and "bos_token" in special:
        start = {"id": "start", "tokens": [special["bos_token"]]}
        backend.post_processor = TemplateProcessing(
            single="start $A",
            pair="start $A $B",
            special_tokens=[start | {"ids": [metadata["tokenizer.ggml.bos_token_id"]]}],
        )
    template = metadata.get("tokenizer.chat_template")
    if template and (for_tools := metadata.get("tokenizer.chat_template.tool_use")):
        template = {"default": template, "tool_use": for_tools}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def end_tokens(metadata: Metadata) -> list[int]:
    stated = (metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom"))
    known = (n for n, token in enumerate(metadata["tokenizer.ggml.tokens"]) if token in _ENDS)
    return list(dict.fromkeys(index for index in (*stated, *known) if index is not None))


def _tokens(metadata: Metadata) -> tuple[list[str], list[int]]:
    """Each token and its kind. A repeated token is renamed, so that every id has a name."""
    tokens, seen = list(metadata["tokenizer.ggml.tokens"]), set()
    for index, token in enumerate(tokens):
        if token in seen or not token:
            tokens[index] = f"[PAD{index}]"
        seen.add(token)
    return tokens, metadata.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)


def _byte_level(tokens: Sequence[str], merges: Sequence[str], split: str) -> Tokenizer:
    if split not in _SPLITS:
        raise ValueError(f"its tokenizer cuts words as {split!r}, which is not supported")
    pairs = [merge.partition(" ")[::2] for merge in merges]
    ids = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(BPE(ids, pairs, ignore_merges=split in _TAKE_WHOLE_WORDS))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[split]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentence_piece(tokens: Sequence[str], metadata: Metadata, unknown: str | None) -> Tokenizer:
    """It merges the two neighbours that make the token with the highest score."""
    ids = {token: index for index, token in enumerate(tokens)}
    scores = metadata["tokenizer.ggml.scores"]
    pairs = [
        (token[:cut], token[cut:])
        for token in sorted(tokens, key=lambda token: (-scores[ids[token]], len(token)))
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    backend = Tokenizer(BPE(ids, pairs, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", _SPACE)]
    after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        before.insert(0, normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return backend
