import os
from functools import partial

import pytest
import torch

from blockq.worker.kernels import cpu, memory
from blockq.worker.kernels.cpu import Kernels, load_level
from blockq.worker.kernels.levels import LEVELS, supported_levels
from blockq.worker.model import runner
from blockq.worker.model.cpu import fused, kv
from tests.support.programs import require

# test_sanitizer.py runs these tests again, on a build of its own.
SANITIZED = "BLOCKQ_TEST_SANITIZED_KERNELS"


@pytest.fixture(scope="session", params=LEVELS)
def kernels(request):
    level = request.param
    if level not in supported_levels():
        pytest.skip(f"this CPU lacks {level}")
    if sanitized := os.environ.get(SANITIZED):
        built_for, _, path = sanitized.partition(":")
        if level != built_for:
            pytest.skip("another level is sanitized")
        return Kernels(level, path)
    require("cc")
    built = load_level(level)
    assert built, "the kernels are not built; install the project again"
    return built


@pytest.fixture(autouse=True)
def guarded_memory(monkeypatch):
    """The sanitizer guards the heap, but not the mappings that the kernels usually work in."""
    if os.environ.get(SANITIZED):
        monkeypatch.setattr(memory, "_SLAB", 0)
        for module in (memory, cpu, kv, fused, runner):
            monkeypatch.setattr(module, "allocate", partial(torch.zeros, dtype=torch.uint8))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
