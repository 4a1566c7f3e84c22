import os
import subprocess
import sys
from pathlib import Path

import pytest

from blockq.worker.kernels import levels
from tests.kernels.conftest import SANITIZED
from tests.support.programs import require

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux", reason="preloads a library")
def test_kernels_stay_inside_their_memory(tmp_path):
    """Runs the kernels' other tests under AddressSanitizer, at this CPU's highest level."""
    compiler, level = require("gcc"), levels.supported_levels()[-1]
    source, library = Path(levels.__file__).parent / "c/kernels.c", tmp_path / "sanitized.so"
    flags = [*levels.compiler_flags(level), "-Og", "-g1", "-fsanitize=address", "-shared", "-fPIC"]
    subprocess.run([compiler, *flags, source, "-lm", "-o", library], check=True)
    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # it must find C++ exceptions as it starts
    ]
    environment = os.environ | {
        SANITIZED: f"{level}:{library}",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
    }
    names = ("matmul", "grouped", "attention", "forward", "head", "pauses", "encoder")
    tests = ["-k", "not torch_path", *(HERE / f"test_{name}.py" for name in names)]
    command = [sys.executable, "-m", "pytest", "-qsx", "-p", "no:cacheprovider", *tests]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[:5000]
    assert " passed" in run.stdout
