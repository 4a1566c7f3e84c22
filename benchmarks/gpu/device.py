"""Checks and times a language model of random weights, in a real shape, on the device."""

import gc
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers

from benchmarks.common.driving import drain, step
from benchmarks.common.figures import Figure
from benchmarks.gpu.workloads import SHAPES, WAYS, as_loaded, backlog, prepared
from blockq.bench.limit import ModelSize
from blockq.bench.workloads import Seeded, unshared
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.local.startup import continuous_engine
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model.cuda.checks import check_attention, check_graphs
from blockq.worker.model.cuda.weights import move_weights
from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.kv import LayerShape
from blockq.worker.model.load import choose_dtype
from blockq.worker.model.paths import build_cuda_runner

FASTEST_PATH = ("fused", "CUDA graphs", "Triton sampling")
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
    """One shape, whose weights are made on the device. Its engine is built when a part needs it."""

    def __init__(self, config, device, given, *, fp8=False):
        self.config, self.device, self.given, self.fp8 = config, device, given, fp8
        self.trial = device.type == "cpu" or config.vocab_size == SHAPES["tiny"]["vocab_size"]
        self.dtype = choose_dtype("auto", device) if device.type == "cuda" else torch.float32
        self.prompt, self.output, self.batch = (4, 4, 2) if self.trial else (1024, 128, 64)
        self.formats = {"quantize": "fp8", "kv_dtype": "fp8"} if fp8 else {}
        self.seeds = itertools.count()

    @cached_property
    def rates(self):
        return peak_rates(self.device, self.dtype)

    @property
    def value_bytes(self):
        """Of a layer's weights, and of KV."""
        return 1 if self.fp8 else self.dtype.itemsize

    @property
    def token_kv_bytes(self):
        config = self.config
        values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return values * self.value_bytes

    @cached_property
    def loaded(self):
        config = self.config
        torch.manual_seed(0)
        with self.device:
            module = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        module.eval().requires_grad_(False).config.dtype = self.dtype
        if self.fp8:
            move_weights(module, self.device, to_fp8=True, kernels=True)
        return as_loaded(module, config, self.device, self.dtype)

    @cached_property
    def engine(self):
        _ = self.rates  # while there is memory for it
        small = {"max_sequences": 2, "step_tokens": 4, "kv_memory_mb": 16} if self.trial else {}
        settings = EngineSettings(device=str(self.device), **small, **self.formats)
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
        """A worker's start with all its checks, and then answers."""
        _ = self.rates, self.loaded  # which are no part of a start
        taken = timed(self.device, lambda: self.engine)
        path = self.engine.info.path
        missing = sum(word not in path for word in FASTEST_PATH + ("FP8 KV",) * self.fp8)
        yield Figure("fall-backs at start-up", missing, path, failed=missing > 0)
        runner, first = self.runner, prepared(self.engine, self.fixed(1, self.prompt // 4, 1))
        taken += timed(self.device, lambda: drain(self.engine, first))
        basis = (
            f"with compiling; KV for {runner.page_count * runner.page_size:,} tokens, and steps "
            f"of {runner.step_tokens:,} tokens and {runner.max_sequences:,} sequences"
        )
        yield Figure("seconds from loaded weights to the first answer", taken, basis)
        yield self.check_tokens()

    def graphs(self):
        """All of them, where a worker checks three."""
        self.release()  # the check writes over pages that the engine has kept
        if not (self.engine and (graphs := self.runner.graphs)):
            raise CannotPack("it runs without graphs")
        checking = partial(check_graphs, self.runner, graphs, self.config.vocab_size, graphs.sizes)
        taken, count = timed(self.device, checking), len(graphs.sizes)
        yield Figure("seconds to capture and check a graph", taken / count, f"{count} graphs")
        self.release()

    def attention(self):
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
        yield Figure("attention mismatches", len(failures), basis, failed=bool(failures))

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
        engine, size, (read_rate, _) = self.engine, ModelSize.of(self.config), self.rates
        weights = size.layer_weights * self.value_bytes + size.head_weights * self.dtype.itemsize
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
            taken, floor = statistics.median(steps), (weights + kv) / read_rate
            basis = f"{taken * 1e3:.2f} ms a step; {floor * 1e3:.2f} ms to read the weights and KV"
            what = f"decode at batch {batch}, over one read"
            yield Figure(what, taken / floor, basis)

    def runs(self):
        """Each has tokens of its own, so that none finds another's in the cache."""
        tokenizer = self.loaded.tokenizer
        for way, name in itertools.product(self.given.ways, self.given.backlogs):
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
        size, (read_rate, flop_rate) = ModelSize.of(self.config), self.rates
        for what, rows, fields in self.runs():
            taken = self.seconds(rows, fields)
            flops = size.least_flops(rows, [[1] * row.max_tokens for row in rows])
            read = least_kv_reads(rows) * self.token_kv_bytes
            limit = flops / flop_rate + read / read_rate
            share = self.runner.overlapped_replays / self.runner.steps
            basis = f"{taken:.2f} s against {limit:.2f} s; {share:.0%} of steps overlapped graphs"
            yield Figure(f"{what}: time over its limit", taken / limit, basis)

    def vllm(self):
        python = self.given.vllm_python or (find_spec("vllm") and sys.executable)
        if not python:
            print("vLLM is not installed here; give --vllm-python to compare with it")
            return
        runs = list(self.runs())
        ours = [self.seconds(rows, fields) for _, rows, fields in runs]
        with tempfile.TemporaryDirectory() as folder:
            config = self.loaded.config
            config.architectures = [type(self.loaded.module).__name__]
            config.save_pretrained(folder)
            self.loaded.tokenizer.save_pretrained(folder)
            self.release()
            work = [([(row.tokens, row.max_tokens) for row in rows], own) for _, rows, own in runs]
            formats = {"quantize": "none", "kv_dtype": "auto"} | self.formats
            Path(folder, "work.json").write_text(json.dumps({"runs": work, **formats}))
            command = [python, Path(__file__).parents[1] / "peers" / "run_vllm_gpu.py", folder]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as peer:
                for (what, *_), taken in zip(runs, ours, strict=True):
                    theirs = float(peer.stdout.readline() or 0)
                    basis = f"{taken:.2f} s against {theirs:.2f} s" if theirs else "vLLM failed"
                    yield Figure(
                        f"{what}: speed over vLLM's", theirs / taken, basis, failed=not theirs
                    )
