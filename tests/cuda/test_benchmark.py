"""The script that users run on their GPU, at a size that the interpreter can run."""

import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.common.figures import Figure, Report
from benchmarks.gpu import command, host
from benchmarks.gpu import device as benchmark

# The shape `tiny` has one layer, 32 wide, with two heads of 16, one head of KV and an MLP of 64.
LAYER_WEIGHTS = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64
HEAD_WEIGHTS = 300 * 32
TOKEN_KV = 2 * 16
READ_RATE, FLOP_RATE = 1e3, 1e5


@pytest.fixture
def run(device, tmp_path, monkeypatch):
    """Runs a script, and returns whether it failed, its setup, and its figures by name."""

    def here(parts, measure, report, *_):
        """A process of its own would import everything again."""
        for figure in filter(None, measure(parts)):
            report.add(figure)

    def run(script, flags):
        monkeypatch.setattr(command, "run_parts", here)
        monkeypatch.setattr(sys, "argv", ["script", *flags.split(), "--out", str(tmp_path)])
        with pytest.raises(SystemExit) as ended:
            script.main()
        (path,) = tmp_path.iterdir()
        report = json.loads(path.read_text())
        figures = {each["what"]: each for each in report["figures"]}
        return ended.value.code, report["setup"], figures

    return run


def test_trial_passes_its_checks_and_sets_each_time_against_the_least_work(
    run, device, monkeypatch
):
    """By this clock, whatever is timed takes a second."""
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(benchmark, "peak_rates", lambda *_: (READ_RATE, FLOP_RATE))
    flags = "--shapes tiny --parts attention check decode backlog --backlogs docqa --requests 2"
    failed, setup, figures = run(command, f"{flags} --ways greedy sampled schema")
    assert not failed
    assert ("Triton's interpreter" in setup) == (device.type == "cpu")
    assert figures.pop("attention mismatches")["value"] == 0
    assert figures.pop("fall-backs at start-up")["value"] == 0
    assert figures.pop("seconds from loaded weights to the first answer")["value"] == 2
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
    failed, _, figures = run(command, "--shapes tiny --parts attention")
    assert failed
    assert figures["attention mismatches"]["value"] == 4  # two dtypes, with and without a window


def misbehave(parts):
    for _, name in parts:
        yield Figure(f"first of {name}", 1, "")
        if name == "raises":
            raise RuntimeError("an illegal\nmemory access")
        if name == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "hangs":
            signal.pause()
        yield None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_part_that_breaks_off_costs_only_itself_and_all_figures_are_kept(tmp_path):
    def run(names, seconds, part_seconds, measure=misbehave):
        parts, path = [("m", name) for name in names.split()], tmp_path / "gpu.json"
        left = command.run_parts(parts, measure, Report(path, ""), seconds, part_seconds, "fork")
        figures = json.loads(path.read_text())["figures"]
        return left, {each["what"]: each["basis"] for each in figures}

    left, figures = run("raises dies works", 60, 60)
    assert not left and figures == {
        "m: first of raises": "",
        "m: the part `raises` broke off": "RuntimeError: an illegal memory access",
        "m: first of dies": "",
        "m: the part `dies` broke off": "its process ended with status -9",
        "m: first of works": "",
    }
    assert run("hangs works", 0.3, 60)[0] == [("m", "hangs"), ("m", "works")]
    left, later = run("hangs", 60, 0.3)
    assert not left and later["m: the part `hangs` broke off"] == "it took over 0.3 s"
    assert figures.items() < later.items()
    assert "m: the part `dies` broke off" not in run("dies", 60, 60, lambda _: [None])[1]


def test_backlog_over_a_stub_overlaps_its_graphs(run):
    failed, _, figures = run(host, "--parts overlap --backlogs docqa --sequences 16 --requests 36")
    assert not failed
    assert 0.95 <= figures["overlapped graphs: docqa"]["value"] < 1


def test_benchmarks_need_none_of_the_libraries_of_the_queue():
    absent = "import sys; sys.modules.update(redis=None, rq=None, ijson=None, chardet=None)"
    program = f"{absent}; import benchmarks.gpu.command, benchmarks.gpu.host"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)
