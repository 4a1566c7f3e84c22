import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy
import pytest
import torch
from huggingface_hub import constants
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from blockq.protocol.errors import SetupError
from blockq.protocol.request import Request
from blockq.settings.engine import DEFAULT_MODEL
from blockq.worker.engine.counting import token_counter
from blockq.worker.engine.local.startup import build_local_engine
from blockq.worker.model.load import load_model
from blockq.worker.model.paths import prepare_padded
from blockq.worker.model.source.gguf import find
from blockq.worker.model.source.gguf.blocks import BLOCK_TYPES
from blockq.worker.model.source.gguf.file import Metadata, StoredTensor
from blockq.worker.model.source.gguf.tokenizer import build_tokenizer, end_tokens
from tests.model.test_runners import TOKENS, error, packed_logits, runner_for, settings_for
from tests.support.gguf_files import write_gguf
from tests.support.tiny_models import tiny_model

WHOLE_BLOCKS = {"intermediate_size": 96}
# A file has no key for these, so they are as in the real models.
GEMMA = {"query_pre_attn_scalar": 24, "layer_types": None}
ARCHITECTURES = {"llama": {}, "qwen2": {}, "qwen3": {}, "phi3": {}, "gemma2": GEMMA}
ARCHITECTURES["gemma3_text"] = GEMMA | {"num_hidden_layers": 6}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("gguf"), **WHOLE_BLOCKS)


def logits_of(model):
    return model(torch.tensor([TOKENS])).logits[0, 20:]


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_blocks_give_the_weights_that_llama_cpp_reads_from_them(name):
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    data = numpy.random.default_rng(0).integers(256, size=(40, 512 // weights * size), dtype="u1")
    with numpy.errstate(all="ignore"):  # some random halves are no numbers
        expected = torch.from_numpy(gguf.dequantize(data, kind))
    actual = StoredTensor("t", name, (40, 512), torch.from_numpy(data).flatten()).weight().floats()
    finite = expected.isfinite()
    assert finite.float().mean() > 0.8
    assert torch.equal(actual[finite], expected[finite])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_file_gives_the_logits_of_the_model_that_it_was_made_of(name, tmp_path):
    model = write_gguf(tiny_model(name, tmp_path, **ARCHITECTURES[name]), tmp_path / "m.gguf")
    assert error(packed_logits(runner_for(str(tmp_path / "m.gguf"))), logits_of(model)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "tolerance"), [("F16", 1e-4), ("BF16", 1e-4), ("Q8_0", 0.05), ("Q4_0", 0.05)]
)
def test_each_type_runs_fused_and_padded(kind, tolerance, llama, tmp_path):
    expected = logits_of(write_gguf(llama, path := str(tmp_path / "m.gguf"), kind))
    runner = runner_for(path)
    assert runner.path.startswith("fused")
    assert error(packed_logits(runner), expected) < tolerance
    loaded = load_model(settings_for(path))
    prepare_padded(loaded, settings_for(path))
    assert error(logits_of(loaded.module), expected) < tolerance


def test_llama_3_s_rope_is_stretched(llama, tmp_path):
    divisors = torch.arange(1.0, 9)
    model = write_gguf(
        llama,
        path := str(tmp_path / "m.gguf"),
        change=lambda writer: writer.add_tensor("rope_freqs.weight", divisors.numpy()),
    )
    model.model.rotary_emb.inv_freq /= divisors
    assert error(packed_logits(runner_for(path)), logits_of(model)) < 1e-4


def test_identity_follows_the_weights_and_the_tokenizer_is_published(llama, tmp_path):
    write_gguf(llama, tmp_path / "a.gguf", "Q4_0")
    write_gguf(llama, tmp_path / "b.gguf", "Q8_0")
    write_gguf(llama, tmp_path / "split.gguf", "Q4_0", split_max_tensors=8)
    info = build_local_engine(settings_for(str(tmp_path / "a.gguf"))).info
    split, other = (load_model(settings_for(f"{tmp_path}:{name}")) for name in ("split", "b"))
    assert info.identity == split.identity != other.identity
    assert split.weights_digest() != other.weights_digest()
    expected = AutoTokenizer.from_pretrained(llama).encode("<s>né 12")
    assert Tokenizer.from_str(info.tokenizer).encode("<s>né 12").ids == expected
    assert (
        token_counter(str(tmp_path / "a.gguf"), lambda _: None).tokens(Request(prompt="<s>né 12"))
        == expected
    )
    with pytest.raises(SetupError, match="quantized already"):
        load_model(settings_for(str(tmp_path / "a.gguf"), quantize="int8"))


def test_a_real_vocabulary_gives_the_same_tokens_and_chat():
    real = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    spec = json.loads(real.backend_tokenizer.to_str())
    facts = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": real.convert_ids_to_tokens(range(len(real))),
        "token_type": [3 if n in real.added_tokens_decoder else 1 for n in range(len(real))],
        "merges": [" ".join(pair) for pair in spec["model"]["merges"]],
        "eos_token_id": real.eos_token_id,
    }
    metadata = Metadata({f"tokenizer.ggml.{key}": value for key, value in facts.items()})
    own = build_tokenizer(Metadata(metadata | {"tokenizer.chat_template": real.chat_template}))
    chat = [{"role": "user", "content": "It's 2024:\n\n\tnaïve   日本語 🙂!"}]
    tokens = own.apply_chat_template(chat)["input_ids"]
    assert tokens == real.apply_chat_template(chat)["input_ids"]
    assert own.decode(tokens) == real.decode(tokens)
    assert end_tokens(metadata) == real.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])


