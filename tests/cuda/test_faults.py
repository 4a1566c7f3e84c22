"""A GPU that torch cannot use, and one that a path breaks. Both are made up."""

import faulthandler
import multiprocessing
import os
import resource
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker import gpus
from blockq.worker.engine.factory import build_engine
from blockq.worker.engine.pooling.pipeline import PoolingPipeline
from blockq.worker.model.cuda import faults
from blockq.worker.model.cuda.device import choose_device
from blockq.worker.model.cuda.faults import BrokenGpu, blame, check_gpu, watch_gpu
from blockq.worker.model.fallback import attempt, no_fallback
from tests.engine import driving
from tests.support.tiny_models import tiny_model

SAMPLE = Path(__file__).parents[1] / "samples" / "cuda-fault-1.txt"
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update it"
ILLEGAL = "CUDA error: an illegal memory access was encountered"


def raising(message):
    def call(*_, **__):
        raise RuntimeError(message)

    return call


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Whose torch finds no GPU that it can use. `listing` is the script of its nvidia-smi."""

    def machine(cuda, listing="echo 0", visible=None, device_files=()):
        (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{listing}\n")
        program.chmod(0o755)
        for name in device_files:
            (tmp_path / name).touch()
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(gpus, "DEVICE_FILES", tmp_path)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", raising(OLD_DRIVER))

    return machine


@pytest.mark.parametrize(
    ("given", "device", "cause"),
    [
        ({"cuda": "13.0"}, "auto", r"too old \(found version 12040\), and torch .* for CUDA 13.0"),
        ({"cuda": "13.0", "listing": "exit 18", "device_files": ["nvidia0"]}, "auto", "too old"),
        ({"cuda": "13.0"}, "cuda", "too old"),
        ({"cuda": None}, "cuda:0", "built without CUDA"),
        ({"cuda": None, "visible": "0"}, "auto", "built without CUDA"),
    ],
)
def test_gpu_that_is_meant_and_cannot_be_used_stops_the_worker(machine, given, device, cause):
    machine(**given)
    with pytest.raises(SetupError, match=f"{cause}.*--device cpu$"):
        build_engine(EngineSettings(model="/never/read", device=device, engine="native"))


@pytest.mark.parametrize(
    ("given", "device", "warns"),
    [
        ({"cuda": "13.0"}, "cpu", False),
        ({"cuda": "13.0", "visible": ""}, "auto", False),
        ({"cuda": "13.0", "listing": "exit 9", "visible": "0"}, "auto", False),
        ({"cuda": None}, "auto", True),
    ],
)
def test_cpu_is_taken_where_no_gpu_is_meant(machine, caplog, given, device, warns):
    machine(**given)
    assert choose_device(EngineSettings(device=device)).type == "cpu"
    assert ("this machine has a GPU" in caplog.text) == warns


@pytest.fixture
def working(monkeypatch, tmp_path):
    """A GPU whose `fault` can be set, and the limits that torch is given."""
    gpu, ones = SimpleNamespace(fault=None, uuid="GPU-1", limits=[], at_exit=[]), torch.ones
    answers = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": lambda: None,
        "device_count": lambda: 1,
        "set_device": lambda _: None,
        "mem_get_info": lambda _: (0, 6000 << 20),
        "get_device_properties": lambda _: gpu,
        "set_per_process_memory_fraction": lambda share, _: gpu.limits.append(share),
        "synchronize": lambda _: gpu.fault and raising(f"{gpu.fault}\nFor debugging, pass")(),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(torch, "ones", lambda *size, device=None, **rest: ones(*size, **rest))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(faults, "_watch", None)
    monkeypatch.setattr(faults.atexit, "register", gpu.at_exit.append)
    quiet = SimpleNamespace(enable=lambda *_, **__: None, disable=lambda: None)  # pytest's stays
    monkeypatch.setattr(faults, "faulthandler", quiet)
    return gpu


def start(gpu, **settings):
    """As a new process. Gives the path that it takes."""
    gpu.fault = None
    if faults._watch and faults._watch.file:
        faults._watch.file.close()
    return watch_gpu(EngineSettings(**settings)).cuda_path


def break_it(gpu):
    gpu.fault = ILLEGAL
    with pytest.raises(BrokenGpu):
        check_gpu()


def test_gpu_for_which_torch_has_no_code_is_refused(working, monkeypatch):
    monkeypatch.setattr(torch, "ones", raising("CUDA error: no kernel image is available\nmore"))
    with pytest.raises(SetupError, match="no kernel image is available, and torch"):
        start(working)


def test_torch_keeps_to_the_share_less_what_cuda_takes(working):
    start(working)
    start(working, gpu_share=0.5)
    assert working.limits == [pytest.approx(0.4)]


def test_each_fault_moves_the_next_start_one_path_on(working, caplog):
    assert start(working) == "graphs"
    blame("graphs")
    break_it(working)
    assert start(working) == "kernels" and ILLEGAL in caplog.text
    break_it(working)
    assert start(working) == "torch"
    break_it(working)
    assert start(working) == start(working, cuda_path="kernels") == "torch"


def test_fault_in_a_check_ends_the_process_and_an_error_only_falls_back(working):
    start(working)
    assert attempt("a kernel", raising("out of resources")) is None
    assert start(working) == "graphs"
    working.fault = ILLEGAL
    with pytest.raises(BrokenGpu, match=r"encountered; the path after this one is .* torch$"):
        attempt("all kernels", lambda: attempt("a kernel", raising(ILLEGAL)))
    with pytest.raises(BrokenGpu), no_fallback("it cannot run", "no SetupError, which stops `up`"):
        raise RuntimeError(ILLEGAL)
    assert start(working) == "torch"


def test_fault_in_a_step_fails_no_request_and_is_remembered(models, request, monkeypatch):
    engine = driving.build(tiny_model("llama", models), "like-cuda")
    outcomes, gpu = driving.add(engine, {"prompt": "a"}), request.getfixturevalue("working")
    start(gpu)
    blame("graphs")
    gpu.fault = ILLEGAL
    monkeypatch.setattr(engine._runner, "forward", raising(ILLEGAL))
    with pytest.raises(BrokenGpu):
        driving.step(engine, outcomes)
    assert start(gpu) == "kernels"


def test_fault_in_an_embedder_fails_no_request_either(working):
    pipeline = object.__new__(PoolingPipeline)
    pipeline._runner = SimpleNamespace(run=raising("Triton Error [CUDA]: an illegal access"))
    start(working)
    working.fault = ILLEGAL
    with pytest.raises(BrokenGpu):
        pipeline.run([SimpleNamespace(text=None)], torch.get_num_threads())
    assert start(working) == "torch"


def test_fault_that_nothing_checked_is_found_as_the_process_ends(working):
    start(working)
    working.at_exit.pop()()
    assert start(working) == "graphs"
    working.fault = ILLEGAL
    working.at_exit.pop()()
    assert start(working) == "torch"


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("how", "then"), [(signal.SIGABRT, "torch"), (signal.SIGKILL, "graphs")])
def test_abort_counts_against_the_path_and_a_kill_does_not(working, how, then):
    def die():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faults.faulthandler = faulthandler
        faulthandler.disable()
        start(working)
        os.kill(os.getpid(), how)

    process = multiprocessing.get_context("fork").Process(target=die)
    process.start()
    process.join()
    assert process.exitcode == -how and start(working) == then


def test_fault_is_forgotten_after_a_day_and_by_another_set_up(working, tmp_path, monkeypatch):
    start(working)
    (file,) = tmp_path.glob("blockq/cuda-faults/*.kernels")
    file.write_text(SAMPLE.read_text())
    assert start(working) == "torch"
    assert start(working, model="another") == start(working, dtype="float16") == "graphs"
    with monkeypatch.context() as upgraded:
        upgraded.setattr(faults.metadata, "version", lambda _: "99")
        assert start(working) == "graphs"
    os.utime(file, (time.time() - 25 * 3600,) * 2)
    assert start(working) == "graphs"
    file.write_text(SAMPLE.read_text().replace("version 1", "version 2"))
    assert start(working) == "graphs"


def test_worker_runs_with_nowhere_to_remember(working, monkeypatch, caplog):
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null")
    assert start(working) == "graphs" and "would not be remembered" in caplog.text
    break_it(working)
