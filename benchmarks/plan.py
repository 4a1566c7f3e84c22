"""What planning a job saves in tokens, and costs in memory."""

import os
import random
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise

from benchmarks.common.figures import Figure
from benchmarks.common.harness import run_parts
from benchmarks.common.memory import peak_megabytes
from benchmarks.plan_jobs import GREEDY, QUESTIONS, command, shuffled, timed_run
from blockq import Client
from blockq.settings.variables import flag
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan
from tests.support.tiny_models import tiny_model

COUNTING_KV_TOKENS = 32_768  # a tenth of the distinct tokens of 10,000 rows


def letters_job(rows, questions=QUESTIONS):
    """Documents of 160 letters, and questions of 12."""
    letters = random.Random(1).randbytes
    documents = [letters(80).hex() for _ in range(max(rows // questions, 1))]
    return shuffled(documents, lambda: letters(6).hex(), questions)


@contextmanager
def counting_model(kv_tokens=COUNTING_KV_TOKENS):
    """For counts, a tiny model with one token for each letter does as well as a real one."""
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model("llama", folder, num_attention_heads=2, num_key_value_heads=1, **shape)
        kv_mb = kv_tokens * 2 * 16 * 4 / 2**20  # keys and values, of 16 float32 each
        yield {"model": model, "threads": 1, "dtype": "float32", "kv_memory_mb": kv_mb}


def distinct_tokens(prompts):
    pairs = pairwise([(), *sorted(map(tuple, prompts))])
    return sum(len(b) - len(os.path.commonprefix([a, b])) for a, b in pairs)  # noqa: RUF071


def _reuse(rows, questions, worker_counts):
    prompts = list(letters_job(rows, questions))
    distinct = distinct_tokens(prompts)
    with counting_model() as settings:
        flags = [word for name, value in settings.items() for word in (flag(name), value)]
        for workers in worker_counts:
            _, computed = timed_run(prompts, *flags, "--workers", workers, "--max-tokens", 1)
            what = (
                f"computed / distinct, {rows:,} rows in groups of {questions}, {workers} worker(s)"
            )
            basis = f"{computed:,} / {distinct:,}; {sum(map(len, prompts)):,} in all"
            yield Figure(what, computed / distinct, basis)


def reuse(bench):
    yield from _reuse(bench.scaled(10_000), QUESTIONS, (1, 2))
    yield from _reuse(bench.scaled(10_000), 40, (2,))  # each group has several blocks


def reuse_large(bench):
    yield from _reuse(bench.scaled(100_000), QUESTIONS, (1, 2))


def conversations(bench):
    """Live requests on two workers. Each turn should compute only what is new in it."""
    letters = random.Random(2).randbytes

    def converse(questions):
        messages, computed = [], 0
        for question in questions:
            messages.append({"role": "user", "content": question})
            result = client.generate(messages=messages, max_tokens=8, ignore_eos=True)
            messages.append({"role": "assistant", "content": "Yes"})
            computed += result.prompt_tokens - result.cached_tokens
        return computed, result.prompt_tokens

    talks = [[letters(50).hex() for _ in range(6)] for _ in range(bench.scaled(64))]
    with (
        counting_model() as settings,
        Pipeline(Plan.of(workers=2, **settings)) as pipeline,
        Client(pipeline.url) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        computed, distinct = map(sum, zip(*pool.map(converse, talks), strict=True))
    what = "computed / distinct, live conversations, 2 workers"
    yield Figure(what, computed / distinct, f"{computed:,} / {distinct:,}")


def memory(bench):
    (few, _), (many, early) = (_planning(bench.scaled(rows)) for rows in (10_000, 1_000_000))
    what = f"MB for planning {bench.scaled(1_000_000):,} rows, beyond a hundredth of them"
    yield Figure(what, many - few, f"{many:.0f} MB and {few:.0f} MB")
    yield Figure("rows finished before the plan is", early, "the run's log")


def _planning(rows):
    """The peak MB of `blockq run` up to its 10,000th line, and the rows done while it planned."""
    with (
        command(letters_job(rows), "--model", "blockq:echo", *GREEDY) as (words, output),
        tempfile.TemporaryFile("w+") as log,
    ):
        process = subprocess.Popen(words, stderr=log)
        peak = 0
        while process.poll() is None:
            with suppress(OSError, IndexError):  # it has just ended
                peak = peak_megabytes(process.pid)
            if output.exists() and output.read_bytes().count(b"\n") > 10_000:
                process.terminate()
                process.wait()
            time.sleep(0.2)
        log.seek(0)
        early = re.search(r"the plan is made; (\d+) rows", log.read())
        return peak, int(early[1]) if early else 0


if __name__ == "__main__":
    run_parts(__doc__, reuse, reuse_large, conversations, memory)
