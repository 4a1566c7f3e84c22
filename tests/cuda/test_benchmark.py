"""The script that users run on their GPU, at a size that the interpreter can run."""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.gpu import device as benchmark
from benchmarks.gpu import host

# The shape `tiny` has one layer, 32 wide, with two heads of 16, one head of KV and an MLP of 64.
LAYER_WEIGHTS = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64
HEAD_WEIGHTS = 300 * 32
TOKEN_KV = 2 * 16
READ_RATE, FLOP_RATE = 1e3, 1e5


@pytest.fixture
def run(device, tmp_path, monkeypatch):
    """Runs a script, and returns whether it failed, its setup, and its figures by name."""

    def run(script, flags):
        monkeypatch.setattr(sys, "argv", ["script", *flags.split(), "--out", str(tmp_path)])
        with pytest.raises(SystemExit) as ended:
            script.main()
        (path,) = tmp_path.iterdir()
        report = json.loads(path.read_text())
        figures = {each["what"].removeprefix("tiny: "): each for each in report["figures"]}
        return ended.value.code, report["setup"], figures

    return run


def test_trial_passes_its_checks_and_sets_each_time_against_the_least_work(
    run, device, monkeypatch
):
    """By this clock, whatever is timed takes a second."""
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(benchmark, "peak_rates", lambda *_: (READ_RATE, FLOP_RATE))
    flags = "--shapes tiny --parts check decode backlog --backlogs docqa --requests 2"
    failed, setup, figures = run(benchmark, flags)
    assert not failed
    assert ("Triton's interpreter" in setup) == (device.type == "cpu")
    assert figures.pop("attention mismatches")["value"] == 0
    assert figures.pop("fall-backs at start-up")["value"] == 0
    assert figures.pop("worst greedy token, below the plain best")["value"] <= 0.5

    itemsize = 4 if device.type == "cpu" else 2
    # With 4 tokens in and 4 out, a sequence holds 6 on average.
    limits = {}
    for batch in (1, 2):
        values = LAYER_WEIGHTS + HEAD_WEIGHTS + batch * 6 * TOKEN_KV
        limits[f"decode at batch {batch}, over one read"] = values * itemsize / READ_RATE
    # Two requests of 3 tokens in and 2 out. The only layer is the last, so just the two positions
    # that sample count: they attend to 3 and 4 tokens. The second is a decode, and reads those 4.
    flops = 2 * (2 * 2 * (LAYER_WEIGHTS + HEAD_WEIGHTS) + 4 * 32 * (3 + 4))
    backlog = flops / FLOP_RATE + 2 * 4 * TOKEN_KV * itemsize / READ_RATE
    for way in ("greedy", "sampled", "schema"):
        limits[f"docqa, {way}: time over its limit"] = backlog
    assert {what: 1 / each["value"] for what, each in figures.items()} == pytest.approx(limits)


def test_kernel_that_differs_from_the_reference_fails_the_trial(run, monkeypatch):
    def differ(*_):
        raise benchmark.CannotPack("it differs")

    monkeypatch.setattr(benchmark, "check_attention", differ)
    monkeypatch.setattr(benchmark.ShapeBench, "check", lambda bench: [bench.check_kernels()])
    failed, _, figures = run(benchmark, "--shapes tiny --parts check")
    assert failed
    assert figures["attention mismatches"]["value"] == 4  # two dtypes, with and without a window


def test_backlog_over_a_stub_overlaps_its_graphs(run):
    failed, _, figures = run(host, "--parts overlap --backlogs docqa --sequences 16 --requests 36")
    assert not failed
    assert 0.95 <= figures["overlapped graphs: docqa"]["value"] < 1


def test_benchmarks_need_none_of_the_libraries_of_the_queue():
    absent = "import sys; sys.modules.update(redis=None, rq=None, ijson=None, chardet=None)"
    command = [sys.executable, "-c", f"{absent}; import benchmarks.gpu.device, benchmarks.gpu.host"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
