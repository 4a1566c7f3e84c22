import json
import logging
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from blockq.protocol.errors import SetupError
from blockq.settings.engine import DEFAULT_MODEL, EngineSettings
from blockq.worker.model.load import load_model
from blockq.worker.model.paths import build_runner
from blockq.worker.model.source import checkpoint
from tests.support.tiny_models import tiny_model


def load(model, **changes):
    return load_model(EngineSettings(**{"model": str(model), "device": "cpu"} | changes))


def rewrite(folder, change):
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    path.unlink()
    save_file(tensors, path, {"format": "pt"})


def test_identity_follows_the_weights_not_the_place_or_the_dtype(tmp_path):
    model = tiny_model("llama", tmp_path / "a")
    identity = load(model, dtype="float32").identity
    assert load(shutil.copytree(model, tmp_path / "b"), dtype="bfloat16").identity == identity
    assert load(tiny_model("llama", tmp_path / "c", seed=1)).identity != identity


def test_the_digest_covers_every_weight(tmp_path):
    model = tiny_model("llama", tmp_path)
    before = load(model).weights_digest()
    assert load(model).weights_digest() == before
    rewrite(model, lambda tensors: tensors["lm_head.weight"][100, 3].add_(1))
    assert load(model).weights_digest() != before


def test_a_wrong_dtype_in_the_config_costs_no_precision(tmp_path):
    path = Path(tiny_model("llama", tmp_path), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "bfloat16"}))
    assert load(path.parent).stored.dtype == torch.float32


def test_the_start_that_downloads_a_model_gives_it_its_lasting_identity(tmp_path, monkeypatch):
    folder = Path(tiny_model("llama", tmp_path))
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "bfloat16"}))
    on_the_hub = (folder / "model.safetensors").rename(tmp_path / "hub")
    from_pretrained = AutoModelForCausalLM.from_pretrained

    def download_and_load(*arguments, **options):
        if on_the_hub.exists():
            on_the_hub.rename(folder / "model.safetensors")
        return from_pretrained(*arguments, **options)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", download_and_load)
    first, second = load(folder), load(folder)
    assert first.identity == second.identity
    assert first.stored.dtype == torch.float32


def test_text_is_split_as_the_tokenizer_s_file_says():
    loaded, text = load(DEFAULT_MODEL), "Steps:\n\n1. Add  22"
    own = Tokenizer.from_file(str(loaded.folder / "tokenizer.json"))
    assert loaded.tokenizer.encode(text) == own.encode(text).ids


def test_auto_is_float32_on_a_cpu_without_bfloat16(models, monkeypatch):
    monkeypatch.setenv("BLOCKQ_CPU_LEVEL", "portable")
    assert load(tiny_model("llama", models, dtype=torch.float32)).dtype == torch.float32


def test_loading_prints_nothing(models, capfd):
    model = tiny_model("llama", models)
    capfd.readouterr()
    assert load(model, dtype="bfloat16").module.dtype == torch.bfloat16
    assert capfd.readouterr() == ("", "")


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGE = {
    "weight lm_head.weight has another shape": partial(configure, vocab_size=300),
    "a new_kind model, .* upgrade transformers": partial(configure, model_type="new_kind"),
    "code that ships with it, .* --upstream": partial(configure, model_type="own", auto_map={}),
    "names no model_type": partial(configure, model_type=None),
    "a vit model .* choose a language model": partial(configure, model_type="vit"),
    "a speech_to_text model .* does not answer text": partial(
        configure, model_type="speech_to_text"
    ),
    "does not exist": shutil.rmtree,
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "header": lambda folder: (folder / "model.safetensors").write_bytes(b"cut"),
    "tokenizer": lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    "lacks 1 weights": lambda folder: rewrite(folder, lambda all: all.pop("model.norm.weight")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_folder_is_refused_with_the_cause(cause, tmp_path_factory, monkeypatch, caplog):
    folder = Path(tiny_model("llama", tmp_path_factory.mktemp("model")))
    DAMAGE[cause](folder)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with pytest.raises(SetupError, match=cause) as caught:
        load(folder)
    assert "\n" not in str(caught.value)
    assert not caplog.records


@pytest.mark.parametrize("device", ["tpu", "cuda:x", "cuda:99"])
def test_a_device_that_is_not_there_is_refused(device, models):
    with pytest.raises(SetupError, match=device):
        load(tiny_model("llama", models), device=device)


def test_releasing_a_tensor_never_changes_it(tmp_path):
    save_file({"a": torch.ones(1 << 16)}, tmp_path / "a.safetensors")
    mapped = load_file(tmp_path / "a.safetensors")["a"]
    foreign = torch.frombuffer(bytearray(b"\1" * (1 << 18)), dtype=torch.uint8)
    for tensor in (mapped, foreign, torch.ones(1 << 16)):
        checkpoint.release(tensor)
        assert (tensor == 1).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_checkpoint_is_not_resident_beside_the_packed_weights():
    def resident_kib():
        total, counts = 0, False
        for fields in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
            if not fields[0].endswith(":"):
                start, end = (int(part, 16) for part in fields[0].split("-"))
                counts = start <= weight.data_ptr() < end
            elif counts and fields[0] == "Rss:":
                total += int(fields[1])
        return total

    settings = EngineSettings(model=DEFAULT_MODEL, device="cpu")
    loaded = load_model(settings)
    weight = loaded.stored.lm_head.weight  # keeps the file mapped
    assert build_runner(loaded, settings)
    assert resident_kib() < 100 << 10  # of 260 MiB
