import json
from pathlib import Path

import pytest

from blockq.producer.job.forecast.advice import moved_first
from blockq.producer.job.forecast.sample import Sample
from blockq.producer.tables.prompts.template import Template
from blockq.protocol.result import Result
from tests.cli.test_run import write_rows
from tests.support.tiny_models import tiny_model


def test_dry_run_counts_the_tokens_that_the_run_then_reads(blockq, roles, models, link):
    roles.aggregator()
    roles.worker(model=tiny_model("llama", models), threads=1)
    rows = [{"text": text} for text in ("abcd", "abxy", "abcd", "z" * 3000)]
    write_rows("a.jsonl", *rows, {"text": "b", "logit_bias": {"9999": 1}})
    flags = "run a.jsonl -o out.jsonl --template {text} --max-tokens 2 --seed 1"
    flags += " --fields logit_bias"
    dry = blockq(*flags.split(), "--dry-run", "--webhook", "http://localhost/")
    assert (dry.status, sorted(path.name for path in Path().iterdir())) == (0, ["a.jsonl"])
    assert link.call("XLEN", link.keys["webhooks"]) == 0
    assert r"line 2, as the model sees it: '<s>user\nabxy<|endoftext|><s>assistant\n'" in dry.err
    assert "line 4: field 'messages' has 3018 tokens" in dry.err and "holds token 9999" in dry.err

    (report,) = blockq(*flags.split(), "--dry-run").rows
    assert report.pop("seconds") > 0
    # One token a byte: six before the text, and twelve after it.
    counts = {"prompt_tokens": 3 * 22, "distinct_tokens": 22 + 2 + 12}
    assert report == {"rows": 5, "failing_rows": 2, "too_long_rows": 1, "copies": 1, **counts}
    blockq(*flags.split())
    written = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert sum(row["prompt_tokens"] for row in written) == report["prompt_tokens"]


def test_dry_run_says_what_moving_the_repeated_column_first_saves(blockq, echo_pipeline):
    write_rows("a.jsonl", *({"q": f"q{n}", "doc": f" d{n % 2}" * 20} for n in range(10)))
    wasteful = blockq(
        "run", "a.jsonl", "--dry-run", "--no-chat", "--template", "Q: {q}\nText: {doc}"
    )
    assert wasteful.rows[0]["distinct_tokens"] == 1 + 10 * 22
    advice = "with {doc} first, there would be 53 distinct tokens, 76% fewer"
    assert advice + r", as in 'Text: {doc}\nQ: {q}'" in wasteful.err
    good = blockq("run", "a.jsonl", "--dry-run", "--no-chat", "--template", "Text: {doc}\nQ: {q}")
    assert good.rows[0]["distinct_tokens"] == 53 and "first" not in good.err


def test_dry_run_on_a_queue_with_no_worker_gives_no_time(blockq):
    write_rows("a.jsonl", {"prompt": "a b"}, {"prompt": "c", "prefix": "none"}, {"prompt": "d"})
    outcome = blockq("run", "a.jsonl", "--dry-run", "--limit", 2, "--model", "blockq:echo")
    (report,) = outcome.rows
    assert (report["rows"], report["failing_rows"], report["seconds"]) == (2, 1, None)


@pytest.mark.parametrize(
    ("template", "moved"),
    [
        ("Be brief.\nQ: {q}\nText: {doc}.\nA:", "Be brief.\nText: {doc}.\nQ: {q}\nA:"),
        ("Q: {q} Text: {doc} A:", "Text: {doc}\nQ: {q} A:"),
        ("{q}\n{doc} by {name}", "{doc}\n{q}\n by {name}"),
    ],
)
def test_column_moves_with_the_words_that_lead_up_to_it(template, moved):
    assert moved_first(Template(template), "doc") == moved


def test_time_grows_with_distinct_tokens_and_rows_but_a_slow_last_answer_counts_once():
    def answer(seconds):
        times = {"first_token_ms": 0, "total_ms": 1000 * seconds}
        return Result(id="", status="done", completion_tokens=10 * seconds, **times)

    sample = Sample([answer(2)] * 3 + [answer(10)], 0, 100, 3.0, answering_seconds=10.0)
    assert sample.job_seconds(rows=4, distinct_tokens=100) == pytest.approx(13)
    assert sample.job_seconds(rows=400, distinct_tokens=1000) == pytest.approx(30 + 400 + 6)
