"""What would change a model's answers, and would be ignored, refuses it. Nothing else does."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from blockq.protocol.errors import SetupError
from blockq.worker.model import probe
from blockq.worker.model.families import VISION
from blockq.worker.model.images.tower import Tower
from blockq.worker.model.preflight import Verdict, is_model_config, preflight
from blockq.worker.model.source.adapters import base_of, read_adapter
from blockq.worker.model.stock.pretrained import read_config
from tests.engine.test_adapters import change_config, with_weight
from tests.model.test_load import configure, load, rewrite
from tests.support.adapters import adapter, with_peft
from tests.support.gguf_files import write_gguf
from tests.support.seeing_models import seeing_model
from tests.support.tiny_models import _SHAPE, tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LAYER = "model.layers.0"


@pytest.fixture
def llama(models, tmp_path):
    return Path(shutil.copytree(tiny_model("llama", models), tmp_path / "llama"))


def config_file(folder, kind, **keys):
    (folder / "config.json").write_text(json.dumps({"model_type": kind} | keys))
    return folder / "config.json"


def ships(name, auto="AutoModelForCausalLM"):
    return {"auto_map": {"AutoConfig": "configuration.Config", auto: f"modeling.{name}"}}


REFUSED = [
    ("scale_depth=1.4", "llama", {"scale_depth": 1.4}),
    ("final_logit_softcapping=30", "qwen3", {"final_logit_softcapping": 30}),
    ("embedding_multiplier", "olmo2", {"embedding_multiplier": 12.0}),
    ("sliding_window=64", "llama", {"sliding_window": 64}),
    ("rope_interleaved=true", "llama", {"rope_interleaved": True}),
    ("partial_rotary_factor=0.5", "llama", {"partial_rotary_factor": 0.5}),
    ("alpha=1000", "llama", {"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1000}}),
    ("dual_chunk_attention_config", "qwen2", {"dual_chunk_attention_config": {"chunk_size": 9}}),
    ("attn_output_gate=false", "qwen3_5", {"text_config": {"attn_output_gate": False}}),
    ('scoring_func="softmax"', "deepseek_v3", {"scoring_func": "softmax"}),
    ("position_embedding_type", "bert", {"position_embedding_type": "relative_key"}),
    ("auto_map names modeling.LlamaForCausalLM", "llama", ships("LlamaForCausalLM")),
    ("auto_map names modeling.Qwen2Model", "qwen2", ships("Qwen2Model", "AutoModel")),
    ("auto_map names modeling.Phi3Looped", "phi3", ships("Phi3LoopedForCausalLM")),
    ("quantized with exl2", "llama", {"quantization_config": {"quant_method": "exl2"}}),
    ("names no quant_method", "llama", {"quantization_config": {"bits": 4, "group_size": 64}}),
    ("ModelOpt's NVFP4", "llama", {"quantization_config": {"quant_algo": "NVFP4"}}),
]
ACCEPTED = [
    ("llama", {"unsloth_fixed": True, "is_llama_config": True, "rope_interleaved": False}),
    ("llama", {"sliding_window": 64, "use_sliding_window": False, "max_window_layers": 9}),
    ("llama", {"sliding_window": None, "partial_rotary_factor": 1.0, "z_loss_multiplier": 0.1}),
    ("llama", {"rope_scaling": YARN | {"finetuned": True}, "auto_map": {"AutoConfig": "a.B"}}),
    ("gemma2", {"sliding_window_size": 4096, "hidden_act": "gelu_pytorch_tanh"}),
    ("qwen3_moe", {"use_qk_norm": True, "qkv_bias": False}),
    ("qwen3_5", {"text_config": {"attn_output_gate": True, "mtp_num_hidden_layers": 1}}),
    ("phi3", ships("Phi3ForCausalLM") | {"partial_rotary_factor": 0.75}),
    ("deepseek_v3", ships("DeepseekV3ForCausalLM") | {"scoring_func": "sigmoid", "ep_size": 1}),
    ("phimoe", ships("PhiMoEForCausalLM")),
    ("exaone", ships("ExaoneForCausalLM")),
]


@pytest.mark.parametrize(("cause", "kind", "keys"), REFUSED)
def test_a_config_that_would_be_misread_is_refused_by_name(cause, kind, keys, tmp_path):
    verdict = preflight(config_file(tmp_path, kind, **keys))
    assert verdict.path is None and cause in verdict.reason
    with pytest.raises(SetupError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(("kind", "keys"), ACCEPTED)
def test_what_published_configs_carry_along_is_accepted(kind, keys, tmp_path):
    config_file(tmp_path, kind, **keys)
    assert read_config(str(tmp_path)).model_type == kind


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attn_factor_scales_yarn(dtype, llama):
    """DeepSeek-R1-0528-Qwen3-8B has this one, which undoes YaRN's own scale."""
    configure(llama, rope_parameters=YARN | {"attn_factor": 0.8782488562869419})
    assert load(llama, dtype=dtype).module.model.rotary_emb.attention_scaling == pytest.approx(1)


