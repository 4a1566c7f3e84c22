"""Checks and times the CUDA path on random-weight models of real shapes. Needs no network.

Each part can run alone, and saves each figure as soon as it has it. Exits with 1 if a check fails.
"""

import argparse
import gc
import itertools
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers

from benchmarks.common.driving import drain, step
from benchmarks.common.figures import Figure, Report
from benchmarks.gpu.workloads import BACKLOGS, SHAPES, WAYS, as_loaded, backlog, config_of, prepared
from blockq.bench.limit import ModelSize
from blockq.bench.workloads import DEFAULT_SHAPES, Seeded, unshared
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.local.startup import continuous_engine
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.cuda.checks import check_attention
from blockq.worker.model.cuda.weights import move_weights
from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.kv import LayerShape
from blockq.worker.model.paths import build_cuda_runner

FASTEST_PATH = ("fused", "CUDA graphs", "Triton sampling")
PARTS = ("check", "decode", "backlog", "vllm")
MOST_SHORTFALL = 0.5  # of a greedy token's logit, in standard deviations


def timed(device, work):
    if device.type == "cuda":
        torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def peak_rates(device, dtype):
    """Bytes read and FLOP in a second, at best."""
    side, repeats = (8192, 20) if device.type == "cuda" else (64, 1)
    memory = torch.ones(8 * side * side, device=device)
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)

    def rate(amount, work):
        def repeated():
            for _ in range(repeats):
                work()

        return amount * repeats / min(timed(device, repeated) for _ in range(5))

    return rate(memory.nbytes, memory.sum), rate(2 * side**3, lambda: left @ right.T)


def least_kv_reads(rows):
    """How many tokens' KV the decodes of a backlog read.

    A shared prefix is read once for all who share it, at each of the steps of the first of them.
    """
    reads = 0
    for row, own in zip(rows, unshared(rows), strict=True):
        decodes = row.max_tokens - 1
        reads += decodes * len(own) + decodes * (decodes + 1) // 2
    return reads


