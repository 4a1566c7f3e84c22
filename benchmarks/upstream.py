"""What the queue costs an OpenAI-compatible server: the same work through blockq and directly.

Start vLLM, SGLang or llama-server first.
"""

import argparse
import random
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx

import blockq
from benchmarks.common.harness import answer_all, seconds, take_turns

# A token each. On prompts of random token ids, llama-server now and then answers 500.
WORDS = ("the", "of", "in", "and", "old", "new", "day", "night", "house", "road", "sea", "saw")


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="of the server, without /v1")
    parser.add_argument("--model", required=True, help="as the server names it")
    parser.add_argument("--requests", type=int, default=256, help="in each round")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5, help="the median ratio counts")
    return parser.parse_args()


def main():
    given, draw = parse(), random.Random()
    fields = {"max_tokens": given.max_tokens, "temperature": 0, "ignore_eos": True}
    settings = {"upstream": given.url, "upstream_concurrency": given.concurrency}
    with (
        blockq.local(given.model, **settings) as client,
        httpx.Client(timeout=None, limits=httpx.Limits(max_connections=None)) as http,
        ThreadPoolExecutor(given.concurrency) as threads,
    ):

        def post(prompt):
            body = {"model": given.model, "prompt": prompt, **fields}
            http.post(f"{given.url}/v1/completions", json=body).raise_for_status()

        def directly(prompts):
            list(threads.map(post, prompts))

        def queued(prompts):
            answer_all(client, [{"prompt": prompt, **fields} for prompt in prompts])

        def prompts(count):
            """New ones each time, so that the server's cache helps neither side."""
            return [" ".join(draw.choices(WORDS, k=given.prompt_tokens)) for _ in range(count)]

        def timed(way):
            taken = seconds(way, prompts(given.requests))
            print(f"{way.__name__}: {taken:.2f} s", file=sys.stderr)
            return taken

        for way in (directly, queued):
            way(prompts(2))
        times = take_turns(given.rounds, lambda: timed(queued), lambda: timed(directly))
    costs = [1 - direct / through_queue for through_queue, direct in zip(*times, strict=True)]
    cost = statistics.median(costs)
    resampled = [statistics.median(draw.choices(costs, k=len(costs))) for _ in range(2000)]
    low, *_, high = statistics.quantiles(resampled, n=40)
    print(
        f"blockq costs {cost:.1%} of the server's throughput "
        f"(95% interval: {low:.1%} to {high:.1%})"
    )


if __name__ == "__main__":
    main()