@pytest.mark.parametrize(
    "name",
    [
        f"{LAYER}.self_attn.q_norm.weight",
        f"{LAYER}.mlp.down_proj.bias",
        f"{LAYER}.mlp.up_proj.pre_quant_scale",
        "model.layers.2.input_layernorm.weight",
    ],
)
def test_a_tensor_that_would_be_left_out_is_refused_by_name(name, llama):
    rewrite(llama, lambda tensors: tensors.update({name: torch.ones(64)}))
    with pytest.raises(SetupError, match=f"{name} has no place in a llama model"):
        load(llama)


def test_harmless_tensors_change_nothing(llama):
    before = probe.plain_logits(load(llama).stored)
    names = (
        *("mtp.fc.weight", "model.layers.2.eh_proj.weight", "v_head.summary.weight"),
        *(f"{LAYER}.self_attn.rotary_emb.inv_freq", f"{LAYER}.self_attn.k_proj.k_scale"),
        "model.vision_tower.blocks.0.norm.weight",
    )
    extra = {name: torch.ones(4) for name in names} | {
        f"{LAYER}.mlp.up_proj.bias": torch.zeros(104)
    }
    rewrite(llama, lambda tensors: tensors.update(extra))
    configure(llama, num_nextn_predict_layers=1)
    assert torch.equal(probe.plain_logits(load(llama).stored), before)
    assert load(llama, dtype="bfloat16").module.dtype == torch.bfloat16


def test_shards_are_those_of_the_index(llama):
    tensors = load_file(llama / "model.safetensors")
    save_file({name: 0 * own for name, own in tensors.items()}, llama / "model-2-of-2.safetensors")
    (llama / "model.safetensors").rename(llama / "model-1-of-1.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "model-1-of-1.safetensors")}
    (llama / "model.safetensors.index.json").write_text(json.dumps(index))
    head = load(llama, dtype="bfloat16").module.lm_head.weight
    assert torch.equal(head, tensors["lm_head.weight"].bfloat16())


def test_a_tower_that_lacks_weights_is_not_filled_at_random(models, tmp_path):
    folder = Path(shutil.copytree(seeing_model("qwen3_5", models), tmp_path / "m"))
    rewrite(folder, lambda tensors: tensors.pop("model.visual.pos_embed.weight"))
    with pytest.raises(ValueError, match=r"lacks 1 weights .* model.visual.pos_embed"):
        Tower(folder, VISION["qwen3_5"], torch.device("cpu"), torch.float32, lambda: None)


def test_the_processors_chat_template_serves_where_the_tokenizer_has_none(llama):
    template = (llama / "chat_template.jinja").read_text()
    (llama / "chat_template.jinja").unlink()
    (llama / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert load(llama).tokenizer.chat_template == template


GGUF = {
    "llama.attention.clamp_kqv=8": lambda writer: writer.add_clamp_kqv(8.0),
    "llama.logit_scale": lambda writer: writer.add_logit_scale(0.5),
    "embedders": lambda writer: writer.add_causal_attention(False),
    "rope_factors_long": lambda writer: writer.add_tensor(
        "rope_factors_long.weight", torch.ones(8).numpy()
    ),
}


@pytest.mark.parametrize("cause", GGUF)
def test_a_gguf_file_that_would_be_misread_is_refused(cause, llama):
    write_gguf(llama, llama / "a.gguf", change=GGUF[cause])
    with pytest.raises(SetupError, match=cause):
        load(llama / "a.gguf")


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_a_byte_level_tokenizer_that_says_it_is_llamas_keeps_its_spaces(kind, tmp_path):
    """As those of DeepSeek-R1 and its distillations say."""
    folder = Path(tiny_model(kind, tmp_path))
    text, path = "two words, naïve\n", folder / "tokenizer_config.json"
    tokens = load(folder).tokenizer.encode(text)
    stated = json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}
    path.write_text(json.dumps(stated | {"legacy": True}))
    tokenizer = load(folder).tokenizer
    assert (tokenizer.encode(text), tokenizer.decode(tokens)) == (tokens, text)


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    return adapter(tiny_model("llama", models), tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def lora(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "lora"))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("init_lora_weights", own) for own in ("OLoRA", "astra", "corda", "loftq", "new_start")),
        *((own, {"a": 1}) for own in ("kasa_config", "use_bdlora", "next_years_config")),
    ],
)
def test_an_adapter_of_another_method_is_refused_by_name(key, value, lora):
    change_config(**{key: value})(lora)
    with pytest.raises(SetupError, match=value if isinstance(value, str) else key):
        read_adapter(str(lora))


