"""What a model's files say of it, before and after it is loaded."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from blockq.protocol.errors import SetupError
from blockq.settings.engine import DEFAULT_MODEL, EngineSettings
from blockq.worker.engine import factory
from blockq.worker.engine.factory import build_engine, expected_model
from blockq.worker.model.load import load_model
from blockq.worker.model.source import identity
from tests.support.adapters import adapter
from tests.support.gguf_files import write_gguf
from tests.support.tiny_encoders import write_modules
from tests.support.tiny_models import tiny_model


@pytest.fixture
def model(models, tmp_path):
    return Path(shutil.copytree(tiny_model("llama", models), tmp_path / "model"))


def expected(model, **settings):
    return expected_model(EngineSettings(model=str(model), **settings))


def identities(model, **settings):
    return list(expected(model, **settings).identities.values())


def retrain(path):
    """One number changes, which no sample would find."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights = max(tensors.values(), key=torch.numel).view(-1)
    weights[len(weights) * 5 // 7] += 1
    path.unlink()
    save_file(tensors, path, {"format": "pt"})


def drop_template(model):
    (model / "chat_template.jinja").unlink()


def test_identity_follows_every_weight_and_the_template_but_not_the_place(model, tmp_path):
    seen = identities(model)
    moved = shutil.copytree(model, tmp_path / "moved")
    (moved / "README.md").write_text("A model.")
    assert identities(moved) == seen
    retrain(model / "model.safetensors")
    seen += identities(model)
    assert expected(model).chat is True
    drop_template(model)
    seen += identities(model)
    assert expected(model).chat is False
    (model / "chat_template.json").write_text('{"chat_template": "of its processor"}')
    assert len({*seen, *identities(model)}) == 4 and expected(model).chat is True


def test_adapter_has_the_identity_of_its_model_and_its_own(model, tmp_path):
    tuned = Path(adapter(str(model), tmp_path / "tuned"))

    def both():
        return [*identities(model, lora=f"legal={tuned}"), *identities(tuned)]

    first = both()
    retrain(tuned / "adapter_model.safetensors")
    second = both()
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, False]
    retrain(model / "model.safetensors")
    assert len({*second, *both()}) == 6


def test_identity_of_an_embedder_covers_its_modules(model):
    write_modules(model, {"pooling_mode": "mean"}, "Dense")
    (dense := model / "2_Dense").mkdir()
    save_file({"linear.weight": torch.ones(4, 4)}, dense / "model.safetensors")
    seen = identities(model)
    retrain(dense / "model.safetensors")
    seen += identities(model)
    write_modules(model, {"pooling_mode": "cls"}, "Dense")
    assert len({*seen, *identities(model)}) == 3


def test_gguf_file_tells_whether_it_chats(model, tmp_path):
    write_gguf(str(model), tmp_path / "chat.gguf")
    key = "tokenizer.chat_template"
    write_gguf(str(model), tmp_path / "base.gguf", change=lambda file: file.kv_data[0].pop(key))
    assert expected(tmp_path / "chat.gguf").chat is True
    assert expected(f"{tmp_path}:base").chat is False
    assert identities(f"{tmp_path}:base") == identities(tmp_path / "base.gguf")


def test_model_from_the_hub_is_its_copy_once_all_is_there(model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert expected("acme/chat") is None and expected("acme/chat:Q4_0") is None
    cache = tmp_path / "models--acme--chat"
    for part in ("refs", "blobs"):
        (cache / part).mkdir(parents=True)
    (cache / "refs/main").write_text("abc")
    weights = shutil.copytree(model, cache / "snapshots/abc") / "model.safetensors"
    blob = weights.rename(cache / "blobs" / hashlib.sha256(weights.read_bytes()).hexdigest())
    assert expected("acme/chat") is None
    weights.symlink_to(blob)
    assert identities("acme/chat") == identities(model)


def test_large_file_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(identity, "_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(identity, "_CLOCK_TICK_NS", -(10**12))
    (path := tmp_path / "weights").write_bytes(b"old")
    before, first = path.stat(), identity.file_digest(path)
    identity._remembered.cache_clear()  # as in another process
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert identity.file_digest(path) == first
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` does
    assert identity.file_digest(path) == hashlib.sha256(b"new").hexdigest()


def test_worker_offers_what_was_expected_without_torch(model, tmp_path):
    drop_template(model)
    given = {"model": str(model), "lora": f"a={adapter(str(model), tmp_path / 'a')}", "alias": "b"}
    with closing(build_engine(EngineSettings(**given, device="cpu"))) as engine:
        assert replace(engine.info.offer, kinds=(), precision="") == expected(**given)
        assert engine.info.offer.precision == engine.info.dtype
    program = (
        "import json, sys; from blockq.worker.engine.factory import *;"
        f"print(json.dumps(expected_model(EngineSettings(**{given})).identities));"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program])
    assert json.loads(printed) == engine.info.identities


def test_model_that_is_saved_again_while_it_loads_is_refused(model, monkeypatch):
    def load(*_):
        retrain(model / "model.safetensors")
        return echo

    echo = build_engine(EngineSettings(model="blockq:echo"))
    monkeypatch.setattr(factory, "_choose_engine", load)
    with pytest.raises(SetupError, match="changed as it loaded"):
        build_engine(EngineSettings(model=str(model)))


def test_workers_are_admitted_to_the_queues_of_earlier_releases():
    """The values are those that their workers put into `meta`."""
    assert load_model(EngineSettings(model=DEFAULT_MODEL)).identity == "llama-9b3614d6cac9c514"
    embedder = EngineSettings(model="sentence-transformers/all-MiniLM-L6-v2")
    with closing(build_engine(embedder)) as engine:
        assert engine.info.identity == "bert-ac4c7e5ac188d6b6-c9716193"
