"""Three dependent steps with short answers, on more documents than the KV cache holds."""

import json
import random
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.common.checkouts import CHECKOUT, add_earlier_flag, blockq_of
from benchmarks.common.figures import Figure
from benchmarks.common.harness import run_parts, seconds
from benchmarks.common.vllm import vllm_engine, vllm_server
from benchmarks.plan import counting_model, distinct_tokens
from benchmarks.plan_jobs import finish
from blockq import Client
from blockq.bench.workloads import BenchRequest
from blockq.settings.engine import ECHO_MODEL
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan

DOCUMENTS, DOCUMENT_TOKENS, ANSWER_TOKENS = 64, 384, 4
KV_MB = 192  # for both sides: a sixth of the documents in float32
COUNTING_KV_TOKENS = 16_384
TEMPLATES = {
    "kind": "{text}\n\nKind:",
    "detail": "{text}\n\nKind: {kind}\nDetail:",
    "verdict": "{text}\n\nDetail: {detail}\nRight?",
}


def recipe(**fields):
    fixed = {"chat": False, "max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
    return [{"column": name, "template": text} | fixed | fields for name, text in TEMPLATES.items()]


def _finished(client, rows, steps):
    """A step that fails would spare the job the later ones."""
    rows = client.table(rows, steps=steps)
    if any(row[name] is None for row in rows for name in TEMPLATES):
        sys.exit("a step failed")
    return rows


def tokens_of_job(client, link, tokenizer, documents):
    """The prompt tokens that the workers compute, and the distinct ones among them all."""
    letter = {tokenizer.encode("a")[-1]: 100}  # a random model's own answers may be empty

    def computed():
        asked, cached = link.call("HMGET", link.keys["stats"], "prompt_tokens", "cached_tokens")
        return int(asked or 0) - int(cached or 0)

    before = computed()
    rows = _finished(client, [{"text": text} for text in documents], recipe(logit_bias=letter))
    prompts = [template.format(**row) for row in rows for template in TEMPLATES.values()]
    return computed() - before, distinct_tokens(map(tokenizer.encode, prompts))


def reuse(bench):
    letters, rows = random.Random(1).randbytes, bench.scaled(2000)
    with counting_model(COUNTING_KV_TOKENS) as settings:
        tokenizer = AutoTokenizer.from_pretrained(settings["model"])
        for workers, most in ((1, 1.1), (2, 1.15)):
            documents = [letters(100 + at % 200).hex() for at in range(rows)]
            plan = Plan.of(workers=workers, **settings)
            with Pipeline(plan) as pipeline, Client(pipeline.url) as client:
                counts = tokens_of_job(client, pipeline.link, tokenizer, documents)
            what = f"computed / distinct, {workers} worker(s) (at most {most})"
            basis = "{:,} / {:,}".format(*counts) + f"; a cache holds {COUNTING_KV_TOKENS:,}"
            yield Figure(what, counts[0] / counts[1], basis, counts[0] > most * counts[1])


def _documents(bench):
    """New ones, so that no cache has them."""
    return [{"text": bench.words(DOCUMENT_TOKENS)} for _ in range(bench.scaled(DOCUMENTS))]


def _timed_steps(client, rows):
    return seconds(_finished, client, rows, recipe())


def vllm(bench):
    subject = bench.subject
    with vllm_engine(bench, KV_MB) as peer, bench.pipeline(kv_memory_mb=KV_MB) as (_, client):

        def three_passes():
            # Its driver gives no texts, so each answer stands for one of the same length.
            answers = {name: bench.words(ANSWER_TOKENS) for name in TEMPLATES}
            rows = _documents(bench)
            passes = (
                [text.format(**row, **answers) for row in rows] for text in TEMPLATES.values()
            )
            tokens = (map(subject.tokenizer.encode, prompts) for prompts in passes)
            return sum(
                peer.run([BenchRequest(each, ANSWER_TOKENS) for each in own]).seconds
                for own in tokens
            )

        _timed_steps(client, _documents(bench)[:1])
        times = bench.in_turns(three_passes, lambda: _timed_steps(client, _documents(bench)))
    yield Figure.ratio("three passes of vLLM's offline engine / steps (at least 3.5)", *times)


def upstream(bench):
    with vllm_server(bench, KV_MB) as (http, url), ThreadPoolExecutor(64) as pool:
        body = {"model": bench.model, "max_tokens": ANSWER_TOKENS, "temperature": 0}

        def ask(prompt):
            reply = http.post(
                f"{url}/completions", json=body | {"prompt": prompt, "ignore_eos": True}
            )
            return reply.raise_for_status().json()["choices"][0]["text"]

        def three_passes(rows):
            for name, template in TEMPLATES.items():
                answers = pool.map(ask, [template.format(**row) for row in rows])
                rows = [row | {name: answer} for row, answer in zip(rows, answers, strict=True)]

        def computed():
            text = http.get(url.removesuffix("/v1") + "/metrics").text
            asked, found = (
                float(re.findall(rf"^vllm:prefix_cache_{name}_total\S* (\S+)", text, re.M)[0])
                for name in ("queries", "hits")
            )
            return asked - found

        def counted(run):
            before = computed()
            taken = run(_documents(bench))
            tokens[run] = computed() - before
            return taken

        plan, tokens = Plan.of(model=bench.model, upstream=url), {}
        with Pipeline(plan) as pipeline, Client(pipeline.url) as client:
            _timed_steps(client, _documents(bench)[:1])
            ways = partial(seconds, three_passes), partial(_timed_steps, client)
            times = bench.in_turns(*(partial(counted, way) for way in ways))
    yield Figure.ratio("the server's tokens, passes / steps", *map(tokens.get, ways), "tokens")
    yield Figure.ratio("three passes on the server / steps through --upstream (at least 2)", *times)


def one_step(bench):
    """With the echo model, so that only the job's own work counts."""
    earlier = bench.arguments.earlier
    with tempfile.TemporaryDirectory() as folder:
        source, steps = Path(folder, "rows.jsonl"), Path(folder, "recipe.toml")
        rows = ({"text": f"row {number}"} for number in range(bench.scaled(50_000)))
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        steps.write_text('[[step]]\ncolumn = "answer"\ntemplate = "Say {text}"\n')

        def timed(checkout, *flags):
            with tempfile.TemporaryDirectory() as place:
                words = [source, "-o", Path(place, "out.jsonl"), "--model", ECHO_MODEL, *flags]
                return seconds(finish, blockq_of(checkout, "run", *words))

        times = bench.in_turns(
            lambda: timed(CHECKOUT, "--steps", steps),
            lambda: timed(earlier or CHECKOUT, "--template", "Say {text}"),
        )
    whose = " of the earlier release" if earlier else ""
    yield Figure.ratio(f"a recipe of one step / --template{whose} (at most 1)", *times)


def own_flags(parser):
    parser.add_argument("--vllm-python", help="for the parts `vllm` and `upstream`")
    add_earlier_flag(parser)


if __name__ == "__main__":
    run_parts(__doc__, reuse, vllm, upstream, one_step, own_flags=own_flags)
