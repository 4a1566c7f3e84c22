"""The fields that say how a long input is cut. The tokenizer has a token for each letter."""

import pytest
from transformers import AutoTokenizer

from blockq import InvalidRequest
from blockq.protocol.request import parse_request
from blockq.worker.engine.pooling.tokenizer import InputTokenizer
from blockq.worker.model.source.sentence_transformers.modules import Setup
from tests.pooling.driving import outcomes
from tests.support.tiny_encoders import tiny_encoder

LETTERS = "abcdefghijklmnopqrstuvwxyz"
PAIR = {"query": "Who", "document": LETTERS}


@pytest.fixture(scope="module")
def read(models):
    tokenizer = AutoTokenizer.from_pretrained(tiny_encoder("bert", models))
    reader = InputTokenizer(tokenizer, Setup(prompts={"query": "Q:"}), 12, 259)

    def read(**fields):
        if fields.pop("as_ids", False):
            fields["embed"] = tokenizer.encode(fields["embed"])
        text, cut, chunks = reader.read(parse_request(fields))
        shown = ("".join(tokenizer.convert_ids_to_tokens(each.ids)) for each in (text, *chunks))
        return " ".join(shown).replace("<s>", "<").replace("</s>", ">"), cut

    return read


@pytest.mark.parametrize(
    ("fields", "expected", "cut"),
    [
        ({"embed": LETTERS, "truncate_prompt_tokens": 5}, "<abc>", True),
        ({"embed": LETTERS, "truncate_prompt_tokens": 999}, "<abcdefghij>", True),
        ({"embed": LETTERS * 99, "truncate": "start"}, "<qrstuvwxyz>", True),
        ({"embed": LETTERS, "truncate": "start", "prompt_name": "query"}, "<Q:stuvwxyz>", True),
        ({"embed": LETTERS, "truncate": "start", "as_ids": True}, "<qrstuvwxyz>", True),
        ({"embed": LETTERS, "truncate_prompt_tokens": 5, "as_ids": True}, "<abc>", True),
        ({"embed": LETTERS[:10], "truncate": "none"}, "<abcdefghij>", False),
        ({"classify": LETTERS, "truncate_prompt_tokens": 3}, "<a>", True),
        (PAIR | {"truncate": "start"}, "<Who>uvwxyz>", True),
        (PAIR | {"max_tokens_per_doc": 2, "truncate": "none"}, "<Who>ab>", True),
        (PAIR | {"max_tokens_per_doc": 9, "truncate": "start"}, "<Who>defghi>", True),
        (PAIR | {"max_tokens_per_query": 1}, "<W>abcdefgh>", True),
        (PAIR | {"max_chunks_per_doc": 2}, "<Who>abcdef> <Who>ghijkl>", True),
        (PAIR | {"max_chunks_per_doc": 9, "document": "abcdefg"}, "<Who>abcdef> <Who>g>", False),
        (PAIR | {"document": ""}, "<Who>>", False),
        ({"query": LETTERS, "document": ""}, "<abcdefghi>>", True),
    ],
)
def test_input_is_cut_as_asked(read, fields, expected, cut):
    assert read(**fields) == (expected, cut)


@pytest.mark.parametrize(
    ("fields", "field", "code"),
    [
        ({"embed": LETTERS, "truncate": "none"}, "truncate", "context_length_exceeded"),
        ({"embed": [5] * 13, "truncate": "none"}, "truncate", "context_length_exceeded"),
        (PAIR | {"truncate": "none"}, "truncate", "context_length_exceeded"),
        (PAIR | {"truncate_prompt_tokens": 4}, "truncate_prompt_tokens", "invalid_request"),
        ({"embed": "a", "max_tokens_per_doc": 4}, "max_tokens_per_doc", "invalid_request"),
        ({"prompt": "a", "truncate": "end"}, "truncate", "invalid_request"),
    ],
)
def test_cut_that_cannot_be_made_names_its_field(read, fields, field, code):
    with pytest.raises(InvalidRequest) as caught:
        read(**fields)
    assert (caught.value.field, caught.value.error_code) == (field, code)


def test_document_in_chunks_gets_the_score_of_its_best(engine_of, models):
    chunks = ["abcd", "efgh", "ijkl"]
    documents = ["".join(chunks[at:] + chunks[:at]) for at in range(3)] + chunks
    fields = {"query": "Q", "truncate_prompt_tokens": 8, "max_chunks_per_doc": 3}
    engine = engine_of(tiny_encoder("bert", models, labels=1))
    events = outcomes(engine, *(fields | {"document": text} for text in documents))
    best = max(event.score for event in events[3:])
    for event in events[:3]:
        assert (event.score, event.prompt_tokens) == (pytest.approx(best, abs=1e-6), 24)
