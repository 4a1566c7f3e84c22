import json
import random

import pytest
from transformers import AutoTokenizer, GenerationConfig

from blockq.protocol.result import Piece
from blockq.worker.engine.text.detokenizer import Detokenizer, Vocabulary
from tests.engine.driving import SMOL, build, one, run, task
from tests.engine.tokenizing import sentencepiece_model
from tests.support.tiny_models import tiny_model

SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["glad", "müde"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["mood", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return sentencepiece_model(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, sentencepiece):
    return AutoTokenizer.from_pretrained(SMOL if request.param == "byte-level" else sentencepiece)


def pieces_of(vocabulary, tokens, continues):
    detokenizer, pieces = Detokenizer(vocabulary, continues), []
    for at, token in enumerate(tokens, 1):
        detokenizer.push(token)
        pieces.append(detokenizer.read(final=at == len(tokens)))
    return pieces


def test_characters_split_over_tokens_are_streamed_whole(tokenizer):
    text = "so 🦩 says 龘, ภาษา and  more"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    pieces = pieces_of(Vocabulary(tokenizer), tokens, continues=False)
    assert "".join(pieces) == text
    assert "" in pieces
    assert sum(map(bool, pieces)) > 5


def test_pieces_of_any_tokens_add_up_to_their_decoded_text(tokenizer):
    vocabulary, rng = Vocabulary(tokenizer), random.Random(0)
    for _ in range(500):
        tokens = [rng.randrange(312) for _ in range(rng.randint(1, 12))]
        whole = tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert "".join(pieces_of(vocabulary, tokens, continues=False)) == whole


def test_continuation_keeps_its_leading_space(tokenizer):
    start = len(tokenizer.encode("the cat"))
    tokens = tokenizer.encode("the cat sat down")[start:]
    assert "".join(pieces_of(Vocabulary(tokenizer), tokens, continues=True)) == " sat down"


def test_prompt_is_continued_with_a_space_and_a_chat_reply_opens_without(sentencepiece):
    engine, word = (
        build(sentencepiece),
        AutoTokenizer.from_pretrained(sentencepiece).encode("ok")[1:],
    )
    done = {"max_tokens": 2, "published": {0: Piece("", 0, word)}}
    chat = [{"role": "user", "content": "hi"}]
    texts = [
        each.text for each in run(engine, {"prompt": "hi", **done}, {"messages": chat, **done})
    ]
    assert texts == [" ok", "ok"]


def test_start_token_is_added_once_with_and_without_a_chat_template(sentencepiece):
    engine = build(sentencepiece)
    for fields in ({"prompt": "hi"}, {"messages": [{"role": "user", "content": "hi"}]}):
        tokens = engine.prepare(task(**fields)).prompt.tokens
        assert (tokens[0], tokens.count(1)) == (1, 1)


def test_stop_string_that_spans_tokens_never_reaches_the_stream(smol):
    row = {"prompt": "one, two, three,", "max_tokens": 8, "stream": True}
    stops = [[], ["ve, si"], ["five, seven"], [", eight", "ur"]]
    whole, cut, spared, early = run(smol, *({**row, "stop": stop} for stop in stops))
    assert whole.text == spared.text == spared.streamed() == " four, five, six, seven,"
    assert cut.text == cut.streamed() == " four, fi"
    assert early.text == early.streamed() == " fo"
    assert [each.end.choices[0]["finish_reason"] for each in (cut, spared)] == ["stop", "length"]
    assert not one(smol, **{**row, "stream": False}).pieces


@pytest.mark.parametrize("batching", ["continuous", "dynamic"])
def test_every_end_token_of_the_model_ends_the_text(tmp_path, batching):
    model, row = tiny_model("llama", tmp_path), {"prompt": "Hi", "max_tokens": 9, "logprobs": 0}
    tokens = one(build(model, batching=batching), **row).tokens
    GenerationConfig(eos_token_id=[2, tokens[4]]).save_pretrained(model)
    ended, ignored = run(build(model, batching=batching), row, {**row, "ignore_eos": True})
    assert ended.tokens == tokens[: tokens.index(tokens[4]) + 1]
    assert ended.end.choices[0]["finish_reason"] == "stop"
    assert ignored.tokens == tokens


def test_schema_holds_beside_free_requests(engine):
    free = {"prompt": "Hi", "max_tokens": 20}
    bound = {"prompt": "Hi", "json_schema": SCHEMA, "temperature": 1, "seed": 0, "n": 6}
    constrained, number, beside = run(
        engine, bound, {"prompt": "Hi", "json_schema": SCHEMA["properties"]["age"]}, free
    )
    for choice in constrained.end.choices:
        value = json.loads(choice["text"])
        assert value["mood"] in ("glad", "müde")
        assert 0 <= value["age"] <= 99
        assert choice["finish_reason"] == "stop"
    assert 0 <= json.loads(number.text) <= 99
    assert beside.text == one(engine, **free).text


def joined(pieces):
    published = {}
    for piece in pieces:
        before = published.get(piece.index, Piece(""))
        logprobs = (before.logprobs or []) + (piece.logprobs or [])
        tokens = before.token_ids + piece.token_ids
        published[piece.index] = Piece(before.text + piece.text, piece.index, tokens, logprobs)
    return published


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": [f"{letter}zz" for letter in "abcdefgh"], "max_tokens": 30, "ignore_eos": True},
        {"n": 3, "logprobs": 1},
        {"json_schema": SCHEMA, "max_tokens": 40},
    ],
    ids=["stop", "variants", "schema"],
)
def test_resuming_after_any_piece_streams_no_text_twice_and_none_missing(engine, fields):
    row = {"prompt": "Hi", "max_tokens": 14, "temperature": 1, "seed": 5, "stream": True} | fields
    whole = one(engine, **row)
    assert len(whole.pieces) > 4
    for cut in range(1, len(whole.pieces) + 1):
        before = engine.load().generated_tokens
        rest = one(engine, **row, published=joined(whole.pieces[:cut]))
        assert rest.texts == whole.texts
        streams = joined(whole.pieces[:cut] + rest.pieces)
        for choice in rest.end.choices:
            stream = streams[choice["index"]]
            assert stream.text == choice["text"]
            if "logprobs" in fields:
                assert stream.logprobs == choice["logprobs"]
                assert [entry["token_id"] for entry in stream.logprobs] == stream.token_ids
        published = sum(len(piece.token_ids) for piece in whole.pieces[:cut])
        total = sum(choice["completion_tokens"] for choice in whole.end.choices)
        assert engine.load().generated_tokens - before == total - published


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [("<s>", "ab", 3), ("b<s>c", "a", 4), ("<pad>", "abcd", 5), ("s", "abcd", 5), ("bc", "a", 4)],
)
def test_stop_may_name_a_special_token(engine, llama, stop, text, count):
    tokens = AutoTokenizer.from_pretrained(llama).encode("ab<s>cd")
    made = {0: Piece("", 0, tokens)}
    outcome = one(engine, prompt="Hi", max_tokens=5, stop=stop, stream=True, published=made)
    (choice,) = outcome.end.choices
    assert (outcome.streamed(), choice["text"], choice["completion_tokens"]) == (text, text, count)
    assert choice["finish_reason"] == ("stop" if count < 5 else "length")
