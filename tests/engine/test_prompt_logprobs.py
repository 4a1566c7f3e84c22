import pytest
import torch
from transformers import AutoTokenizer

from blockq.protocol.errors import InvalidRequest
from blockq.protocol.result import token_bytes
from blockq.worker.engine.local.prompt_scores import PromptScores
from blockq.worker.engine.text.detokenizer import Vocabulary
from tests.engine.driving import DEVICE, SMOL, build, build_tight, one, run, task
from tests.engine.test_equality import STORY, load
from tests.engine.tokenizing import sentencepiece_model
from tests.support.tiny_models import tiny_model

CONTEXT = STORY * 4


def assert_scores_are_those_of_transformers(model, prompt, outcome, alternatives):
    module, tokenizer = load(model)
    ids = tokenizer.encode(prompt)
    with torch.no_grad():
        expected = module(torch.tensor([ids])).logits[0].log_softmax(-1)
    first, *rest = entries = outcome.end.prompt_logprobs
    assert [entry["token_id"] for entry in entries] == ids
    assert (first["logprob"], first["top"]) == (None, [])
    for entry, logprobs in zip(rest, expected, strict=False):
        likeliest = logprobs.topk(alternatives).values.tolist()
        assert [each["logprob"] for each in entry["top"]] == pytest.approx(likeliest, abs=1e-3)
        for each in (entry, *entry["top"]):
            assert each["logprob"] == pytest.approx(logprobs[each["token_id"]].item(), abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "batching"),
    [
        ("llama", "continuous"),
        ("gemma2", "continuous"),
        ("stablelm", "continuous"),
        ("gemma2", "dynamic"),
        ("mamba", "dynamic"),
    ],
)
def test_scores_equal_a_plain_forward_pass_a_few_rows_at_a_time(
    models, monkeypatch, kind, batching
):
    model, record, sizes = tiny_model(kind, models), PromptScores.record, []
    monkeypatch.setattr(
        PromptScores, "record", lambda *given: sizes.append(len(given[2])) or record(*given)
    )
    engine = build(model, batching=batching)
    rows = [
        {"prompt": CONTEXT + "One", "prompt_logprobs": 2, "max_tokens": 0},
        {"prompt": CONTEXT + "Why", "prompt_logprobs": 2, "max_tokens": 3, "n": 2, "seed": 1},
        {"prompt": CONTEXT, "prompt_logprobs": 0, "max_tokens": 1},
        {"prompt": "a", "prompt_logprobs": 1, "max_tokens": 0},
        {"prompt": "ab", "prompt_logprobs": 1, "max_tokens": 0},
    ]
    *outcomes, plain = run(engine, *rows, rows[1] | {"prompt_logprobs": None})
    for row, outcome in zip(rows, outcomes, strict=True):
        assert_scores_are_those_of_transformers(
            model, row["prompt"], outcome, row["prompt_logprobs"]
        )
    assert outcomes[0].end.choices == [
        {"index": 0, "text": "", "finish_reason": "length", "completion_tokens": 0}
    ]
    assert outcomes[1].end.choices == plain.end.choices
    assert max(sizes) <= 128 < len(CONTEXT)
    assert engine.load().kv_used == 0


def test_scores_of_a_real_model_hold_where_its_context_is_remembered(smol):
    for ending in ("One night", "Why did he"):
        outcome = one(smol, prompt=STORY + ending, prompt_logprobs=1, max_tokens=1)
    assert outcome.end.cached_tokens > 15
    assert_scores_are_those_of_transformers(SMOL, STORY + ending, outcome, 1)


@pytest.mark.parametrize("device", [DEVICE, "like-cuda"])
@pytest.mark.parametrize("together", [True, False])
def test_choices_compute_their_context_once_unless_their_salts_differ(llama, together, device):
    engine = build(llama, device)
    rows = [{"prompt": CONTEXT + each, "prompt_logprobs": 1, "max_tokens": 1} for each in "ABCD"]
    outcomes = run(engine, *rows) if together else [one(engine, **row) for row in rows]
    assert engine.load().computed_tokens <= len(CONTEXT) + 4 * 6
    for row, outcome in zip(rows, outcomes, strict=True):
        assert_scores_are_those_of_transformers(llama, row["prompt"], outcome, 1)
    assert one(engine, **rows[0], cache_salt="other").end.cached_tokens == 0


def test_preemption_changes_no_score(llama):
    engine = build_tight(llama, 30, step_tokens=50)
    rows = [
        {"prompt": f"{name} {STORY * 2}", "prompt_logprobs": 1, "max_tokens": 90, "n": 2}
        | {"ignore_eos": True}
        for name in "ab"
    ]
    for row, outcome in zip(rows, run(engine, *rows), strict=True):
        assert_scores_are_those_of_transformers(llama, row["prompt"], outcome, 1)
    assert engine.load().preemptions > 0


def test_encoder_decoder_refuses_to_score_its_prompt():
    with pytest.raises(InvalidRequest, match=r"'prompt_logprobs'.*encoder-decoder"):
        build("google/flan-t5-small").prepare(task(prompt="Hi", prompt_logprobs=0))


@pytest.mark.parametrize("model", [SMOL, "sentencepiece"])
def test_bytes_of_tokens_add_up_to_characters_that_they_split(tmp_path, model):
    tokenizer = AutoTokenizer.from_pretrained(
        model if "/" in model else sentencepiece_model(tmp_path)
    )
    text, describe = "so 🦩 龘 \ufffd", Vocabulary(tokenizer).describe
    tokens = [describe(token) for token in tokenizer.encode(text, add_special_tokens=False)]
    assert bytes(byte for token in tokens for byte in token_bytes(token)).decode().strip() == text
    assert "bytes" not in tokens[0]
