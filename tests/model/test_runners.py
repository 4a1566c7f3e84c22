import pytest
import torch
from transformers import AutoModelForCausalLM

from blockq.protocol.errors import SetupError
from blockq.settings.engine import DEFAULT_MODEL, EngineSettings
from blockq.worker.engine.local.startup import build_local_engine
from blockq.worker.kernels import rounding
from blockq.worker.model.describe import read_decoder
from blockq.worker.model.load import load_model
from blockq.worker.model.paths import build_runner, prepare_padded
from blockq.worker.model.stock import packing
from blockq.worker.scheduling.chunk import Chunk
from blockq.worker.scheduling.windows import WindowPool
from tests.support.tiny_models import PACKED, tiny_model

TOKENS = torch.randint(3, 259, (70,), generator=torch.Generator().manual_seed(1)).tolist()
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# Each has a trap: a window that only the mask knows, dropped arguments, sinks, other head sizes.
OTHERS = {
    "qwen2_moe": MOE
    | {"shared_expert_intermediate_size": 32, "use_sliding_window": True, "sliding_window": 24},
    "stablelm": {},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 24},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16},
    "gpt2": {},
}


def settings_for(model, **changes):
    return EngineSettings(**{"model": model, "dtype": "float32", "device": "cpu"} | changes)


def runner_for(model, **changes):
    settings = settings_for(model, **changes)
    return build_runner(load_model(settings), settings)


def plain_logits(model):
    module = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return module(torch.tensor([TOKENS])).logits[0]


def packed_logits(runner):
    """In chunks, beside another sequence, and partly from pages that a third filled."""
    if tiling := runner.kv.window_tiling:  # such a page has no memory until a pool gives it some
        WindowPool(runner.page_size, runner.page_count, 0, tiling, 64).allocate_many(10)
    runner.forward([Chunk(TOKENS[:20], 0, [7, 3], 0)])
    runner.kv.copy_page(3, 5)
    pages = [7, 5, 0, 9, 2]
    first = runner.forward([Chunk([9, 8], 0, [1], 1), Chunk(TOKENS[20:69], 20, pages, 49)]).clone()
    return torch.cat([first[1:], runner.forward([Chunk(TOKENS[69:], 69, pages, 1)])])


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", [*PACKED, *OTHERS])
def test_packed_logits_equal_plain_ones(name, kernels, models, monkeypatch):
    if not kernels:
        monkeypatch.setenv("BLOCKQ_CPU_LEVEL", "none")
    model = tiny_model(name, models, **OTHERS.get(name, {}))
    runner = runner_for(model)
    assert runner.path.startswith(
        "fused" if kernels and name in read_decoder.DECODERS else "general"
    )
    assert error(packed_logits(runner), plain_logits(model)[20:]) < 2e-5


@pytest.mark.parametrize("model", [DEFAULT_MODEL, "distilbert/distilgpt2"])
def test_real_models_stay_near_plain_logits_at_every_precision(model):
    expected = plain_logits(model)[20:].log_softmax(-1)
    for changes, tolerance in [({}, 1e-5), ({"dtype": "auto"}, 0.05), ({"quantize": "int8"}, 0.05)]:
        actual = packed_logits(runner_for(model, **changes)).log_softmax(-1)
        assert error(actual, expected) < tolerance, changes


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "stablelm"])
def test_16_bit_dtypes_run_packed(name, dtype, models):
    model = tiny_model(name, models)
    assert error(packed_logits(runner_for(model, dtype=dtype)), plain_logits(model)[20:]) < 0.06


@pytest.mark.parametrize("level", ["", "none"])
def test_pages_move_between_runners(level, models, monkeypatch):
    monkeypatch.setenv("BLOCKQ_CPU_LEVEL", level)
    first, second = (runner_for(tiny_model("llama", models)) for _ in range(2))
    expected = first.forward([Chunk(TOKENS[:33], 0, [4, 2, 6], 1)])
    second.kv.write_pages([0, 9], first.kv.read_pages([4, 2]))
    actual = second.forward([Chunk(TOKENS[32:33], 32, [0, 9, 1], 1)])
    assert first.kv_format == second.kv_format
    assert error(actual, expected) < 1e-5


