import os

import pytest
import torch

from blockq.settings.engine import EngineSettings
from blockq.worker.model import machine
from blockq.worker.model.kv import PAGE_SIZE
from blockq.worker.model.memory import MIB, divide_memory

VERSION_1 = {
    "membership": "4:memory:/pod/box\n1:cpu,cpuacct:/pod/box",
    "memory/pod/box/memory.limit_in_bytes": str(1000 * MIB),
    "memory/pod/box/memory.stat": f"total_rss {400 * MIB}\ntotal_cache {500 * MIB}",
    "cpu,cpuacct/pod/box/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/pod/cpu.cfs_quota_us": "300000",
    "cpu,cpuacct/pod/cpu.cfs_period_us": "100000",
}
VERSION_2 = {
    "membership": "0::/pod/box",
    "pod/box/memory.max": "max",
    "pod/memory.max": str(1000 * MIB),
    "pod/memory.stat": f"anon {400 * MIB}\nfile {500 * MIB}",
    "pod/box/cpu.max": "300000 100000",
    "pod/cpu.max": "max 100000",
}


@pytest.fixture
def system(tmp_path, monkeypatch):
    """A machine with 8 CPUs and 64 GiB free, and the given files."""

    def write(files):
        for name, text in (files | {"meminfo": f"MemAvailable: {64 << 20} kB"}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(9000, 9008)), raising=False)
    return write


def default_pages(context):
    return divide_memory(MIB, 0, context, EngineSettings(), torch.device("cpu"))[0]


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_container_limits_threads_and_the_default_kv_memory(files, system):
    system(files)
    assert machine.allowed_threads() == 3
    assert default_pages(8192) == 300


def test_a_large_machine_gives_kv_for_the_whole_context_and_no_more(system):
    system({})
    assert machine.allowed_threads() == 8
    assert 131072 <= default_pages(131072) * PAGE_SIZE < 132000
