import json

import pytest
from transformers import LlamaConfig, MixtralConfig

from blockq.bench.compare import speedups, warn_if_crowded
from blockq.bench.limit import ModelSize, Peaks
from blockq.bench.timing import Run, Timing
from blockq.bench.workloads import BenchRequest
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
    assert "the peers time plain greedy generation" in capfd.readouterr().err
    assert main(["bench", str(path), *flags.split()]) == 0

    report = json.loads((tmp_path / "bench.json").read_text())
    engines = report["workloads"][path.stem]["engines"]
    assert {name: engine["output_tokens"] for name, engine in engines.items()} == {
        "blockq": 15,
        "padded": 15,
    }
    ratio = engines["padded"]["seconds"] / engines["blockq"]["seconds"]
    assert report["speedups"]["padded"]["geometric_mean"] == pytest.approx(ratio)
    assert "geometric mean" in capfd.readouterr().out
    for plot in ("throughput.png", "latency.png"):
        assert (tmp_path / plot).read_bytes().startswith(b"\x89PNG")


def test_fastest_peer_is_chosen_for_each_workload():
    def workload(**seconds):
        return {"engines": {name: {"seconds": value} for name, value in seconds.items()}}

    found = speedups({"x": workload(blockq=1, a=2, b=3), "y": workload(blockq=2, a=20, b=16)})
    assert found["fastest peer"]["workloads"] == {"x": 2, "y": 8}
    assert found["fastest peer"]["geometric_mean"] == pytest.approx(4)


def test_peers_that_hold_most_of_the_memory_get_a_warning(caplog):
    warn_if_crowded(24_000_000_000, 16_000_000_000)
    assert not caplog.text
    warn_if_crowded(24_000_000_000, 4_000_000_000)
    assert "the peers leave 4.0 of 24.0 GB free" in caplog.text


def test_model_size_counts_the_matrices_of_dense_models_only():
    shape = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 10}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    layer = 2 * 8 * 8 + 2 * 8 * 4 + 3 * 8 * 16
    size = ModelSize.of(LlamaConfig(**shape, tie_word_embeddings=True))
    assert size == ModelSize(layers=2, layer_weights=2 * layer, head_weights=80, attention_width=8)
    assert ModelSize.of(MixtralConfig(**shape)) is None


def test_limit_is_the_slower_of_arithmetic_and_reading():
    size = ModelSize(layers=2, layer_weights=100, head_weights=10, attention_width=0)
    run = Run([BenchRequest([1, 2, 3, 4, 5], 3)] * 2, [Timing(0, 0, 3)] * 2, seconds=1)
    shared_prompt, sampled = 4 * 100, 2 * 3 * (200 + 20)
    assert size.limit_seconds(run, Peaks(flops=1, bytes=1e9)) == shared_prompt + sampled
    assert size.limit_seconds(run, Peaks(flops=1e9, bytes=1)) == 3 * 220


@pytest.mark.parametrize(("tokens", "readings"), [(1, 1), (24, 1), (25, 2)])
def test_the_limit_lets_speculated_tokens_share_a_reading_of_the_weights(tokens, readings):
    size = ModelSize(layers=2, layer_weights=100, head_weights=10, attention_width=0)
    run = Run([BenchRequest([1, 2], tokens)], [Timing(0, 0, tokens)], seconds=1)
    assert size.limit_seconds(run, Peaks(flops=1e9, bytes=1), speculating=True) == readings * 220
