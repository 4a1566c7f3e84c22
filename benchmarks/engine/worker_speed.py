"""A worker's speed for one request alone, with prefix reuse and in int8, and its memory."""

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common.figures import Figure
from benchmarks.common.harness import run_parts
from benchmarks.common.memory import peak_megabytes
from blockq.bench.limit import ModelSize, Peaks
from blockq.bench.timing import time_queue
from blockq.bench.workloads import FREE_TEXT_SHAPES, unshared
from blockq.worker.model.source.gguf.find import find_gguf

KV_MEMORY_MIB = 128  # small enough for the first run to fill it


def alone(bench):
    subject = bench.subject
    size = ModelSize.of(subject.config)

    def limit():
        if not (size and (peaks := Peaks.measure(subject.dtype, subject.threads))):
            raise SystemExit("the limit needs the C kernels and a dense decoder")
        return size.step_seconds(peaks)

    def step():
        return time_queue(client, bench.seeded.fixed(1, 32, 128)).times_between_tokens()[0]

    with bench.pipeline(speculate="off") as (_, client):  # drafts would share a reading
        least, taken = bench.in_turns(limit, step)
    basis = f"{taken * 1000:.2f} ms a token; reading the weights takes {least * 1000:.2f} ms"
    yield Figure("one request's decode rate / the limit", least / taken, basis)


def prefixes(bench):
    rows = bench.rows("fewshot")
    with bench.pipeline() as (_, client):
        cached = time_queue(client, rows).cached_tokens
    given, distinct = sum(len(row.tokens) for row in rows), sum(map(len, unshared(rows)))
    basis = f"{given - cached:,} computed, {distinct:,} distinct, {given:,} sent"
    what = "`fewshot`: computed / distinct prompt tokens"
    yield Figure(what, (given - cached) / distinct, basis)


def int8(bench):
    def timer(client, rows):
        return lambda: time_queue(client, bench.cold(rows)).seconds

    times = {}
    with bench.pipeline() as (_, default), bench.pipeline(quantize="int8") as (_, quantized):
        for shape in FREE_TEXT_SHAPES:
            rows = bench.rows(shape)
            times[shape] = bench.in_turns(timer(default, rows), timer(quantized, rows))
    yield Figure.mean_ratio("throughput with int8 / default", times)


def memory(bench):
    rows = bench.rows("squad")[:32]
    (kind, weights), kv = size_of_weights(bench), KV_MEMORY_MIB * 2**20 / 1e6
    peaks = []
    with bench.pipeline(kv_memory_mb=KV_MEMORY_MIB) as (pipeline, client):
        for _ in range(10):
            time_queue(client, bench.cold(rows))
            peaks.append(peak_megabytes(pipeline.pids["worker"]))
    short, long = peaks[0], peaks[-1]
    basis = f"peak {long:.0f} MB, {kind} {weights:.0f} MB, KV limit {kv:.0f} MB"
    yield Figure("a worker's MB beyond weights and KV", long - weights - kv, basis)
    basis = f"{short:.0f} MB after {len(rows)} requests, {long:.0f} MB after {10 * len(rows)}"
    yield Figure("peak memory, ten runs / one", long / short, basis)


def size_of_weights(bench):
    """What counts as the weights, in words and in MB."""
    if parts := find_gguf(bench.model):
        return "1.2 times the file", 1.2 * sum(part.stat().st_size for part in parts) / 1e6
    config = bench.subject.config  # may load the model, which fails on the meta device
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    return "16-bit weights", 2 * parameters / 1e6


if __name__ == "__main__":
    run_parts(__doc__, alone, prefixes, int8, memory)
