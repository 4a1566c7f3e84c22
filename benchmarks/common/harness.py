"""For benchmarks that run a pipeline: their flags, cold workloads, and measuring in turns."""

import argparse
import logging
import random
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import median

from benchmarks.common.figures import Report
from blockq import Client
from blockq.bench.report import machine_line
from blockq.bench.subject import Subject, describe_machine
from blockq.bench.workloads import Seeded, load_rows
from blockq.settings.engine import DEFAULT_MODEL, EngineSettings
from blockq.store.link import Link
from blockq.store.queue.roster import live_workers
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan


class Bench:
    def __init__(self, arguments):
        self.arguments, self.model, self.rounds = arguments, arguments.model, arguments.rounds
        self._random = random.Random(0)

    @property
    def setup(self):
        scale, machine = self.arguments.scale, machine_line(describe_machine())
        return f"{self.model} on {machine} Scale: {scale:g}; rounds: {self.rounds}."

    @cached_property
    def subject(self):
        return Subject.load(EngineSettings(model=self.model))

    @cached_property
    def seeded(self):
        return Seeded(self.subject.tokenizer, "benchmarks")

    def scaled(self, size):
        return max(round(size * self.arguments.scale), 2)

    def rows(self, shape):
        folder = self.arguments.workloads
        source = str(folder / f"{shape}.jsonl") if folder else shape
        rows = load_rows(source, self.subject.tokenizer)
        return rows[: self.scaled(len(rows))]

    def cold(self, rows):
        """With new first tokens, so that no cache has them, and with outputs of full length."""
        salt = self.seeded.tokens(2)
        return [replace(row, tokens=salt + row.tokens[2:], ignore_eos=True) for row in rows]

    def as_text(self, rows):
        """Requests with text prompts, for the figures that should include tokenizing."""
        decode = self.subject.tokenizer.decode
        return [
            row.fields() | {"prompt_token_ids": None, "prompt": decode(row.tokens)} for row in rows
        ]

    def words(self, count):
        """A new text of `count` words, each of them one token."""
        return "".join(self._random.choices(self._words, k=count))

    @cached_property
    def _words(self):
        tokenizer = self.subject.tokenizer
        texts = (tokenizer.decode([token]).strip() for token in range(min(len(tokenizer), 4000)))
        words = (f" {text}" for text in texts if re.fullmatch("[a-z]+", text))
        one_more = len(tokenizer.encode("a")) + 1
        found = [word for word in words if len(tokenizer.encode("a" + word)) == one_more]
        return found or sys.exit("this model's tokenizer has no words of one token")

    def pipeline(self, gateway=None, **settings):
        """Gives a warm pipeline and its client."""
        plan = replace(Plan.of(model=self.model, **settings), gateway=gateway)
        return self.subject.pipeline(plan)

    @contextmanager
    def worker(self, batching):
        """Gives the URL of a Redis with a worker, for `aggregator` to complete."""
        with Pipeline(Plan.of(workers=0, queue="unused")) as host:
            flags = ["--redis", host.url, "--model", self.model, "--batching", batching]
            command = [sys.executable, "-m", "blockq", "worker", *flags, "--log-level", "error"]
            link = Link(host.url, "default")
            with subprocess.Popen(command) as process:
                try:
                    while not live_workers(link):
                        if process.poll() is not None:
                            sys.exit("the worker did not start")
                        time.sleep(0.1)
                    yield host.url
                finally:
                    process.kill()
                    link.close()

    def in_turns(self, *measurements):
        """The median of each one's rounds."""
        return [median(values) for values in take_turns(self.rounds, *measurements)]


def take_turns(rounds, *measurements):
    """What each one returned in each round. The order alternates, so that drift favours none."""
    taken = {measure: [] for measure in measurements}
    for number in range(rounds):
        for measure in measurements[:: -1 if number % 2 else 1]:
            taken[measure].append(measure())
    return list(taken.values())


@contextmanager
def aggregator(url, **settings):
    """Gives a client of a new aggregator, in front of the worker at `url`."""
    with Pipeline(Plan.of(redis=url, workers=0, **settings)), Client(url) as client:
        yield client


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def answer_all(client, requests):
    for result in client.map(requests):
        if result.status != "done":
            sys.exit(f"a request failed: {result.error}")


def parse(description, parts, own_flags=None):
    """The bench, and the names of the parts to run. `own_flags` may add to the parser."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--workloads", type=Path, help="a folder with squad.jsonl and the others")
    parser.add_argument("--rounds", type=int, default=3, help="the median one counts")
    parser.add_argument("--scale", type=float, default=1.0, help="below 1, for a quick trial")
    parser.add_argument("--out", type=Path, default=Path("blockq-bench"), help="for the JSON")
    if own_flags:
        own_flags(parser)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown part {min(unknown)!r}")
    if arguments.rounds < 1 or arguments.scale <= 0:
        parser.error("--rounds and --scale must be positive")
    logging.basicConfig(level=logging.ERROR)
    return Bench(arguments), arguments.parts or list(parts)


def run_parts(description, *parts, own_flags=None):
    """Each part is a function that takes the bench and yields figures."""
    by_name = {part.__name__: part for part in parts}
    bench, names = parse(description, by_name, own_flags)
    report = Report(bench.arguments.out / f"{Path(sys.argv[0]).stem}.json", bench.setup)
    for name in names:
        print(f"measuring {name}", file=sys.stderr)
        for figure in by_name[name](bench):
            report.add(figure)
    report.end()
