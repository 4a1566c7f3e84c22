"""Models with recurrent layers in continuous batches."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from blockq.bench.workloads import Seeded, unshared
from blockq.protocol.errors import SetupError
from blockq.worker.engine.prompt_cache.folder import PromptFolder
from blockq.worker.model.stock import recurrent
from tests.engine.driving import add, build, finish, one, run, step
from tests.engine.test_equality import ROWS, STORY, answers, expected
from tests.engine.test_named_prompts import ASK, KEPT, SAMPLES
from tests.support.families import RECURRENT, recurrent_model

QWEN = "qwen3_5_moe_text"


@pytest.fixture(scope="module", params=[QWEN, "lfm2"])
def hybrid(request, models):
    """One for the fused path, and one for the general."""
    return recurrent_model(request.param, models)


@pytest.mark.parametrize("name", [QWEN, *RECURRENT])
def test_greedy_text_equals_transformers_in_chunks_and_from_snapshots(name, models):
    model = recurrent_model(name, models)
    engine = build(model, step_tokens=40)
    assert engine.info.batching == "continuous"
    outcomes = run(engine, *ROWS)
    assert answers(outcomes) == expected(model)
    assert outcomes[2].end.cached_tokens == len(STORY)


# The story is computed once for all five requests, and once more for the two that want its scores,
# which no cache holds. What follows it in all of them together is shorter than the story.
# 4 sequences leave room for two snapshots, of which finished sequences always get one. The branch
# after "She ran." takes the other from the story's, so the variant that starts last computes it.
@pytest.mark.parametrize(("most", "passes"), [(16, 2), (4, 3)])
def test_variants_labels_scores_and_schemas_equal_those_of_padded_batches(hybrid, most, passes):
    rows = [
        {"prompt": STORY, "n": 5, "seed": 1, "temperature": 1, "max_tokens": 4},
        {"prompt": STORY + "Is it? ", "labels": ["yes", "no", "maybe"]},
        {"prompt": STORY + "He sat.", "prompt_logprobs": 0, "max_tokens": 0},
        {"prompt": STORY + "She ran.", "prompt_logprobs": 0, "max_tokens": 3, "n": 2, "seed": 2},
        {"prompt": STORY, "json_schema": {"type": "boolean"}, "max_tokens": 8},
    ]
    padded = run(build(hybrid, batching="dynamic"), *rows)
    engine = build(hybrid, max_sequences=most)
    outcomes = run(engine, *rows)
    assert [each.texts for each in outcomes] == [each.texts for each in padded]
    assert outcomes[1].end.scores == pytest.approx(padded[1].end.scores, abs=1e-3)
    for ours, theirs in zip(outcomes[2:4], padded[2:4], strict=True):
        scores = [[row["logprob"] for row in o.end.prompt_logprobs[1:]] for o in (ours, theirs)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert isinstance(json.loads(outcomes[4].text), bool)
    assert engine.load().computed_tokens < (passes + 1) * len(STORY)


def test_preemption_and_a_failed_step_change_no_token(hybrid, monkeypatch):
    engine = build(hybrid, max_sequences=3)
    outcomes = add(engine, *ROWS)
    for _ in range(2):
        step(engine, outcomes)
    outcomes |= add(engine, {"prompt": "Now", "max_tokens": 2, "priority": "interactive"})
    step(engine, outcomes)
    assert engine.load().preemptions == 1
    forward = engine._runner.forward

    def fail_late(chunks):
        monkeypatch.undo()
        forward(chunks)
        raise MemoryError

    monkeypatch.setattr(engine._runner, "forward", fail_late)
    assert answers(finish(engine, outcomes)[:-1]) == expected(hybrid)


@pytest.mark.parametrize("at_a_time", [1, 96])
def test_fewshot_computes_little_more_than_its_distinct_tokens(models, at_a_time):
    model = recurrent_model("lfm2", models)
    rows = Seeded(AutoTokenizer.from_pretrained(model), 0).fewshot()
    engine, computed = build(model), 0
    for first in range(0, len(rows), at_a_time):
        asked = [row.fields() | {"max_tokens": 1} for row in rows[first : first + at_a_time]]
        computed += sum(o.end.prompt_tokens - o.end.cached_tokens for o in run(engine, *asked))
    assert computed == engine.load().computed_tokens
    assert computed <= 1.15 * sum(map(len, unshared(rows)))


def test_named_prompt_and_conversation_come_back_from_disk(hybrid, tmp_path):
    settings = {"prompt_cache_dir": str(tmp_path), "prompt_cache_all": True}
    engine = build(hybrid, **settings)
    named = one(engine, **ASK)
    turn = {"prompt_token_ids": list(range(10, 60)), "max_tokens": 5, "ignore_eos": True}
    reply = one(engine, **turn, logprobs=0).tokens
    turn["prompt_token_ids"] = [*range(10, 60), *reply, 7, 8, 9]
    restarted = build(hybrid, prompt_cache_dir=str(tmp_path), prompt_cache_ro=True)
    assert restarted._cache.pool.pinned * 16 == KEPT
    again, second = run(restarted, ASK, turn)
    assert (again.text, again.end.cached_tokens) == (named.text, KEPT)
    assert (second.text, second.end.cached_tokens) == (one(engine, **turn).text, 54)


def test_stored_snapshot_opens_only_whole_and_undamaged(tmp_path, caplog):
    copy = shutil.copytree(SAMPLES / "prompt-cache-v3", tmp_path / "copy")
    folder = PromptFolder(copy, "sample", 2**20, read_only=False, with_state=True)
    assert folder.named() == [(5, 6, 7, 8)]
    assert folder.read((5, 6, 7, 9), at_least=1) is None
    length, (pages, state) = folder.read((5, 6, 7, 8, 9), at_least=1)
    assert (length, pages.tolist(), state.tolist()) == (4, [[0, 1, 2], [3, 4, 5]], [0.5, -2.25])
    (file,) = copy.iterdir()
    stored = state.numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(stored, bytes(len(stored))))
    assert folder.read((5, 6, 7, 8, 9), at_least=1) is None
    assert "checksum" in caplog.text


def test_model_that_loses_its_state_fails_the_check_and_runs_padded(models, monkeypatch, caplog):
    monkeypatch.setattr(recurrent._Cache, "store", lambda _: None)
    assert build(recurrent_model("lfm2", models)).info.batching == "dynamic"
    assert "packed logits differ" in caplog.text


def test_too_little_memory_for_a_state_is_named(hybrid):
    with pytest.raises(SetupError, match=r"--kv-memory-mb 0\.001 is too little.*recurrent states"):
        build(hybrid, kv_memory_mb=0.001)
