"""Adapters mix in one batch, and each writes what PEFT writes."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.model import probe
from blockq.worker.model.load import load_model, load_tokenizer
from blockq.worker.model.paths import build_runner
from blockq.worker.scheduling.chunk import Chunk
from tests.engine.driving import build, one, run
from tests.support.adapters import adapter, with_peft
from tests.support.families import family_model, recurrent_model
from tests.support.tiny_models import tiny_model

TOKENS = torch.randint(3, 259, (40,), generator=torch.Generator().manual_seed(3)).tolist()
GREEDY = {"max_tokens": 5, "temperature": 0, "logprobs": 0}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def flag(places):
    return json.dumps([f"{name}={place}" for name, place in places.items()])


def peft_writes(module, tokens):
    ids = torch.tensor([tokens])
    written = module.generate(input_ids=ids, max_new_tokens=5, do_sample=False)[0]
    return written[len(tokens) :].tolist()


def assert_mix_equals_peft(model, places, **settings):
    engine = build(model, lora=flag(places), step_tokens=29, **settings)
    cases = [(name, tokens) for tokens in (TOKENS, TOKENS[:3]) for name in [*places, None]]
    rows = [GREEDY | {"prompt_token_ids": tokens, "model": name} for name, tokens in cases]
    modules = {name: with_peft(model, places.get(name)) for name in [*places, None]}
    expected = [peft_writes(modules[name], tokens) for name, tokens in cases]
    assert len(set(map(tuple, expected))) > len(places) + 1, "the adapters must matter"
    assert [outcome.tokens for outcome in run(engine, *rows)] == expected
    return engine


@pytest.fixture(scope="module")
def places(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    patterns = {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"layers\.1\..*q_proj": 30}}
    return {
        "all": adapter(llama, folder / "all"),
        "some": adapter(llama, folder / "some", target_modules=["q_proj", "v_proj"], **patterns),
        "head": adapter(
            llama, folder / "head", target_modules=["up_proj", "lm_head"], r=18, use_rslora=True
        ),
    }


@pytest.mark.parametrize(
    ("level", "batching", "path"),
    [
        ("", "continuous", "fused"),
        ("portable", "continuous", "fused"),
        ("none", "continuous", "general"),
        ("", "dynamic", "padded"),
    ],
)
def test_each_path_mixes_adapters(llama, places, level, batching, path, monkeypatch):
    monkeypatch.setenv("BLOCKQ_CPU_LEVEL", level)
    engine = assert_mix_equals_peft(llama, places, batching=batching, device="cpu")
    assert engine.info.path.startswith(path) and engine.info.adapters == tuple(places)


@pytest.mark.parametrize(
    ("name", "targets", "path"),
    [
        ("phi", "all-linear", "fused"),
        ("phi3", "all-linear", "fused"),
        ("gemma4_text", "all-linear", "fused"),
        ("qwen3_moe", ATTENTION, "fused"),
        ("qwen3_5_text", "all-linear", "fused"),
        ("lfm2", "all-linear", "general"),
    ],
)
def test_other_families(name, targets, path, models, tmp_path):
    model = (recurrent_model if name == "lfm2" else family_model)(name, models)
    places = {each: adapter(model, tmp_path / each, target_modules=targets) for each in "ab"}
    assert assert_mix_equals_peft(model, places).info.path.startswith(path)


def test_layers_with_transposed_weights(models, tmp_path):
    model = tiny_model("gpt2", models / "adapted")
    assert_mix_equals_peft(model, {"a": adapter(model, tmp_path, fan_in_fan_out=True)})


@pytest.mark.parametrize("given", [{"dtype": "bfloat16"}, {"quantize": "int8"}])
def test_lower_precisions_stay_near_peft_and_rows_stay_apart(llama, places, given):
    given = {"dtype": "float32", "threads": 1} | given
    settings = EngineSettings(model=llama, lora=flag(places), device="cpu", **given)
    runner = build_runner(load_model(settings), settings)
    assert runner.path.startswith("fused")
    tokens = probe.probe_tokens(with_peft(llama).config)[0, :16]
    chunks = [Chunk(tokens.tolist(), 0, [n], 16, adapter=n) for n in (2, 0, 3, 1)]
    together = runner.forward(chunks).clone().split(16)
    for chunk, actual in zip(chunks, together, strict=True):
        expected = with_peft(llama, [None, *places.values()][chunk.adapter])(tokens[None]).logits[0]
        assert (actual - expected).norm() < 0.1 * expected.norm()
        assert torch.equal(runner.forward([chunk]), actual)


def test_kv_is_shared_only_within_an_adapter_and_goes_by_its_weights(llama, places, tmp_path):
    def cached(engine, name):
        asked = {"prefix_text": "a named prompt that fills several pages. " * 2, "prompt": "?"}
        return one(engine, model=name, max_tokens=1, **asked).end.cached_tokens > 0

    engine = build(llama, lora=flag(places), prompt_cache_dir=str(tmp_path))
    names = [None, "all", "some"]
    assert [cached(engine, name) for name in names * 2] == [False] * 3 + [True] * 3
    engine.close()
    renamed = {"all": places["head"], "other": places["some"]}
    engine = build(llama, lora=flag(renamed), prompt_cache_dir=str(tmp_path))
    assert [cached(engine, name) for name in ("all", "other", None)] == [False, True, True]


@pytest.mark.parametrize("batching", ["continuous", "dynamic"])
def test_prompt_scores_are_the_adapters(llama, places, batching):
    engine = build(llama, lora=flag(places), batching=batching)
    for name in (None, "head"):
        asked = {"prompt_token_ids": TOKENS, "prompt_logprobs": 0, "max_tokens": 0, "model": name}
        scores = [each["logprob"] for each in one(engine, **asked).end.prompt_logprobs[1:]]
        logits = with_peft(llama, places.get(name))(torch.tensor([TOKENS])).logits[0]
        expected = logits.log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]
        assert scores == pytest.approx(expected.tolist(), abs=1e-3)


def test_an_adapter_is_a_model_with_its_own_tokenizer(llama, places, tmp_path):
    own, tokenizer = adapter(llama, tmp_path / "own"), AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(own)
    engine = build(own, lora=f"some={places['some']}")
    for name, place in ((None, own), ("some", places["some"])):
        outcome = one(engine, messages=[{"role": "user", "content": "Hi"}], model=name, **GREEDY)
        assert outcome.tokens == peft_writes(with_peft(llama, place), tokenizer.encode("Hi"))
    assert engine.info.identity != build(llama).info.identity
    assert load_tokenizer(own)[0].chat_template == tokenizer.chat_template


def change_config(**changes):
    def change(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def change_weights(make):
    def change(folder):
        path = folder / "adapter_model.safetensors"
        save_file({name: own.clone() for name, own in make(load_file(path)).items()}, path)

    return change


def with_weight(name, tensor):
    return change_weights(lambda own: own | {f"base_model.model.{name}.weight": tensor})


QUERY = "model.layers.0.self_attn.q_proj"
DAMAGE = {
    "no adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
    "is not JSON": lambda folder: (folder / "adapter_config.json").write_text("{"),
    "no adapter_model": lambda folder: (folder / "adapter_model.safetensors").unlink(),
    "header": lambda folder: (folder / "adapter_model.safetensors").write_text("version 1"),
    "of type IA3": change_config(peft_type="IA3"),
    "use_dora is not supported; merge it": change_config(use_dora=True),
    "started with pissa": change_config(init_lora_weights="pissa_niter_4"),
    "holds NaN": with_weight(f"{QUERY}.lora_B", torch.full((64, 4), torch.nan)),
    r"is \(64, 9\), and the model's \(64, 64\)": with_weight(f"{QUERY}.lora_A", torch.ones(4, 9)),
    "replaces the model's lm_head": with_weight("lm_head", torch.ones(259, 64)),
    "only one of": change_weights(lambda own: dict(list(own.items())[1:])),
    "no linear layer model.layers.7": change_weights(
        lambda own: {name.replace("layers.1", "layers.7"): each for name, each in own.items()}
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_an_unusable_adapter_is_refused_in_one_line(cause, llama, tmp_path):
    DAMAGE[cause](Path(adapter(llama, tmp_path)))
    with pytest.raises(SetupError, match=cause) as refusal:
        build(llama, lora=f"a={tmp_path}")
    assert str(tmp_path) in str(refusal.value) and "\n" not in str(refusal.value)


def test_an_adapter_whose_model_is_gone_says_so(llama, tmp_path):
    change_config(base_model_name_or_path="/gone")(Path(adapter(llama, tmp_path)))
    with pytest.raises(SetupError, match=r"'/gone' does not exist; you can give its model"):
        build(str(tmp_path))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"lora": "folder"}, "must be NAME=PATH"),
        ({"lora": '["a=x", "a=y"]'}, "'a' is given twice"),
        ({"lora": "[1]"}, "not a JSON list"),
        ({"lora": "a=x", "upstream": "http://localhost:1"}, "runs itself"),
    ],
)
def test_wrong_flags(given, cause):
    with pytest.raises(SetupError, match=cause):
        EngineSettings(**given)
