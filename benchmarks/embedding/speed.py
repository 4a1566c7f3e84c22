"""Embedding and reranking through Redis, against sentence-transformers, ONNX Runtime and OpenVINO.

python -m benchmarks.embedding.speed --peers PYTHON --texts FILE
"""

import argparse
import json
import logging
import os
import random
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np

import blockq
from benchmarks.common.figures import print_table
from benchmarks.common.harness import take_turns
from blockq.bench.report import machine_line
from blockq.bench.subject import describe_machine

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
LIBRARY = "sentence-transformers"
# ONNX Runtime has no bfloat16 on CPU, and the library has no int8 of its own.
PEERS = {
    "float32": [LIBRARY, "ONNX Runtime", "OpenVINO"],
    "bfloat16": [LIBRARY, "OpenVINO"],
    "int8": ["ONNX Runtime", "OpenVINO"],
}
CORES = len(os.sched_getaffinity(0))


class Contest(ExitStack):
    """One model. Everything is loaded and warm before anything is timed."""

    def __init__(self, model, texts, arguments):
        super().__init__()
        self.model, self.inputs, self.arguments = model, texts, arguments
        self.query = " ".join(texts[0].split()[:10]) if "cross-encoder" in model else None
        if self.query:
            self.inputs = [[self.query, text] for text in texts]
        command = [arguments.peers, Path(__file__).parents[1] / "peers/run_embedders.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._peers = self.enter_context(subprocess.Popen(command, **pipes))
        self._send({"name": model, "inputs": self.inputs, "folder": str(arguments.out / "exports")})
        self.clients = {}

    def load(self, precision):
        settings = {"quantize": "int8"} if precision == "int8" else {"dtype": precision}
        client = self.enter_context(blockq.local(model=self.model, **settings))
        self.clients[precision] = client
        self.own(precision, self.inputs[:4])
        for peer in PEERS[precision]:
            for streams in self._streams(peer):
                self.peer(peer, precision, (1, streams), self.inputs[:4])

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

    def best_setting(self, peer, precision):
        """Its batch size, and how many batches run at a time."""
        sample = self.inputs[: max(len(self.inputs) // 4, 16)]
        settings = product(self.arguments.batches, self._streams(peer))
        return min(settings, key=lambda setting: self.peer(peer, precision, setting, sample)[0])

    def race(self, precision):
        """For each runner, its rate and its outputs. They take turns, and the median counts."""
        runners = {"blockq": partial(self.own, precision)}
        for peer in PEERS[precision]:
            setting = self.best_setting(peer, precision)
            name = "{} (batch {}, {} at a time)".format(peer, *setting)
            runners[name] = partial(self.peer, peer, precision, setting)

        def turn(runner):
            time.sleep(0.1)  # for the threads of the one before to stop spinning
            return runner(self.inputs)

        taken = take_turns(self.arguments.rounds, *(partial(turn, run) for run in runners.values()))
        return {
            name: (len(self.inputs) / median(seconds for seconds, _ in runs), runs[0][1])
            for name, runs in zip(runners, taken, strict=True)
        }

    def reference(self):
        return self.peer(LIBRARY, "float32", (8, 1), self.inputs)[1]

    def agreement(self, outputs, reference):
        if self.query:
            return f"scores within {np.abs(outputs.ravel() - reference).max():.2g}"
        outputs, reference = (v / np.linalg.norm(v, axis=1)[:, None] for v in (outputs, reference))
        return f"cosine at least {(outputs * reference).sum(1).min():.8f}"

    def _streams(self, peer):
        return [1] if peer == LIBRARY else sorted({1, CORES})

    def _send(self, message):
        print(json.dumps(message), file=self._peers.stdin, flush=True)


def report(contest, precision, reference):
    raced = contest.race(precision)
    own = raced["blockq"][0]
    return [
        [precision, name, f"{rate:.1f}", f"{own / rate:.2f}", contest.agreement(outputs, reference)]
        for name, (rate, outputs) in raced.items()
    ]


def read_texts(path):
    """Without a file, the paragraphs of the docs."""
    if path:
        texts = path.read_text().splitlines()
    else:
        pages = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
        texts = [text for page in pages for text in page.read_text().split("\n\n")]
        texts = [" ".join(text.split()) for text in texts if text[:1].isalpha()]
    texts = list(dict.fromkeys(filter(None, texts)))  # blockq would run equal texts only once
    return random.Random(0).sample(texts, len(texts))


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--texts", type=Path, help="a file with a text on each line")
    parser.add_argument("--count", type=int, default=256, help="of the texts")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--precisions", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4, 16], help="to try")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("blockq-bench"), help="for the exports")
    return parser.parse_args()


def main():
    arguments = parse()
    logging.basicConfig(level=logging.ERROR)
    texts = read_texts(arguments.texts)[: arguments.count]
    for model in arguments.models:
        with Contest(model, texts, arguments) as contest:
            for precision in arguments.precisions:
                contest.load(precision)
            reference = contest.reference()
            rows = [
                row for each in arguments.precisions for row in report(contest, each, reference)
            ]
        header = ["precision", "runner", "texts a second", "blockq's ratio", "against float32"]
        print_table(f"{model} on {machine_line(describe_machine())}", header, rows)


if __name__ == "__main__":
    main()
