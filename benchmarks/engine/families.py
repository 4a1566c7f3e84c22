"""The speed of hybrids, mixtures of experts and Gemma, on random weights in real shapes."""

import copy
from pathlib import Path

from benchmarks.common import random_models
from benchmarks.common.figures import Figure
from benchmarks.common.harness import run_parts
from blockq.bench.peers import find_drivers
from blockq.bench.timing import time_queue
from blockq.bench.workloads import FREE_TEXT_SHAPES
from blockq.settings.bench import BenchSettings


def own_flags(parser):
    families = list(random_models.SHAPES)
    parser.add_argument("--families", nargs="+", choices=families, default=families)
    parser.add_argument("--shapes", nargs="+", default=FREE_TEXT_SHAPES, help="the workloads")
    parser.add_argument("--depth", type=float, default=1.0, help="a share of the layers")
    parser.add_argument("--models", type=Path, default="blockq-bench/models", help="kept here")
    parser.add_argument("--vllm-python", help="without it, the peer is transformers")


def dense(bench):
    for family, config in _configs(bench, random_models.SHAPES):
        own = _with_model(bench, config, family)
        twin = _with_model(bench, random_models.dense_twin(config), family, "-dense")
        with own.pipeline() as (_, client), twin.pipeline() as (_, twin_client):
            times = _compare(own, _timer(client), _timer(twin_client))
        yield Figure.mean_ratio(f"time of the {family} / a dense Llama", times)


def peer(bench):
    python = bench.arguments.vllm_python
    (driver,) = find_drivers(BenchSettings(peers="" if python else "padded", vllm_python=python))
    for family, config in _configs(bench, ("hybrid", "mixture")):
        own = _with_model(bench, config, family)
        with own.subject.peer(driver, own.subject.context) as other, own.pipeline() as (_, client):
            times = _compare(own, other.run, _timer(client))
        yield Figure.mean_ratio(f"the {family}: time of {driver.name} / blockq", times)


def _configs(bench, known):
    wanted, depth = bench.arguments.families, bench.arguments.depth
    return [(name, random_models.SHAPES[name](depth)) for name in wanted if name in known]


def _with_model(bench, config, family, variant=""):
    own = copy.copy(bench)
    folder = bench.arguments.models / f"{family}-{config.num_hidden_layers}{variant}"
    own.model = random_models.save(config, folder)
    return own


def _timer(client):
    return lambda rows: time_queue(client, rows)


def _compare(bench, *engines):
    """For each workload, the seconds of each engine."""

    def measurement(run, rows):
        return lambda: run(bench.cold(rows)).seconds

    workloads = {shape: bench.rows(shape) for shape in bench.arguments.shapes}
    return {
        shape: bench.in_turns(*(measurement(run, rows) for run in engines))
        for shape, rows in workloads.items()
    }


if __name__ == "__main__":
    run_parts(__doc__, dense, peer, own_flags=own_flags)
