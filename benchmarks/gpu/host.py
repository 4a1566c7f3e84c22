"""The host's side of the CUDA path, over a model that computes nothing. Needs no GPU.

The engine, the scheduler and the CUDA runner are the real ones, with an H100's limits. It counts
the steps that replay a graph and are overlapped, and times the host's work for a step.
"""

import argparse
import gc
import itertools
import statistics
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from benchmarks.common.driving import drain, step
from benchmarks.common.figures import Figure, Report
from benchmarks.gpu.workloads import (
    BACKLOGS,
    CONTEXT,
    WAYS,
    as_loaded,
    backlog,
    config_of,
    prepared,
)
from blockq.bench.workloads import Seeded
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.local import startup
from blockq.worker.engine.sampling.on_device import KernelSampler
from blockq.worker.kernels.cuda.attention import PagedAttention
from blockq.worker.model.cuda.graphs import Graphs
from blockq.worker.model.cuda.kv import TritonKV
from blockq.worker.model.cuda.layout import StepSize
from blockq.worker.model.cuda.runner import CudaRunner
from blockq.worker.model.kv import LayerShape

SEQUENCES, TOKENS, PROCESSORS = 1024, 16384, 132
PAGES = 26_000  # what an H100 has left beside an 8B model
CONFIG = config_of("8b", vocab_size=512)
CPU = torch.device("cpu")


class OnDevice(torch.Tensor):
    """Takes the branches for a GPU. The time that torch spends on it is not the host's."""

    is_cpu = False
    seconds = 0.0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        started = time.thread_time()
        result = super().__torch_function__(func, types, args, kwargs)
        if func is not torch.Tensor.tolist:
            OnDevice.seconds += time.thread_time() - started
        return result


class StubModel:
    def __init__(self, masked):
        self.logits = torch.randn(2 * SEQUENCES, CONFIG.vocab_size).as_subclass(OnDevice)
        self._masked = masked  # masks change logits in place

    def body(self, kv, plan):
        return self.logits[: len(plan.rows), :1]

    def head(self, rows):
        return self.logits[: len(rows)].clone() if self._masked else self.logits[: len(rows)]

    def __call__(self, kv, plan):
        return self.head(plan.rows)


def stub_engine(way, sequences=SEQUENCES):
    """And its runner."""
    loaded = as_loaded(None, CONFIG, CPU, torch.float16)
    settings = EngineSettings(max_sequences=sequences, step_tokens=TOKENS, kv_memory_mb=1)
    heads = CONFIG.num_attention_heads, CONFIG.num_key_value_heads
    kv, sampler = TritonKV([LayerShape(*heads, 2, 2)], PAGES, torch.float16, CPU), KernelSampler()
    on_one = PagedAttention(*heads, 128, torch.float16, CPU).tiling
    kv.tiling = on_one._replace(enough=on_one.enough * PROCESSORS)
    kv.copy_pages = lambda *_: None
    sampler.kernel = lambda logits, *_: logits.argmax(1)
    runner = CudaRunner(StubModel(way == "schema"), kv, CONTEXT, settings, "stub")
    runner.graphs = Graphs(runner.model, kv, StepSize(TOKENS, sequences), lambda _: lambda: None)
    with mock.patch.object(startup, "device_sampler", return_value=sampler):
        return startup.continuous_engine(loaded, runner, settings), runner


def overlapped_share(name, way, sequences, count):
    engine, runner = stub_engine(way, sequences)
    tokenizer = as_loaded(None, CONFIG, CPU, None).tokenizer
    drain(engine, prepared(engine, backlog(name, tokenizer, count), **WAYS[way]))
    engine.close()
    return runner.overlapped_replays / runner.steps, runner.steps


def host_seconds(load, way):
    """The CPU time of the median step, once 1,024 sequences run. It includes adding requests."""
    engine, _ = stub_engine(way)
    seeded = Seeded(as_loaded(None, CONFIG, CPU, None).tokenizer, 0)
    if load == "decode":
        rows, skipped = seeded.fixed(SEQUENCES, 210, 120), 20
    else:  # the first ones end at different steps, as they do after a while
        first = enumerate(seeded.fixed(SEQUENCES, 210, 0))
        rows = [replace(row, max_tokens=32 + at % 32) for at, row in first]
        rows, skipped = rows + seeded.fixed(3200, 210, 32), 80
    tasks, taken = prepared(engine, rows, **WAYS[way])[::-1], []
    gc.collect()
    gc.freeze()  # as a worker does
    for _ in range(skipped + 40):
        OnDevice.seconds, started = 0.0, time.thread_time()
        while tasks and engine.room("normal").requests:
            engine.add([tasks.pop() for _ in range(min(32, len(tasks)))])
        step(engine)
        taken.append(time.thread_time() - started - OnDevice.seconds)
        assert len(taken) <= skipped or engine.load().running > 0.95 * SEQUENCES
    gc.unfreeze()
    return statistics.median(taken[skipped:])


def overlap(given):
    for name in given.backlogs:
        cases = [(way, sequences) for way in given.ways for sequences in given.sequences]
        found = [(*overlapped_share(name, *case, given.requests), *case) for case in cases]
        share, count, way, sequences = min(found)
        basis = f"the least of {len(cases)} runs: {way}, {sequences} sequences, {count} steps"
        yield Figure(f"overlapped graphs: {name}", share, basis)


def steps(given):
    for load, way in itertools.product(("decode", "210+32"), ("greedy", "sampled")):
        taken = statistics.median(host_seconds(load, way) for _ in range(given.rounds))
        basis = f"{SEQUENCES:,} sequences; the median of {given.rounds} rounds"
        yield Figure(f"host's CPU time for a step, ms: {load}, {way}", 1000 * taken, basis)


def main():
    parts = {"overlap": overlap, "steps": steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--backlogs", nargs="+", choices=BACKLOGS, default=BACKLOGS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--sequences", type=int, nargs="+", default=[256, SEQUENCES])
    parser.add_argument("--requests", type=int, default=2048, help="in each backlog")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("blockq-bench"))
    given = parser.parse_args()
    torch.set_num_threads(1)
    report = Report(given.out / "gpu-host.json", "no GPU")
    for part in given.parts:
        for figure in parts[part](given):
            report.add(figure)
    report.end()


if __name__ == "__main__":
    main()
