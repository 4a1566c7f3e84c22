"""What the queue costs and gains: against the bare engine, RQ and a bare XADD, and by sorting."""

import csv
import itertools
import json
import os
import random
import signal
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean, median

from redis import Redis
from rq import Queue, SimpleWorker

from benchmarks.common.checkouts import CHECKOUT, add_earlier_flag, blockq_of
from benchmarks.common.driving import drain, prepare
from benchmarks.common.figures import Figure
from benchmarks.common.harness import aggregator, answer_all, run_parts, seconds
from blockq import Client
from blockq.bench.timing import percentile, time_queue
from blockq.protocol.request import parse_request
from blockq.settings.engine import ECHO_MODEL, EngineSettings
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan
from blockq.worker.engine.factory import build_engine

# For each kind of run: its file, the field that a row's text goes into, and its flags.
_RUNS = {
    "plain prompts": ("rows.jsonl", "prompt", []),
    "a template over a CSV": ("rows.csv", "prompt", ["--template", "Repeat this: {text}"]),
    "embeddings": ("rows.csv", "embed", ["--embed", "{text}", "--dimensions", 32]),
}


def overhead(bench):
    def through_redis():
        return seconds(answer_all, client, bench.as_text(bench.cold(rows)))

    def in_process():
        requests = bench.as_text(bench.cold(sorted(rows, key=lambda row: len(row.tokens))))
        with _paused(pipeline.pids["worker"], pipeline.pids["aggregator"]):
            taken = seconds(_run_engine, engine, requests)
        time_queue(client, bench.seeded.fixed(1, 4, 1))  # until the pipeline is awake again
        return taken

    times = {}
    engine = build_engine(EngineSettings(model=bench.model))
    with closing(engine), bench.pipeline() as (pipeline, client):
        _run_engine(engine, bench.as_text(bench.subject.warm_up_rows()))
        for shape in ("squad", "math"):
            rows = bench.rows(shape)
            times[shape] = bench.in_turns(through_redis, in_process)
    yield Figure.mean_ratio("time of the pipeline / the engine in-process", times)


def _run_engine(engine, requests):
    drain(engine, prepare(engine, map(parse_request, requests)))


@contextmanager
def _paused(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def burst(bench):
    rows, runs = bench.rows("burst"), {"length": [], "none": []}
    with bench.worker("continuous") as url:
        with aggregator(url) as client:
            time_queue(client, bench.subject.warm_up_rows())
        for _, sort in itertools.product(range(bench.rounds), runs):
            with aggregator(url, sort=sort) as client:
                runs[sort].append(time_queue(client, bench.cold(rows)).total_times())
    for name, statistic in (("mean latency", fmean), ("last result", max)):
        ordered, arrival = (median(map(statistic, each)) for each in runs.values())
        yield Figure.ratio(f"`burst`: {name}, sorted / arrival order", ordered, arrival)


class QuietWorker(SimpleWorker):
    """Without the thread that listens for commands, which keeps `work` from returning."""

    def subscribe(self):
        pass

    def unsubscribe(self):
        pass


def empty(bench):
    prompt = "The capital of France is"

    def ours():
        count = bench.scaled(20_000)
        return count / seconds(answer_all, client, [prompt] * count)

    def theirs():
        queue = Queue(connection=redis)
        queue.enqueue_many([Queue.prepare_data(len, [prompt]) for _ in range(bench.scaled(2000))])
        count, worker = len(queue), QuietWorker([queue], connection=redis)
        return count / seconds(lambda: worker.work(burst=True, logging_level="ERROR"))

    def lone():
        time.sleep(0.02)
        return 1000 * seconds(client.generate, prompt)

    with (
        Pipeline(Plan.of(model=ECHO_MODEL)) as pipeline,
        Client(pipeline.url) as client,
        Redis.from_url(pipeline.url) as redis,
    ):
        waits = [lone() for _ in range(bench.scaled(200))]
        rate, rq_rate = bench.in_turns(ours, theirs)
    basis = f"{rate:,.0f} and {rq_rate:,.0f} a second"
    yield Figure("the queue alone / RQ's SimpleWorker", rate / rq_rate, basis)
    basis = f"p99 {percentile(waits, 99):.1f} ms, of {len(waits)}"
    yield Figure("a lone request's round trip, median ms", median(waits), basis)


def file_run(bench):
    """A whole `blockq run` with no model, from its start to its end."""

    def bare(field):
        redis.delete("bare")
        return seconds(_add_all, redis, field, texts)

    def run(checkout, file, flags):
        words = "run", file, *flags, "--model", ECHO_MODEL, "--log-level", "error"
        with tempfile.TemporaryDirectory() as output:
            command = blockq_of(checkout, *words, "-o", Path(output, "answers.jsonl"))
            return seconds(partial(subprocess.run, command, cwd=folder, check=True))

    checkouts = [CHECKOUT, *filter(None, [bench.arguments.earlier])]
    with (
        tempfile.TemporaryDirectory() as folder,
        Pipeline(Plan.of(workers=0, queue="unused")) as host,
        Redis.from_url(host.url) as redis,
    ):
        texts = _write_rows(Path(folder), bench.scaled(100_000))
        for name, (file, field, flags) in _RUNS.items():
            runs = (partial(run, each, file, flags) for each in checkouts)
            added, ours, *earlier = bench.in_turns(partial(bare, field), *runs)
            basis = f"{len(texts) / ours:,.0f} and {len(texts) / added:,.0f} rows a second"
            yield Figure(f"time of `run` of {name} / a pipelined XADD", ours / added, basis)
            for before in earlier:
                yield Figure.ratio(f"time of `run` of {name}, earlier / now", before, ours)


def _write_rows(folder, count):
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghij", k=chance.randint(2, 8))) for _ in range(3000)]
    texts = [" ".join(chance.choices(words, k=chance.randint(4, 24))) for _ in range(count)]
    with open(folder / "rows.jsonl", "w") as lines, open(folder / "rows.csv", "w") as table:
        lines.writelines(json.dumps({"prompt": text}) + "\n" for text in texts)
        csv.writer(table).writerows([("id", "text"), *enumerate(texts)])
    return texts


def _add_all(redis, field, texts):
    for start in range(0, len(texts), 1000):
        pipeline = redis.pipeline(transaction=False)
        for text in texts[start : start + 1000]:
            pipeline.xadd("bare", {field: text})
        pipeline.execute()


if __name__ == "__main__":
    run_parts(__doc__, overhead, burst, empty, file_run, own_flags=add_earlier_flag)
