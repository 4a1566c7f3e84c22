"""`blockq run --dry-run`: what a job will send, what will fail, and how long it will take."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from blockq.cli.backends import Private, Shared
from blockq.cli.output import print_json
from blockq.monitor.words import duration
from blockq.producer.job.forecast.advice import most_repeated, moved_first
from blockq.producer.job.forecast.census import Census
from blockq.producer.job.forecast.counters import TokenCounter, WordCounter, prefix_text
from blockq.producer.job.forecast.sample import Sample, time_sample, warm_up
from blockq.producer.job.order import Entry, Order
from blockq.producer.tables.prompts.rows import Rows
from blockq.settings.engine import EngineSettings, is_echo
from blockq.store.queue.roster import live_workers

log = logging.getLogger(__name__)

_SHOWN_PROMPTS, _SHOWN_CHARACTERS = 3, 1000
_WORTH_ADVICE = 0.05  # of the distinct tokens


def dry_run(
    read_rows: Callable[[str | None], Rows], backend: Private | Shared, engine: EngineSettings
) -> int:
    """`read_rows` gives the job's rows, under another template if it is given one."""
    began = time.monotonic()
    rows = read_rows(None)
    seconds = time.monotonic() - began
    if isinstance(backend, Shared):
        core = backend.connect()
        catalog = backend.catalog()
        route = catalog.find(catalog.answering(next(iter(rows)).request))
        model = catalog.models[route.partition].name if route else engine.model
        counter = _counter(model, core.list_prompts())
    else:
        # Only its worker knows if it can chat.
        if rows.template and not backend.catalog().default_name:
            backend.connect()
            backend.catalog(fresh=True)
        counter = _counter(engine.model, {})

    with closing(counter), closing(Order()) as order:
        began, census = time.monotonic(), Census()
        _plan(rows, census, counter, order)
        seconds += time.monotonic() - began - census.counting_seconds
        for failure in census.first_failures:
            log.warning("%s", failure)
        advice = _advice(read_rows, rows, census, counter)

        began, sample = time.monotonic(), None
        if order.length and live_workers(backend.connect().link):
            warm_up(client := backend.client())
            seconds += time.monotonic() - began
            log.info("timing a sample")
            sample = time_sample(client, order, counter)
            seconds += sample.job_seconds(order.length, census.distinct_tokens)
        elif order.length:
            log.warning("the queue has no worker, so the time is not known")

    scale = _tokens_for_each(sample) if sample and not counter.exact else 1.0
    report = {
        "rows": rows.count,
        "prompt_tokens": round(census.prompt_tokens * scale),
        "distinct_tokens": round(census.distinct_tokens * scale),
        "seconds": round(seconds, 3) if sample or not order.length else None,
        "failing_rows": census.failing,
        "too_long_rows": census.too_long,
        "copies": order.copy_count,
    }
    _describe(report, sample)
    if advice:
        column, template, distinct = advice
        log.warning(
            "the template's order wastes reuse: with {%s} first, there would be %s distinct "
            "tokens, %d%% fewer, as in %r",
            *(column, f"{round(distinct * scale):,}"),
            *(100 - 100 * distinct / census.distinct_tokens, template),
        )
    print_json(report)
    return 0


def _counter(model: str, named_prompts: Mapping[str, str]) -> TokenCounter:
    if not is_echo(model):
        try:
            from blockq.worker.engine.counting import token_counter

            return token_counter(model, partial(prefix_text, named_prompts))
        except Exception as error:  # transformers and its file readers share no base class
            cause = " ".join(str(error).split())[:200]
            log.warning(
                "tokens are estimated and lengths unchecked, without the tokenizer of %r: %s",
                *(model, cause),
            )
    return WordCounter(named_prompts)


def _plan(rows: Rows, census: Census, counter: TokenCounter, order: Order) -> None:
    for number, (row, request, packed) in enumerate(census.runnable(rows, counter)):
        if number < _SHOWN_PROMPTS:
            log.info("%s, as the model sees it: %r", row.place, _shortened(counter.text(request)))
        order.add(Entry.of(number, request), packed)
    order.sort()


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _advice(
    read_rows: Callable[[str | None], Rows], rows: Rows, census: Census, counter: TokenCounter
) -> tuple[str, str, int] | None:
    """The column to move, the template with it moved, and that one's distinct tokens."""
    template = rows.template
    if not template or len(template.columns) < 2:
        return None
    if (column := most_repeated(template, rows)) == template.columns[0]:
        return None
    moved, other = moved_first(template, column), Census()
    deque(other.runnable(read_rows(moved), counter), maxlen=0)
    pays = 0 < other.distinct_tokens <= (1 - _WORTH_ADVICE) * census.distinct_tokens
    return (column, moved, other.distinct_tokens) if pays else None


def _tokens_for_each(sample: Sample) -> float:
    real = sum(result.prompt_tokens for result in sample.results)
    return real / sample.counted_tokens if real and sample.counted_tokens else 1.0


def _describe(report: dict[str, Any], sample: Sample | None) -> None:
    log.info(
        "%s",
        "{rows:,} rows: {failing_rows:,} will fail, of which {too_long_rows:,} are too long for "
        "the context, and {copies:,} are copies; {prompt_tokens:,} prompt tokens, "
        "{distinct_tokens:,} of them distinct".format_map(report),
    )
    if sample:
        size = len(sample.results)
        if failures := [result.error for result in sample.results if result.status != "done"]:
            log.warning("%d of %d sampled rows failed: %s", len(failures), size, failures[0])
        log.info("the job will take about %s, going by %d rows", duration(report["seconds"]), size)