@pytest.mark.parametrize(
    "options",
    [
        *({"init_lora_weights": own} for own in ("gaussian", "eva", "orthogonal", "mica", "nora")),
        {"velora_config": {"num_groups": 4}},
        {"monteclora_config": {"num_samples": 2}},
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_method_that_only_changes_training_runs_as_under_peft(options, llama, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], **options)
    model = get_peft_model(with_peft(llama), config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            weight.normal_(0, 0.1)
    model.save_pretrained(tmp_path / "lora")
    ours = probe.plain_logits(load(tmp_path / "lora").stored)[1]
    assert torch.allclose(ours, model(probe.probe_tokens(model.config)).logits[1], atol=1e-4)


def test_an_adapter_that_changes_the_vision_tower_is_refused(lora):
    for factor, shape in (("A", (4, 8)), ("B", (8, 4))):
        with_weight(f"model.visual.qkv.lora_{factor}", torch.zeros(shape))(lora)
    assert load(lora).adapters  # as training on text leaves it
    with_weight("model.visual.qkv.lora_B", torch.ones(8, 4))(lora)
    with pytest.raises(SetupError, match=r"sees or hears, as model.visual.qkv"):
        load(lora)


def test_an_adapter_does_not_run_on_another_revision_of_its_model(lora):
    change_config(base_model_name_or_path="maker/model", revision="step1000")(lora)
    with pytest.raises(SetupError, match="revision step1000 of maker/model"):
        base_of(str(lora))


LARGE = {"hidden_size": 8192, "intermediate_size": 1 << 17, "num_hidden_layers": 2}
PATHS = [
    ("llama", LARGE, Verdict("fused")),
    ("llama", LARGE | {"hidden_act": "relu"}, Verdict("general", "its activation is ReLU")),
    ("mamba2", {"num_hidden_layers": 1}, "general"),
    ("mimo_v2_flash", {"num_hidden_layers": 2, "attention_chunk_size": 128}, "general"),
    ("t5", {"is_encoder_decoder": True}, Verdict("padded", "it is an encoder-decoder")),
    ("bert", {"architectures": ["BertModel"]}, Verdict("pooling")),
    ("llama", _SHAPE | {"quantization_config": {"quant_method": "awq", "version": "gemv"}}, None),
]


@pytest.mark.parametrize(("kind", "keys", "verdict"), PATHS)
def test_a_config_alone_tells_the_path(kind, keys, verdict, tmp_path):
    file = config_file(tmp_path, kind, **keys)
    found = preflight(file)
    assert is_model_config(file) and verdict == (
        found if isinstance(verdict, Verdict) else found.path
    )


def test_modelopts_file_counts_for_the_config_beside_it(tmp_path):
    file = config_file(tmp_path, "llama").rename(tmp_path / "a_config.json")
    apart = tmp_path / "a_hf_quant_config.json"
    apart.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert "NVFP4" in preflight(file).reason and not is_model_config(apart)
