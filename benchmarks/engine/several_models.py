"""What a model loses to an idle neighbour, and how two busy ones share the cores."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import blockq
from benchmarks.common.figures import Figure
from benchmarks.common.harness import answer_all, run_parts, seconds

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def cores(bench):
    def generate(client):
        fixed = {"max_tokens": 48, "ignore_eos": True, "temperature": 0}
        rows = [{"prompt": bench.words(24), **fixed} for _ in range(bench.scaled(8))]
        return seconds(answer_all, client, rows)

    def embed(client):
        return seconds(client.embed, [bench.words(60) for _ in range(bench.scaled(400))])

    def both(generator, embedder):
        with ThreadPoolExecutor() as pool:
            return max(pool.map(lambda job, on: job(on), (generate, embed), (generator, embedder)))

    with ExitStack() as stack:
        models = bench.model, EMBEDDER, [bench.model, EMBEDDER, RERANKER]
        generator, embedder, several = (stack.enter_context(blockq.local(each)) for each in models)
        both(generator, embedder), both(several, several)  # to warm them
        alone, beside, embed_alone, embed_beside, unaware, sharing = bench.in_turns(
            *(partial(generate, client) for client in (generator, several)),
            *(partial(embed, client) for client in (embedder, several)),
            partial(both, generator, embedder),
            partial(both, several, several),
        )
    yield Figure.ratio("generating: time beside two idle models / alone", beside, alone)
    yield Figure.ratio("embedding: time beside two idle models / alone", embed_beside, embed_alone)
    yield Figure.ratio("both at once / one after the other", sharing, alone + embed_alone)
    yield Figure.ratio("both at once / as two pipelines that each take all cores", sharing, unaware)


if __name__ == "__main__":
    run_parts(__doc__, cores)