def test_a_sentencepiece_vocabulary_merges_by_score_and_falls_back_to_bytes():
    scores = {"<unk>": 0, "<s>": 0, "<0xC3>": 0, "<0xA9>": 0, "▁": -9, "a": -9, "b": -9, "c": -9}
    scores |= {"ab": -3, "bc": -1, "▁a": -2}
    facts = {"model": "llama", "tokens": list(scores), "scores": list(scores.values())}
    facts |= {"token_type": [2, 3, 6, 6] + [1] * 7, "bos_token_id": 1, "unknown_token_id": 0}
    metadata = Metadata({f"tokenizer.ggml.{key}": value for key, value in facts.items()})
    tokenizer = build_tokenizer(Metadata(metadata | {"general.architecture": "llama"}))
    tokens = tokenizer.encode("abc é")
    assert tokenizer.convert_ids_to_tokens(tokens) == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(tokens[1:]) == "abc é"


def test_a_type_on_the_hub_is_fetched_once(llama, tmp_path, monkeypatch):
    write_gguf(llama, tmp_path / "m.gguf", "Q4_0")
    cache, fetched = tmp_path / "models--org--m-GGUF", []
    names = ["README.md", "m-Q4_0_8_8.gguf", "m-Q4_0.gguf", "m-BF16.gguf", "mmproj-F16.gguf"]

    def download(repo, name):
        for folder in ("refs", "snapshots/abc"):
            (cache / folder).mkdir(parents=True)
        (cache / "refs/main").write_text("abc")
        fetched.append((repo, name))
        return shutil.copy(tmp_path / "m.gguf", cache / "snapshots/abc" / name)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(find, "list_repo_files", lambda _: names)
    monkeypatch.setattr(find, "hf_hub_download", download)
    for wish in ("Q4_0", "q4_0", "m-Q4_0.gguf"):
        assert load_model(settings_for(f"org/m-GGUF:{wish}")).quantized
    assert fetched == [("org/m-GGUF", "m-Q4_0.gguf")]
    with pytest.raises(SetupError, match=r"no GGUF file of type F16.* m-BF16.gguf, m-Q4_0.gguf"):
        load_model(settings_for("org/m-GGUF:F16"))


def test_other_models_do_not_import_the_gguf_package(llama):
    program = (
        "import sys; from blockq.settings.engine import EngineSettings as Settings;"
        "from blockq.worker.model.load import load_model;"
        "load_model(Settings(model=sys.argv[1])); assert 'gguf' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, str(llama)], check=True)


def add_iq2(writer):
    kind = gguf.GGMLQuantizationType.IQ2_XXS
    writer.add_tensor("blk.0.attn_qkv.weight", numpy.zeros((4, 66), "u1"), raw_dtype=kind)


UNSUPPORTED = {
    "attn_qkv.weight has the type IQ2_XXS": add_iq2,
    "architecture 'rwkv7'": lambda writer: writer.add_string("general.architecture", "rwkv7"),
    "with experts": lambda writer: writer.add_expert_count(8),
    "cuts words as 'viking'": lambda writer: writer.add_tokenizer_pre("viking"),
    "kind 'rwkv'": lambda writer: writer.add_tokenizer_model("rwkv"),
    "lack llama.block_count": lambda writer: writer.kv_data[0].pop("llama.block_count"),
    "lacks 1 weights": lambda writer: writer.tensors[0].pop("blk.1.ffn_up.weight"),
    "another shape": lambda writer: writer.add_feed_forward_length(64),
    "no place": lambda writer: writer.add_tensor("blk.0.attn_sinks.weight", numpy.zeros(4, "f4")),
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_what_is_not_supported_is_refused_by_name(cause, llama, tmp_path):
    write_gguf(llama, tmp_path / "m.gguf", change=UNSUPPORTED[cause])
    with pytest.raises(SetupError, match=cause):
        load_model(settings_for(str(tmp_path / "m.gguf")))


def test_a_damaged_file_is_refused_with_the_cause(llama, tmp_path):
    write_gguf(llama, path := Path(tmp_path, "m.gguf"), "Q4_0")
    whole = path.read_bytes()
    for cause, content in {
        "no GGUF file": b"",
        "cut short": whole[:2000],
        "download it again": whole[:-100],
        "version 9": b"GGUF\x09" + whole[5:],
        "damaged": whole[:8] + b"\xff" * 16 + whole[24:],
    }.items():
        (path := tmp_path / f"{len(content)}-{len(cause)}.gguf").write_bytes(content)
        with pytest.raises(SetupError, match=cause):
            load_model(settings_for(str(path)))
