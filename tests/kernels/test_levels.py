import os
import shutil
import subprocess
import sys
from ctypes import c_int
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from blockq.protocol.errors import SetupError
from blockq.worker.kernels import cpu, peak
from tests.support.programs import require

ROOT = Path(__file__).parents[2]


def test_the_variable_chooses_the_level(kernels, monkeypatch):
    monkeypatch.setenv("BLOCKQ_CPU_LEVEL", kernels.level)
    assert cpu.best_kernels(torch.bfloat16).level == kernels.level
    assert cpu.best_kernels(torch.float32).operand == torch.float32


@pytest.mark.parametrize(("wish", "problem"), [("sse9", "unknown"), ("avx2", "more than this CPU")])
def test_a_level_that_cannot_run_is_refused(wish, problem, monkeypatch):
    monkeypatch.setattr(cpu, "supported_levels", lambda: ("portable",))
    monkeypatch.setenv("BLOCKQ_CPU_LEVEL", wish)
    with pytest.raises(SetupError, match=problem):
        cpu.best_kernels(torch.float32)


def test_the_install_goes_on_without_a_compiler(tmp_path):
    pytest.importorskip("setuptools", "77")
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("blockq", "worker", "producer", "aggregator"):
        ignore = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=ignore)
    environment = os.environ | {"CC": str(tmp_path / "no-compiler")}
    command = [sys.executable, "setup.py", "-q", "build"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert list(tmp_path.glob("build/lib*/blockq/worker/kernels/cpu.py"))
    assert not list(tmp_path.rglob("*.so"))


def test_peak_rates_are_measured_only_with_kernels(monkeypatch):
    require("cc")
    monkeypatch.setattr(peak, "_TRIES", 1)
    monkeypatch.setattr(peak, "_READ_BYTES", 1 << 20)
    assert peak.arithmetic_rate("float32", 1) > 0
    assert peak.read_rate(1) > 0
    monkeypatch.setenv("BLOCKQ_CPU_LEVEL", "none")
    assert peak.arithmetic_rate("float32", 1) is peak.read_rate(1) is None


@pytest.mark.parametrize(("cost", "chosen"), [(1, "avx512_bf16"), (4, "avx512_vnni")])
def test_bfloat16_is_chosen_only_where_it_is_not_slower(cost, chosen, monkeypatch):
    clock = [0]

    class Timed:
        def __init__(self, level):
            self.level = level

        def run(self, *arguments, threads):
            clock[0] += cost if self.level == cpu.BF16_LEVEL else 2

    monkeypatch.delenv("BLOCKQ_CPU_LEVEL", raising=False)
    monkeypatch.setattr(cpu, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(cpu, "supported_levels", lambda: tuple(cpu.LEVELS))
    monkeypatch.setattr(cpu, "load_level", Timed)
    monkeypatch.setattr(cpu, "_bf16_is_slow", cpu._bf16_is_slow.__wrapped__)
    assert cpu.best_kernels(torch.bfloat16).level == chosen
    monkeypatch.setenv("BLOCKQ_CPU_LEVEL", cpu.BF16_LEVEL)
    assert cpu.best_kernels(torch.bfloat16).level == cpu.BF16_LEVEL


@pytest.mark.parametrize(("cost", "keeps"), [(1, True), (3, False)])
def test_widened_panels_are_kept_only_where_that_is_faster(cost, keeps, monkeypatch):
    monkeypatch.setattr(cpu, "_time_product", lambda own: cost if own.keeps_widened.value else 2)
    kernels = SimpleNamespace(keeps_widened=c_int(not keeps))
    cpu._choose_widening(kernels)
    assert kernels.keeps_widened.value == keeps
