"""Embedding and reranking through Redis, against sentence-transformers, ONNX Runtime and OpenVINO.

python -m benchmarks.embedding.speed --peers PYTHON
"""

import argparse
import json
import logging
import os
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean, median

import numpy as np

import blockq
from benchmarks.common.figures import print_table
from benchmarks.common.harness import take_turns
from benchmarks.embedding.limit import EncoderSize
from benchmarks.embedding.texts import KINDS, read_words
from blockq.bench.report import machine_line
from blockq.bench.subject import describe_machine
from blockq.worker.kernels import peak

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LIBRARY = "sentence-transformers"
# ONNX Runtime has no bfloat16 on CPU, and the library has no int8 of its own.
PEERS = {
    "float32": [LIBRARY, "ONNX Runtime", "OpenVINO"],
    "bfloat16": [LIBRARY, "OpenVINO"],
    "int8": ["ONNX Runtime", "OpenVINO"],
}
CORES = len(os.sched_getaffinity(0))
CHECKED = 32  # texts whose outputs are compared
HEADER = ["precision", "runner", "texts a second", "blockq's ratio", "against float32"]


class Contest(ExitStack):
    """One model. Everything is loaded and warm before anything is timed."""

    def __init__(self, model, words, arguments):
        super().__init__()
        self.model, self.arguments, self.size = model, arguments, EncoderSize(model)
        self.query = " ".join(words[:10]) if "cross-encoder" in model else None
        self.samples = self.inputs(KINDS["long"].texts(words, scale=0.5))
        command = [arguments.peers, Path(__file__).parents[1] / "peers/run_embedders.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._peers = self.enter_context(subprocess.Popen(command, **pipes))
        folder = str(arguments.out / "exports")
        self._send({"name": model, "inputs": self.samples, "folder": folder})
        self.clients = {}

    def inputs(self, texts):
        return [[self.query, text] for text in texts] if self.query else texts

    def load(self, precision):
        settings = {"quantize": "int8"} if precision == "int8" else {"dtype": precision}
        client = self.enter_context(blockq.local(model=self.model, **settings))
        self.clients[precision] = client
        self.own(precision, self.samples[:4])
        for peer in PEERS[precision]:
            for streams in self._streams(peer):
                self.peer(peer, precision, (1, streams), self.samples[:4])

    def own(self, precision, inputs):
        client, started = self.clients[precision], time.perf_counter()
        if self.query:
            outputs = client.rerank(self.query, [text for _, text in inputs])
        else:
            outputs = client.embed(inputs)
        return time.perf_counter() - started, np.array(outputs)

    def peer(self, peer, precision, setting, inputs):
        batch, streams = setting
        asked = {"peer": peer, "precision": precision, "batch": batch, "streams": streams}
        self._send(asked | {"inputs": inputs})
        answer = json.loads(self._peers.stdout.readline())
        return answer["seconds"], np.array(answer["outputs"])

    def best_setting(self, peer, precision, inputs, batches):
        """Its batch size, and how many batches run at a time."""
        sample = inputs[: max(len(inputs) // 4, CORES * max(batches))]
        settings = product(batches, self._streams(peer))
        return min(settings, key=lambda setting: self.peer(peer, precision, setting, sample)[0])

    def race(self, precision, inputs, batches):
        """For each runner, its rate and its outputs. They take turns, and the median counts."""
        runners = {"blockq": partial(self.own, precision)}
        for peer in PEERS[precision]:
            setting = self.best_setting(peer, precision, inputs, batches)
            name = "{} (batch {}, {} at a time)".format(peer, *setting)
            runners[name] = partial(self.peer, peer, precision, setting)

        def turn(runner):
            time.sleep(0.1)  # for the threads of the one before to stop spinning
            return runner(inputs)

        taken = take_turns(self.arguments.rounds, *(partial(turn, run) for run in runners.values()))
        return {
            name: (len(inputs) / median(seconds for seconds, _ in runs), runs[0][1])
            for name, runs in zip(runners, taken, strict=True)
        }

    def limit(self, precision, inputs):
        """Texts a second at the CPU's peak, or None. That of integers is not measured."""
        rate = precision != "int8" and peak.arithmetic_rate(precision, CORES)
        return (
            len(inputs) * rate / self.size.least_flops(self.size.lengths(inputs)) if rate else None
        )

    def reference(self, inputs):
        return self.peer(LIBRARY, "float32", (8, 1), inputs[:CHECKED])[1]

    def agreement(self, outputs, reference):
        outputs = outputs[:CHECKED]
        if self.query:
            return f"scores within {np.abs(outputs.ravel() - reference).max():.2g}"
        outputs, reference = (v / np.linalg.norm(v, axis=1)[:, None] for v in (outputs, reference))
        return f"cosine at least {(outputs * reference).sum(1).min():.8f}"

    def _streams(self, peer):
        return [1] if peer == LIBRARY else sorted({1, CORES})

    def _send(self, message):
        print(json.dumps(message), file=self._peers.stdin, flush=True)


def report(contest, precision, inputs, batches):
    reference, raced = contest.reference(inputs), contest.race(precision, inputs, batches)
    figures = {
        name: (rate, contest.agreement(outputs, reference))
        for name, (rate, outputs) in raced.items()
    }
    limit = contest.limit(precision, inputs)
    if limit and all(rate < limit for rate, _ in raced.values()):  # or the peak was disturbed
        figures["the arithmetic limit"] = limit, ""
    own = raced["blockq"][0]
    return [
        [precision, name, f"{rate:.1f}", f"{own / rate:.2f}", agreement]
        for name, (rate, agreement) in figures.items()
    ]


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--texts", type=Path, help="a file of prose to cut the texts from")
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=KINDS)
    parser.add_argument("--scale", type=float, default=1.0, help="of the number of texts")
    parser.add_argument("--models", nargs="+", default=[MODEL])
    parser.add_argument("--precisions", nargs="+", default=["float32"], choices=PEERS)
    parser.add_argument("--batches", nargs="+", type=int, help="for the peers to try")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("blockq-bench"), help="for the exports")
    return parser.parse_args()


def main():
    arguments = parse()
    logging.basicConfig(level=logging.ERROR)
    words = read_words(arguments.texts)
    for model in arguments.models:
        with Contest(model, words, arguments) as contest:
            for precision in arguments.precisions:
                contest.load(precision)
            for kind in map(KINDS.get, arguments.kinds):
                inputs = contest.inputs(kind.texts(words, arguments.scale))
                batches = arguments.batches or kind.batches
                rows = [
                    row
                    for precision in arguments.precisions
                    for row in report(contest, precision, inputs, batches)
                ]
                texts = f"{len(inputs)} texts of {mean(contest.size.lengths(inputs)):.0f} tokens"
                print_table(
                    f"{model}, {texts}, on {machine_line(describe_machine())}", HEADER, rows
                )


if __name__ == "__main__":
    main()
