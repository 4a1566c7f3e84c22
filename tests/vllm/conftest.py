import json
import os

import pytest

from blockq.settings.engine import EngineSettings
from blockq.settings.queue import WorkerSettings
from blockq.worker.engine.factory import build_engine
from tests.cli.conftest import command, own_surroundings, start
from tests.support.vllm_stand_in import StandIn
from tests.upstream.conftest import short_delays

__all__ = ["command", "own_surroundings", "short_delays", "start"]


@pytest.fixture
def vllm(tmp_path):
    return StandIn(tmp_path / "bin")


@pytest.fixture
def gpus(vllm, monkeypatch):
    """Puts the stand-in on PATH, with a driver that lists so many GPUs."""

    def gpus(count, mib=24_000):
        driver = vllm.folder / "nvidia-smi"
        indexes = "\n".join(["WARNING: infoROM is corrupted at gpu 0", *map(str, range(count))])
        driver.write_text(
            f'#!/bin/sh\ncase "$1" in *index) echo "{indexes}";; *) echo {mib};; esac\n'
        )
        driver.chmod(0o755)
        monkeypatch.setenv("PATH", f"{vllm.folder}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return gpus


@pytest.fixture
def model(tmp_path):
    """Makes a model's folder, from the contents of its files."""

    def model(name="writer", **files):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "model.safetensors").write_text(name)
        for file, content in ({"config": {"architectures": ["LlamaForCausalLM"]}} | files).items():
            (folder / f"{file}.json").write_text(json.dumps(content))
        return str(folder)

    return model


@pytest.fixture
def build(vllm, model):
    engines = []

    def build(stall_seconds=300, **given):
        given = {"engine": "vllm", "engine_path": str(vllm.program)} | given
        settings = EngineSettings(model=given.pop("model", None) or model(), **given)
        engines.append(build_engine(settings, WorkerSettings(stall_seconds=stall_seconds)))
        return engines[-1]

    yield build
    for engine in engines:
        engine.close()