class ShapeBench:
    """One shape. Its engine is built when a part first needs it."""

    def __init__(self, name, device, given):
        self.config, self.device, self.given = config_of(name), device, given
        self.size = ModelSize.of(self.config)
        self.trial = name == "tiny"
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.prompt, self.output, self.batch = (4, 4, 2) if self.trial else (1024, 128, 64)
        self.read_rate, self.flop_rate = peak_rates(device, self.dtype)
        self.weight_bytes = 1 if given.quantize == "fp8" else self.dtype.itemsize
        kv_values = 2 * self.size.layers * self.config.num_key_value_heads * self.config.head_dim
        self.token_kv_bytes = kv_values * (1 if given.kv_dtype == "fp8" else self.dtype.itemsize)
        self.seeds = itertools.count()

    @cached_property
    def loaded(self):
        config = self.config
        torch.manual_seed(0)
        with self.device:
            module = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        module.eval().requires_grad_(False).config.dtype = self.dtype
        if self.given.quantize == "fp8":
            move_weights(module, self.device, to_fp8=True, kernels=True)
        return as_loaded(module, config, self.device, self.dtype)

    @cached_property
    def engine(self):
        small = {"max_sequences": 2, "step_tokens": 4, "kv_memory_mb": 1} if self.trial else {}
        formats = {"quantize": self.given.quantize, "kv_dtype": self.given.kv_dtype}
        settings = EngineSettings(device=str(self.device), **small, **formats)
        self.runner = build_cuda_runner(self.loaded, settings)
        return continuous_engine(self.loaded, self.runner, settings)

    def release(self):
        if engine := vars(self).pop("engine", None):
            engine.close()
        engine = self.runner = None
        vars(self).pop("loaded", None)
        gc.unfreeze()
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def fixed(self, count, prompt, output):
        return Seeded(self.loaded.tokenizer, next(self.seeds)).fixed(count, prompt, output)

    def check(self):
        yield self.check_kernels()
        path = self.engine.info.path
        missing = sum(word not in path for word in FASTEST_PATH)
        yield Figure("fall-backs at start-up", missing, path, failed=missing > 0)
        yield self.check_tokens()

    def check_kernels(self):
        """Beyond what a worker checks at start-up: long contexts, and other models' options."""
        config, long, size, failures = self.config, self.prompt, self.config.head_dim, []
        layer = LayerShape(config.num_attention_heads, config.num_key_value_heads, size, size)
        spans = [(16 * long, 1), (0, 1), (0, long), (2 * long + 5, long // 2), (long, 1)]
        extras = [{}, {"window": long + 3, "softcap": 5.0}]
        for dtype, extra in itertools.product([self.dtype, torch.float16], extras):
            options = AttentionOptions(size**-0.5, **extra)
            try:
                check_attention(layer, options, dtype, self.device, spans)
            except CannotPack as mismatch:
                failures.append(f"{dtype} {extra}: {mismatch}")
        basis = "; ".join(failures) or "decode and prefill, with and without a window and a cap"
        return Figure("attention mismatches", len(failures), basis, failed=bool(failures))

    def check_tokens(self):
        """Greedy tokens, through graphs and lookahead, as the plain model ranks them."""
        rows = [self.fixed(1, self.prompt // part + 1, self.output // part)[0] for part in (1, 2)]
        results, worst = drain(self.engine, prepared(self.engine, rows, logprobs=0)), 0.0
        for row, finished in zip(rows, results, strict=True):
            made = [entry["token_id"] for entry in finished.choices[0]["logprobs"]]
            text = torch.tensor([row.tokens + made[:-1]], device=self.device)
            logits = self.loaded.module(text, use_cache=False).logits[0, -len(made) :].float()
            shortfall = logits.amax(1) - logits[range(len(made)), made]
            worst = max(worst, float((shortfall / logits.std(1)).max()))
        basis = "in standard deviations of the logits; a random token gives 3 or more"
        what = "worst greedy token, below the plain best"
        return Figure(what, worst, basis, failed=worst > MOST_SHORTFALL)

    def decode(self):
        engine, size = self.engine, self.size
        weights = size.layer_weights * self.weight_bytes + size.head_weights * self.dtype.itemsize
        for batch in (1, self.batch):
            engine.add(prepared(engine, self.fixed(batch, self.prompt, self.output)))
            steps = []
            while engine.busy():
                before, started = engine.load(), time.perf_counter()
                step(engine)
                ended, after = time.perf_counter(), engine.load()
                computed = after.computed_tokens - before.computed_tokens
                if computed == after.generated_tokens - before.generated_tokens == batch:
                    steps.append(ended - started)
            if not steps:
                sys.exit(f"{self.device} has no memory for {batch} sequences of this model")
            kv = batch * (self.prompt + self.output // 2) * self.token_kv_bytes
            taken, floor = statistics.median(steps), (weights + kv) / self.read_rate
            basis = f"{taken * 1e3:.2f} ms a step; {floor * 1e3:.2f} ms to read the weights and KV"
            what = f"decode at batch {batch}, over one read"
            yield Figure(what, taken / floor, basis)

    def runs(self, ways):
        """Each has tokens of its own, so that none finds another's in the cache."""
        tokenizer = self.loaded.tokenizer
        for way, name in itertools.product(self.given.ways or ways, self.given.backlogs):
            rows = backlog(name, tokenizer, self.given.requests, next(self.seeds))
            if self.trial:
                rows = [replace(row, tokens=row.tokens[-3:], max_tokens=2) for row in rows[:2]]
            yield f"{name}, {way}", rows, WAYS[way]

    def seconds(self, rows, fields):
        engine = self.engine
        drain(engine, prepared(engine, self.fixed(1, 2, 1), **fields))  # compiles the schema
        self.runner.steps = self.runner.overlapped_replays = 0
        gc.freeze()  # as a worker does
        return timed(self.device, lambda: drain(engine, prepared(engine, rows, **fields)))

    def backlog(self):
        for what, rows, fields in self.runs(WAYS):
            taken = self.seconds(rows, fields)
            flops = self.size.least_flops(rows, [row.max_tokens for row in rows])
            read = least_kv_reads(rows) * self.token_kv_bytes
            limit = flops / self.flop_rate + read / self.read_rate
            share = self.runner.overlapped_replays / self.runner.steps
            basis = f"{taken:.2f} s against {limit:.2f} s; {share:.0%} of steps overlapped graphs"
            yield Figure(f"{what}: time over its limit", taken / limit, basis)

    def vllm(self):
        python = self.given.vllm_python or (find_spec("vllm") and sys.executable)
        if not python:
            print("vLLM is not installed here; give --vllm-python to compare with it")
            return
        runs = list(self.runs(["sampled"]))
        ours = [self.seconds(rows, fields) for _, rows, fields in runs]
        with tempfile.TemporaryDirectory() as folder:
            config = self.loaded.config
            config.architectures = [type(self.loaded.module).__name__]
            config.save_pretrained(folder)
            self.loaded.tokenizer.save_pretrained(folder)
            self.release()
            work = [([(row.tokens, row.max_tokens) for row in rows], own) for _, rows, own in runs]
            formats = {"quantize": self.given.quantize, "kv_dtype": self.given.kv_dtype}
            Path(folder, "work.json").write_text(json.dumps({"runs": work, **formats}))
            command = [python, Path(__file__).parents[1] / "peers" / "run_vllm_gpu.py", folder]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as peer:
                for (what, *_), taken in zip(runs, ours, strict=True):
                    theirs = float(peer.stdout.readline() or 0)
                    basis = f"{taken:.2f} s against {theirs:.2f} s" if theirs else "vLLM failed"
                    yield Figure(
                        f"{what}: speed over vLLM's", theirs / taken, basis, failed=not theirs
                    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.6b", "8b"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--backlogs", nargs="+", choices=BACKLOGS, default=DEFAULT_SHAPES)
    parser.add_argument("--ways", nargs="+", choices=WAYS, help="by default all; for vLLM, sampled")
    parser.add_argument("--requests", type=int, default=4096, help="in each backlog")
    parser.add_argument("--quantize", choices=["none", "fp8"], default="none")
    parser.add_argument("--kv-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--vllm-python", help="the Python of an environment that has vLLM")
    parser.add_argument("--out", type=Path, default=Path("blockq-bench"), help="for gpu.json")
    given = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    if os.environ.get("TRITON_INTERPRET") == "1" and given.shapes == ["tiny"]:
        device, name = torch.device("cpu"), "Triton's interpreter"
    elif torch.cuda.is_available():
        device, name = torch.device("cuda", 0), torch.cuda.get_device_name()
    else:
        parser.error("torch sees no GPU; for a trial, give TRITON_INTERPRET=1 and --shapes tiny")
    machine = f"{name}, torch {torch.__version__}, transformers {transformers.__version__}"
    report = Report(given.out / "gpu.json", machine)
    formats = " fp8" * (given.quantize == "fp8") + " fp8-kv" * (given.kv_dtype == "fp8")
    for shape in given.shapes:
        bench = ShapeBench(shape, device, given)
        for part in given.parts:
            for figure in getattr(bench, part)():
                report.add(replace(figure, what=f"{shape}{formats}: {figure.what}"))
        bench.release()
    report.end()


if __name__ == "__main__":
    main()
