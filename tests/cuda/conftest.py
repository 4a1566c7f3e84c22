"""These tests run on a GPU where there is one, and under Triton's interpreter elsewhere.

With `--confcutdir tests/cuda` they need nothing of tests/conftest.py, and so no Redis.
"""

import os
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]  # Triton has no other build

if not shutil.which("nvidia-smi"):  # before Triton is first imported
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def speed_up_interpreter():
    """Half of its time goes into patching `triton.language` anew for every call in a kernel, and
    into sums for checks of overflow, which it makes only when it debugs."""
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


@pytest.fixture(scope="session")
def device():
    if os.environ.get("TRITON_INTERPRET") == "1":
        speed_up_interpreter()
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU; set TRITON_INTERPRET=1")
    return torch.device("cuda", 0)
