"""The times of planned jobs."""

import json
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common.figures import Figure
from benchmarks.common.harness import run_parts, seconds
from benchmarks.common.vllm import vllm_engine, vllm_server
from benchmarks.plan_jobs import GREEDY, command, finish, shuffled, timed_run
from blockq.bench.workloads import BenchRequest
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan

# The timed job is small, so the KV memory and the aggregator's buffer are too. With the default
# buffer, the aggregator's own sorting would do the plan's work.
DOCUMENTS, DOCUMENT_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 32, 192, 12, 4
KV_MB, BUFFER = 48, 16


def own_flags(parser):
    parser.add_argument("--vllm-python", help="for the parts `vllm` and `upstream`")


def words_job(bench, count=DOCUMENTS):
    documents = [bench.words(DOCUMENT_TOKENS) for _ in range(bench.scaled(count))]
    return list(shuffled(documents, lambda: bench.words(QUESTION_TOKENS)))


def vllm(bench):
    subject = bench.subject
    plan = Plan.of(model=bench.model, kv_memory_mb=KV_MB, buffer_size=BUFFER)
    with vllm_engine(bench, KV_MB) as peer, Pipeline(plan) as pipeline:
        flags = "--redis", pipeline.url, "--max-tokens", ANSWER_TOKENS
        timed_run([bench.words(DOCUMENT_TOKENS)], *flags)

        def theirs():
            tokens = map(subject.tokenizer.encode, words_job(bench))
            return peer.run([BenchRequest(each, ANSWER_TOKENS) for each in tokens]).seconds

        other, ours = bench.in_turns(theirs, lambda: timed_run(words_job(bench), *flags)[0])
    basis = f"{other:.1f} s / {ours:.1f} s"
    yield Figure("time of vLLM's offline engine / blockq run", other / ours, basis)


def upstream(bench):
    with vllm_server(bench, KV_MB) as (http, url):
        plan = Plan.of(model=bench.model, upstream=url, buffer_size=BUFFER)
        body = {"model": bench.model, "max_tokens": ANSWER_TOKENS, "temperature": 0}

        def ask(prompt):
            asked = body | {"prompt": prompt, "ignore_eos": True}
            http.post(f"{url}/completions", json=asked).raise_for_status()

        with Pipeline(plan) as pipeline, ThreadPoolExecutor(64) as pool:
            flags = "--redis", pipeline.url, "--max-tokens", ANSWER_TOKENS
            timed_run([bench.words(DOCUMENT_TOKENS)], *flags)
            direct, ours = bench.in_turns(
                lambda: seconds(lambda: list(pool.map(ask, words_job(bench)))),
                lambda: timed_run(words_job(bench), *flags)[0],
            )
    what, basis = "time in file order / through --upstream", f"{direct:.1f} s / {ours:.1f} s"
    yield Figure(what, direct / ours, basis)


def dry_run(bench):
    def questions():
        return words_job(bench, 2 * DOCUMENTS)

    def essays():
        return [bench.words(32) for _ in range(bench.scaled(256))]

    with Pipeline(Plan.of(model=bench.model)) as pipeline:
        for job, answer in ((questions, ANSWER_TOKENS), (essays, 64)):
            guess, real = _forecast(bench, job, "--redis", pipeline.url, "--max-tokens", answer)
            what = f"% by which the dry run misses the time of {job.__name__}"
            error, basis = 100 * abs(guess / real - 1), f"{guess:.1f} s for {real:.1f} s"
            yield Figure(what, error, basis)


def _forecast(bench, job, *flags):
    """Each run has a new job of the same shape, so that no cache helps."""

    def guess():
        with command(job(), *GREEDY, *flags, "--dry-run") as (words, _):
            return json.loads(finish(words))["seconds"]

    return bench.in_turns(guess, lambda: timed_run(job(), *flags)[0])


if __name__ == "__main__":
    run_parts(__doc__, vllm, upstream, dry_run, own_flags=own_flags)
