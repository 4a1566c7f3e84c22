"""Named prompts: three of 1,500 tokens take turns, with inputs of 20 tokens."""

import itertools
import tempfile

import blockq
from benchmarks.common.figures import Figure
from benchmarks.common.harness import answer_all, run_parts, seconds

NAMES = ("first", "second", "third")
PROMPT_TOKENS, INPUT_TOKENS = 1500, 20


def restart(bench):
    texts = {name: bench.words(PROMPT_TOKENS) for name in NAMES}

    def first_token(names, **settings):
        """Of the first request that a new worker gets, with no warm-up."""
        with blockq.local(bench.model, **settings) as client:
            for name, text in texts.items():
                client.add_prompt(name, text)
            results = [
                client.generate(bench.words(INPUT_TOKENS), prefix=name, max_tokens=1)
                for name in names
            ]
            return results[0].first_token_ms

    turns = itertools.cycle(NAMES)
    with tempfile.TemporaryDirectory() as folder:
        first_token(NAMES, prompt_cache_dir=folder)
        computed, loaded = bench.in_turns(
            lambda: first_token([next(turns)]),
            lambda: first_token([next(turns)], prompt_cache_dir=folder),
        )
    yield Figure.ratio("first token after a restart: computed / from disk", computed, loaded, "ms")


def labels(bench):
    texts = {name: bench.words(PROMPT_TOKENS) for name in NAMES}
    questions = [
        {"prompt": bench.words(INPUT_TOKENS), "prefix": name, "labels": [" YES", " NO"]}
        for name in itertools.islice(itertools.cycle(NAMES), bench.scaled(100))
    ]

    def ask(prefix_reuse):
        with bench.pipeline(prefix_reuse=prefix_reuse) as (_, client):
            for name, text in texts.items():
                client.add_prompt(name, text)
            return seconds(answer_all, client, questions)

    on, off = ask(True), ask(False)
    what = f"{len(questions)} labelled questions, from cold: prefix reuse off / on"
    yield Figure.ratio(what, off, on)


def variants(bench):
    def draw(n):
        client.add_prompt("cold", bench.words(PROMPT_TOKENS))
        request = {"prompt": bench.words(INPUT_TOKENS), "prefix": "cold", "n": n}
        sampling = {"max_tokens": 32, "ignore_eos": True, "temperature": 1.0, "seed": 0}
        return seconds(answer_all, client, [request | sampling])

    with bench.pipeline() as (_, client):
        many, one = bench.in_turns(lambda: draw(16), lambda: draw(1))
    yield Figure.ratio("32 tokens from a cold prompt: `n=16` / `n=1`", many, one)


if __name__ == "__main__":
    run_parts(__doc__, restart, labels, variants)
