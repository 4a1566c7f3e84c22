"""The parts of one GPU that several models get."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from blockq.settings.engine import EngineSettings
from blockq.supervisor import plan, shares
from blockq.worker.model.source import size

GIB = 1 << 30
MEMORY = 22.5 * GIB  # of a card that is sold as 24 GB


@pytest.fixture
def divide(monkeypatch):
    monkeypatch.setattr(shares, "gpu_memory", lambda: MEMORY)

    def divide(*models):
        parts = shares.memory_shares([EngineSettings(model=str(model)) for model in models])
        assert sum(parts) == pytest.approx(1)
        return [part * MEMORY / GIB for part in parts]

    return divide


def model(folder, files, **config):
    """Its files are sparse."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    for name, gib in files.items():
        with (folder / name).open("wb") as file:
            file.truncate(int(gib * GIB))
    return folder


@pytest.mark.parametrize(
    ("stored", "gib"), [("float32", 0.12), ("float32", 2.2), ("bfloat16", 1.1)]
)
def test_8b_and_an_embedder_both_have_room_on_24_gb(divide, tmp_path, stored, gib):
    large = model(tmp_path / "8b", {"model-1-of-2.safetensors": 8, "model-2-of-2.safetensors": 7})
    files = {"model.safetensors": gib, "pytorch_model.bin": gib}
    writer, embedder = divide(large, model(tmp_path / "embedder", files, torch_dtype=stored))
    assert writer > 15 + 4.5
    assert embedder > min(gib, 1.1) + 1.4


def test_adapter_has_the_size_of_its_model(tmp_path):
    base = model(tmp_path / "base", {"model.safetensors": 2, "consolidated.safetensors": 2})
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": str(base)})
    )
    assert size.weight_bytes(str(tmp_path), "auto") == 2 * GIB


def test_model_that_is_not_downloaded_is_measured_on_the_hub(monkeypatch):
    monkeypatch.setattr(size, "list_repo_files", lambda _: ["config.json", "model.safetensors"])
    monkeypatch.setattr(size, "get_hf_file_metadata", lambda _: SimpleNamespace(size=1000))
    monkeypatch.setattr(size.ModelFiles, "read", lambda *_: {"dtype": "bfloat16"})
    assert size.weight_bytes("somebody/model", "float32") == 2000


def test_parts_are_equal_if_a_size_is_unknown(divide, tmp_path, caplog):
    known = model(tmp_path / "known", {"model.safetensors": 9})
    assert divide(known, model(tmp_path / "empty", {})) == [11.25, 11.25]
    assert "has no weights" in caplog.text


def test_demo_takes_one_gpu_of_many(monkeypatch):
    makefile = (Path(__file__).parents[2] / "Makefile").read_text()
    (workers,) = re.findall(r"^demo:.*\n\t.* --workers (\d+)", makefile, re.M)
    monkeypatch.setattr(plan, "_visible_gpus", lambda: ["0", "1", "2"])
    environments = plan.Plan.of(workers=workers, engine="native").worker_environments()
    assert [each["CUDA_VISIBLE_DEVICES"] for each in environments] == ["0"]