def test_onednn_takes_the_products_when_it_is_asked_for(models, monkeypatch):
    monkeypatch.setenv("BLOCKQ_CPU_LEVEL", "onednn")
    runner = runner_for(model := tiny_model("llama", models))
    assert runner.path.endswith("oneDNN products")
    assert type(runner.module.lm_head.weight.matrix).__name__ == "_OneDnnMatrix"
    assert error(packed_logits(runner), plain_logits(model)[20:]) < 1e-4
    assert error(packed_logits(runner_for(model, dtype="auto")), plain_logits(model)[20:]) < 0.1
    assert runner_for(model, quantize="int8").path.startswith("fused")


def test_kv_formats_tell_quantized_pages_apart(models):
    model = tiny_model("llama", models)
    assert runner_for(model).kv_format != runner_for(model, quantize="int8").kv_format


def test_the_kv_limit_is_kept(models):
    runner = runner_for(tiny_model("llama", models), kv_memory_mb=1)
    assert 0.6 < runner.kv.read_pages(range(runner.page_count)).nbytes / 2**20 <= 1
    with pytest.raises(SetupError, match="--kv-memory-mb 0 is too little"):
        runner_for(tiny_model("llama", models), kv_memory_mb=0)


def test_without_kernels_the_worker_says_so_and_refuses_int8(models, monkeypatch, caplog):
    monkeypatch.setenv("BLOCKQ_CPU_LEVEL", "none")
    runner_for(tiny_model("llama", models))
    assert "slower path" in caplog.text
    with pytest.raises(SetupError, match="C compiler"):
        runner_for(tiny_model("llama", models), quantize="int8")


def test_a_fused_path_with_wrong_logits_is_not_used(models, monkeypatch, caplog):
    monkeypatch.setattr(read_decoder, "configured_window", lambda *_: 3)
    model = tiny_model("llama", models)
    runner = runner_for(model)
    assert runner.path.startswith("general")
    assert "differ from the plain ones" in caplog.text
    assert error(packed_logits(runner), plain_logits(model)[20:]) < 2e-5


@pytest.mark.parametrize(("quantize", "tolerance"), [("int8", 0.08), ("int4", 0.4)])
@pytest.mark.parametrize(("name", "path"), [("qwen2", "fused"), ("stablelm", "general")])
def test_quantized_models_stay_near_plain_logits(name, path, quantize, tolerance, models):
    runner = runner_for(tiny_model(name, models), quantize=quantize)
    assert runner.path.startswith(path)
    actual, expected = packed_logits(runner), plain_logits(tiny_model(name, models))[20:]
    assert tolerance / 20 < error(actual, expected) < tolerance


@pytest.mark.parametrize("name", ["llama", "stablelm", "bloom"])
def test_no_path_runs_weights_that_rounding_has_spoiled(name, models, monkeypatch):
    monkeypatch.setattr(rounding, "spread", lambda rows, _: rows.float() / 8)
    settings = settings_for(tiny_model(name, models), quantize="int8")
    with pytest.raises(SetupError, match=r"sample text .* leave out --quantize"):
        build_local_engine(settings)


def test_a_model_that_fails_the_probe_is_left_intact(models, monkeypatch):
    monkeypatch.setattr(packing, "_window", lambda *_: 3)
    settings = settings_for(tiny_model("stablelm", models))
    loaded = load_model(settings)
    assert build_runner(loaded, settings) is None
    assert (
        error(loaded.module(torch.tensor([TOKENS])).logits[0], plain_logits(settings.model)) < 1e-5
    )


@pytest.mark.parametrize("level", ["", "none"])
@pytest.mark.parametrize("name", ["bloom", "google/flan-t5-small"])
def test_padded_models_generate_the_same_once_prepared(name, level, models, monkeypatch, caplog):
    monkeypatch.setenv("BLOCKQ_CPU_LEVEL", level)
    settings = settings_for(name if "/" in name else tiny_model(name, models))
    loaded = load_model(settings)
    assert build_runner(loaded, settings) is None
    assert "padded batches" in caplog.text
    call = {"input_ids": torch.tensor([TOKENS[:9]]), "max_new_tokens": 4, "do_sample": False}
    call |= {"output_logits": True, "return_dict_in_generate": True}
    expected = torch.cat(loaded.module.generate(**call).logits)
    prepare_padded(loaded, settings)
    assert error(torch.cat(loaded.module.generate(**call).logits), expected) < 1e-5


def test_longrope_is_served_only_below_its_threshold(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = tiny_model("phi3", tmp_path, rope_parameters=rope, original_max_position_embeddings=512)
    assert runner_for(model).context == 512
