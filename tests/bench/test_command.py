import json

import pytest

from blockq.bench.compare import speedups, warn_if_crowded
from blockq.cli import main
from tests.support.programs import require
from tests.support.tiny_models import tiny_model


def test_bench_times_blockq_and_a_peer_on_the_same_tokens(tmp_path, capfd):
    require("redis-server")
    path = tmp_path / "chat$_$.csv"
    path.write_text("name,max_tokens\n" + "Ada,5\n" * 4)
    model = tiny_model("llama", tmp_path)
    flags = f"--model {model} --threads 1 --rate 50 --peers padded --report-dir {tmp_path}"
    flags += " --template Hi,{name} --fields max_tokens --ignore-eos --limit 3"

    assert main(["bench", str(path), *flags.split(), "--labels", "a,b"]) == 2
    assert "no peer has a means for these workloads" in capfd.readouterr().err
    assert main(["bench", str(path), "label", "--requests", "3", *flags.split()]) == 0

    report = json.loads((tmp_path / "bench.json").read_text())
    engines = report["workloads"][path.stem]["engines"]
    assert {name: engine["output_tokens"] for name, engine in engines.items()} == {
        "blockq": 15,
        "padded": 15,
    }
    labelled = report["workloads"]["label"]
    assert list(labelled["engines"]) == ["blockq"]  # the peer has no means for labels
    assert 0 < labelled["limit_seconds"] < labelled["engines"]["blockq"]["seconds"]
    ratio = engines["padded"]["seconds"] / engines["blockq"]["seconds"]
    assert report["speedups"]["padded"]["geometric_mean"] == pytest.approx(ratio)
    assert "geometric mean" in capfd.readouterr().out
    for plot in ("throughput.png", "latency.png"):
        assert (tmp_path / plot).read_bytes().startswith(b"\x89PNG")


def test_fastest_peer_is_chosen_for_each_workload():
    def workload(**seconds):
        return {"engines": {name: {"seconds": value} for name, value in seconds.items()}}

    x, y = workload(blockq=1, a=2, b=3), workload(blockq=2, a=20, b=16)
    found = speedups({"x": x, "y": y, "z": workload(blockq=1, b=4)})
    assert found["fastest peer"]["workloads"] == {"x": 2, "y": 8, "z": 4}
    assert found["fastest peer"]["geometric_mean"] == pytest.approx(4)


def test_peers_that_hold_most_of_the_memory_get_a_warning(caplog):
    warn_if_crowded(24_000_000_000, 16_000_000_000)
    assert not caplog.text
    warn_if_crowded(24_000_000_000, 4_000_000_000)
    assert "the peers leave 4.0 of 24.0 GB free" in caplog.text
