"""transformers still has the private names that blockq uses, and only one file uses them."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from blockq.worker.model.stock import private
from tests.support.families import family_model
from tests.support.seeing_models import seeing_model

ROOT = Path(__file__).parents[2]
SOURCES = {
    path.resolve()
    for folder in ("aggregator", "blockq", "producer", "worker", "scripts")
    for path in (ROOT / folder).rglob("*.py")
}
PUBLIC_MODULES = {"logging"}


@pytest.fixture(scope="module")
def mixture(models):
    return AutoModelForCausalLM.from_pretrained(family_model("mixtral", models))


@pytest.fixture(scope="module")
def private_uses(mixture):
    """Gives the private names of transformers in a text of Python."""
    tokenizer = AutoTokenizer.from_pretrained(mixture.name_or_path)
    owners = [*mixture.modules(), mixture.config, tokenizer, AutoModelForCausalLM, DynamicCache()]
    names = {name for owner in owners for name in dir(owner) if re.match("_[a-z]", name)}
    names -= set(dir(torch.nn.Module()))

    def is_inner(name):
        return name not in PUBLIC_MODULES and importlib.util.find_spec(f"transformers.{name}")

    def uses(text):
        for node in ast.walk(ast.parse(text)):
            match node:
                case ast.ImportFrom(module="transformers"):
                    yield from filter(is_inner, (each.name for each in node.names))
                case ast.ImportFrom(module=str(name)) | ast.alias(name=name):
                    yield from re.findall(r"^transformers\..+", name)
                case ast.Attribute(value=ast.Name(id="transformers"), attr=name):
                    yield from filter(is_inner, [name])
                case ast.Attribute(value=ast.Name(id="self")):
                    pass
                case ast.Attribute(attr=name) | ast.Constant(value=str(name)) if name in names:
                    yield name

    return lambda text: list(uses(text))


def test_only_one_file_uses_private_names(private_uses):
    found = {path: private_uses(path.read_text(encoding="utf-8")) for path in SOURCES}
    assert found.pop(Path(private.__file__).resolve())
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "text",
    [
        "from transformers.models.auto import modeling_auto",
        "from transformers import cache_utils",
        "import transformers.masking_utils",
        "transformers.cache_utils.Cache",
        "self.module.config._attn_implementation_internal = 'eager'",
        "getattr(kind, '_keep_in_fp32_modules')",
    ],
)
def test_each_way_to_a_private_name_is_found(private_uses, text):
    assert private_uses(text)


def test_tables_hold_what_they_are_read_for():
    assert "llama" in private.CAUSAL_LMS and "llava" in private.IMAGE_TEXT_LMS
    assert "t5" in private.SEQ2SEQ_LMS and "bert" in private.MASKED_LMS
    assert "gptq" in private.QUANTIZATION_METHODS
    assert private.has_processor("llava") and not private.has_processor("llama")
    assert private.BYTE_OF_LETTER["Ġ"] == ord(" ")
    assert '"original_max_position_embeddings"' in private.ROPE_SOURCE.read_text(encoding="utf-8")
    assert r"\p{L}" in private.gguf_word_pattern("qwen2")


def test_classes_are_found_and_built_without_weights(mixture):
    kind = private.class_of(AutoModelForCausalLM, mixture.config)
    assert kind is type(mixture)
    hollow = private.without_weights(kind, AutoConfig.from_pretrained(mixture.name_or_path))
    assert hollow.device.type == "meta"
    assert not private.keeps_float32(kind, torch.float16)
    assert private.keeps_float32(transformers.T5ForConditionalGeneration, torch.float16)
    assert private.kept_quantization(mixture.config) is None


def test_attention_and_experts_are_changed_for_a_while(mixture):
    config = mixture.config
    before = config._attn_implementation, config._experts_implementation
    with private.using_attention(mixture, "one"), private.using_experts(mixture, "two"):
        assert (config._attn_implementation, config._experts_implementation) == ("one", "two")
    assert (config._attn_implementation, config._experts_implementation) == before


def test_usual_gate_is_told_from_a_family_s_own(mixture, models):
    clamping = AutoModelForCausalLM.from_pretrained(family_model("gpt_oss", models))
    assert private.has_usual_gate(mixture.model.layers[0].mlp.experts)
    assert not private.has_usual_gate(clamping.model.layers[0].mlp.experts)


def test_recurrent_layers_are_found_in_a_cache(models):
    cache = DynamicCache(config=AutoConfig.from_pretrained(family_model("qwen3_5_text", models)))
    assert [index for index, _ in private.recurrent_layers(cache)] == [0]


def test_encoder_s_states_are_wrapped_for_its_decoder():
    assert private.encoder_outputs(states := torch.ones(1, 2, 3)).last_hidden_state is states


def test_processor_is_made_without_some_parts(models):
    images = private.read_image_processor(seeing_model("llava", models))
    kind = private.with_optional_parts(transformers.LlavaProcessor)
    assert kind.check_argument_for_proper_class(None, "tokenizer", None) is None
    assert images.backend == "pil"
