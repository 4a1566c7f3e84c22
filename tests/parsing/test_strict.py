"""In each format, a model begins a call to a strict tool, and then writes whatever it may."""

import json
import random

import numpy as np
import pytest
from transformers import AutoTokenizer

from blockq.worker.engine.schemas.grammar import GrammarCompiler
from blockq.worker.engine.schemas.strict_calls import StrictCalls, strict_rules
from blockq.worker.engine.text.detokenizer import Vocabulary
from blockq.worker.engine.text.parsing import formats
from blockq.worker.engine.text.parsing.calls import CallReader
from blockq.worker.engine.text.parsing.learning import learned_format
from tests.engine.driving import SMOL
from tests.parsing.test_replies import chat

SCHEMA = {
    "properties": {"n": {"$ref": "#/$defs/N"}},
    "required": ["n"],
    "$defs": {"N": {"enum": [7]}},
}
TOOLS = [{"function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
LEARNED = learned_format('<do>one with {"a": 1}</do>', [("one", {"a": 1})])


@pytest.fixture(scope="module")
def tools():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(["</tool_call>", "<tool_call|>"], special_tokens=True)
    compiler = GrammarCompiler(tokenizer, len(tokenizer), frozenset([tokenizer.eos_token_id]))
    yield tokenizer, compiler, Vocabulary(tokenizer)
    compiler.close()


@pytest.mark.parametrize(
    ("format", "start", "end"),
    [
        (formats.HERMES, '<tool_call>\n{"name": "f"', ""),
        (formats.HERMES, '<tool_call>[{"name": "f"', "]"),
        (formats.HERMES, "<tool_call>\n<function=f>", ""),
        (formats.HERMES, "<tool_call>f<arg_key>", ""),
        (formats.LLAMA, '{"name": "f"', ""),
        (formats.LLAMA, "<function=f>", ""),
        (formats.MISTRAL, "[TOOL_CALLS]f[ARGS]", ""),
        (formats.GEMMA, "<|tool_call>call:f{", ""),
        (formats.HARMONY, "<|channel|>commentary to=functions.f <|constrain|>json<|message|>", ""),
        (formats.LFM, "<|tool_call_start|>[f(", "]"),
        (formats.GRANITE, '<|tool_call|>[{"name": "f"', "]"),
        (*formats.call_formats("<minimax:tool_call>"), '<minimax:tool_call><invoke name="f">', ""),
        (LEARNED, "<do>f with", "</do>"),
    ],
)
def test_arguments_fit_in_every_format(tools, format, start, end):
    (tokenizer, compiler, vocabulary), request = tools, chat(tools=TOOLS)
    strict = StrictCalls(strict_rules(request, format.heads, compiler, vocabulary))
    reader, rng = CallReader(format, request), random.Random(0)

    def write(token):
        strict.accept(token)
        text = reader.feed(vocabulary.name(token))
        strict.follow(reader.span, reader.calls)
        assert not text.strip()

    for token in tokenizer.encode(start, add_special_tokens=False):
        assert strict.allowed() is None
        write(token)
    while (mask := strict.allowed()) is not None:
        write(int(rng.choice(np.flatnonzero(np.unpackbits(mask, bitorder="little")))))
    assert not reader.feed(end) + reader.feed("", final=True)
    assert [json.loads(call["function"]["arguments"]) for call in reader.calls] == [{"n": 7}]
