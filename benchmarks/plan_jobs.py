"""Shuffled jobs, and `blockq run` over them, for plan.py and plan_speed.py."""

import json
import random
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.common.harness import seconds

QUESTIONS = 8  # about each document
GREEDY = ("--temperature", 0, "--ignore-eos")


def shuffled(documents, question, count=QUESTIONS):
    places = list(range(len(documents))) * count
    random.Random(0).shuffle(places)
    return (documents[place] + question() for place in places)


@contextmanager
def command(prompts, *flags):
    """Gives the words of a `blockq run` over these prompts, and the path of its output."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "job.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            file.writelines(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
        words = [sys.executable, "-m", "blockq", "run", source, "-o", output, *flags]
        yield list(map(str, words)), output


def finish(words):
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    return done.stdout if done.returncode == 0 else sys.exit(done.stderr)


def computed_tokens(output):
    with output.open() as lines:
        return sum(row["prompt_tokens"] - row["cached_tokens"] for row in map(json.loads, lines))


def timed_run(prompts, *flags):
    with command(prompts, *GREEDY, *flags) as (words, output):
        return seconds(lambda: finish(words)), computed_tokens(output)
