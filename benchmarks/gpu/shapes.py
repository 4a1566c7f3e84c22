"""The models that the command can check, and the process that goes through its parts."""

import logging
import os
import tempfile
from contextlib import closing
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel

from benchmarks.common import random_models
from benchmarks.common.figures import Figure
from benchmarks.gpu.device import ShapeBench
from benchmarks.gpu.workloads import SHAPES, config_of
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.pooling.engine import build_pooling_engine
from blockq.worker.model.cuda.device import choose_device
from blockq.worker.model.load import load_model

PARTS = ("check", "attention", "graphs", "decode", "backlog", "vllm")
NAMES = (*SHAPES, *(f"{name}-fp8" for name in SHAPES), *random_models.SHAPES, "embedder")


class SavedBench(ShapeBench):
    """A few layers of a family, which a worker's loader reads from files."""

    @cached_property
    def loaded(self):
        self._folder = tempfile.TemporaryDirectory()
        model = random_models.save(self.config, Path(self._folder.name))
        return load_model(EngineSettings(model=model, device=str(self.device)))


class EmbedderBench:
    def __init__(self, device):
        self._device = device

    def check(self):
        """Its start compares each path with transformers."""
        config = AutoConfig.for_model("bert", num_hidden_layers=2, vocab_size=1024)
        with tempfile.TemporaryDirectory() as folder:
            AutoModel.from_config(config).save_pretrained(folder)
            random_models.made_up_tokenizer(config.vocab_size).save_pretrained(folder)
            settings = EngineSettings(model=folder, device=str(self._device))
            with closing(build_pooling_engine(settings)) as engine:
                missing = int("triton" not in engine.info.path)
        yield Figure("fall-backs at start-up", missing, engine.info.path, failed=missing > 0)

    def release(self):
        """It keeps nothing."""


def parts_of(shape):
    """The limits of the timed parts are those of a dense language model."""
    return PARTS if shape.removesuffix("-fp8") in SHAPES else ("check",)


def bench_of(shape, device, given):
    if shape == "embedder":
        return EmbedderBench(device)
    if shape in random_models.SHAPES:
        return SavedBench(random_models.SHAPES[shape](depth=0.1), device, given)
    dense = shape.removesuffix("-fp8")
    return ShapeBench(config_of(dense), device, given, fp8=dense != shape)


def _device():
    """Raises SetupError."""
    trial = os.environ.get("TRITON_INTERPRET") == "1"
    return choose_device(EngineSettings(device="cpu" if trial else "cuda"))


def describe_machine():
    on_gpu = _device().type == "cuda"
    name = torch.cuda.get_device_name() if on_gpu else "Triton's interpreter"
    packages = (f"{each} {version(each)}" for each in ("torch", "triton", "transformers"))
    return ", ".join([name, *packages])


def measure(given, parts):
    """The figures of each part, and then None. Parts of one shape in a row share its engine."""
    logging.basicConfig(level=logging.WARNING)
    device, bench, built = _device(), None, None
    for shape, name in parts:
        if shape != built:
            if bench:
                bench.release()
            bench, built = bench_of(shape, device, given), shape
        yield from getattr(bench, name)()
        yield None
