"""The whole of `blockq run` with one short request, for a model that has run before."""

import subprocess
import sys

from benchmarks.common.figures import Figure
from benchmarks.common.harness import run_parts, seconds

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SHORT = ("--max-tokens", "8")


def python(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)


def first_answer(bench, what, model, *flags):
    def run():
        return seconds(python, "-m", "blockq", "run", "--model", model, *flags)

    run()
    ours, torch = bench.in_turns(run, lambda: seconds(python, "-c", "import torch"))
    return Figure.ratio(f"{what}: first answer / importing torch", ours, torch)


def prompt(bench):
    flags = "--prompt", "The capital of France is", *SHORT
    yield first_answer(bench, "a prompt", bench.model, *flags)


def chat(bench):
    flags = "--chat", "--prompt", "What is the capital of France?", *SHORT
    yield first_answer(bench, "a chat", bench.model, *flags)


def labels(bench):
    flags = "--chat", "--prompt", "Is the sky blue?", "--labels", '["Yes", "No"]'
    yield first_answer(bench, "a labelled row", bench.model, *flags)


def embedding(bench):
    yield first_answer(bench, "an embedding", EMBEDDER, "--embed", "The sky is blue.")


if __name__ == "__main__":
    run_parts(__doc__, prompt, chat, labels, embedding)
