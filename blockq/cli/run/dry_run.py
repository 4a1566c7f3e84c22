"""`blockq run --dry-run`: what a job will send, what will fail, and how long it will take."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

from blockq.cli.backends import Private, Shared
from blockq.cli.output import print_json
from blockq.monitor.words import duration
from blockq.producer.job.forecast.advice import most_repeated, moved_first
from blockq.producer.job.forecast.census import Census
from blockq.producer.job.forecast.counters import ByModel, TokenCounter, WordCounter, prefix_text
from blockq.producer.job.forecast.rehearsal import Rehearsal
from blockq.producer.job.forecast.sample import Sample, time_sample, warm_up
from blockq.producer.job.sorting.order import Entry, Order
from blockq.producer.job.table.backend import check_models, route_of
from blockq.producer.sdk.client import Client
from blockq.producer.tables.prompts.rows import Row, Rows
from blockq.protocol import codec
from blockq.protocol.errors import shown
from blockq.protocol.request import Request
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
    has_templates = any(step.template for step in rows.steps)
    if isinstance(backend, Private) and has_templates and not backend.catalog().default_name:
        backend.connect()  # only its worker knows if it can chat
        backend.catalog(fresh=True)
    check_models(backend, rows.recipe)
    rehearsal, workers = Rehearsal(rows, backend), cache(partial(_workers, backend))
    if rehearsal.needs_answers and (ready := workers()):
        log.info("taking a few rows through all steps, for answers that stand in for the others")
        rehearsal.pilot(ready.client)

    with closing(_counters(backend, engine)) as counter, closing(Order()) as order:
        began = time.monotonic()
        census = _plan(rehearsal, counter, order)
        seconds += time.monotonic() - began - census.counting_seconds
        for failure in census.first_failures:
            log.warning("%s", failure)
        advice = _advice(read_rows, rows, census, counter, backend)

        sample = None
        if order.length and (ready := workers()):
            log.info("timing a sample")
            sample = time_sample(ready.client, order, counter)
            expected = sample.job_seconds(order.length, census.distinct_tokens)
            # A pilot that was the whole job has left the sample nothing to read.
            is_whole = rehearsal.piloted_rows == rows.count
            seconds += ready.seconds + (rehearsal.pilot_seconds if is_whole else expected)
        elif order.length:
            log.warning("no worker is ready, so the time is not known")

    scale = _tokens_for_each(sample) if sample and not counter.exact else 1.0
    report: dict[str, Any] = {
        "rows": rows.count,
        "prompt_tokens": round(census.prompt_tokens * scale),
        "distinct_tokens": round(census.distinct_tokens * scale),
        "seconds": round(seconds, 3) if sample or not order.length else None,
        "failing_rows": census.failing,
        "too_long_rows": census.too_long,
        "copies": order.copy_count,
    }
    if rows.recipe.listed:
        report["steps"] = _steps(rehearsal, census, scale)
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


class _Workers(NamedTuple):
    client: Client
    seconds: float  # that they took to get ready


def _workers(backend: Private | Shared) -> _Workers | None:
    began = time.monotonic()
    if not live_workers(backend.connect().link):
        return None
    warm_up(client := backend.client())
    return _Workers(client, time.monotonic() - began)


def _counters(backend: Private | Shared, engine: EngineSettings) -> TokenCounter:
    def model_of(request: Request) -> str:
        model = backend.catalog().models.get(route_of(backend, request).partition)
        return model.name if model else engine.model

    named_prompts = backend.connect().list_prompts() if isinstance(backend, Shared) else {}
    return ByModel(model_of, partial(_counter, named_prompts=named_prompts))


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


def _plan(rehearsal: Rehearsal, counter: TokenCounter, order: Order) -> Census:
    """It shows the first prompts, or for several steps, the first of each."""
    steps, seen, numbers = rehearsal.rows.recipe.steps, Counter[int](), count()

    def take(row: Row, step: int, request: Request) -> None:
        seen[step] += 1
        if seen[step] <= (1 if steps[1:] else _SHOWN_PROMPTS):
            place = f"{row.place}, step {shown(steps[step].column)}" if steps[1:] else row.place
            log.info("%s, as the model sees it: %r", place, _shortened(counter.text(request)))
        order.add(Entry.of(next(numbers), request), codec.encode_entry(request))

    census = Census.of(rehearsal, counter, take)
    order.sort()
    return census


def _steps(rehearsal: Rehearsal, census: Census, scale: float) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for at, step in enumerate(rehearsal.rows.recipe.steps):
        requests, tokens = census.requests[at], round(census.step_tokens[at] * scale)
        if rehearsal.piloted_rows or not rehearsal.rows.links[at].needs:
            found.append({"column": step.column, "requests": requests, "prompt_tokens": tokens})
            log.info("%s: %s", step.column, f"{requests:,} requests, {tokens:,} prompt tokens")
        else:
            found.append({"column": step.column, "requests": None, "prompt_tokens": None})
            log.warning("%s: not counted, since it needs answers, and so a worker", step.column)
    return found


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _advice(
    read_rows: Callable[[str | None], Rows],
    rows: Rows,
    census: Census,
    counter: TokenCounter,
    backend: Private | Shared,
) -> tuple[str, str, int] | None:
    """The column to move, the template with it moved, and that one's distinct tokens."""
    template = rows.template
    if (
        rows.recipe.listed
        or rows.recipe.steps[0].most_tries > 1
        or not template
        or len(template.columns) < 2
    ):
        return None
    if (column := most_repeated(template, rows)) == template.columns[0]:
        return None
    moved = moved_first(template, column)
    other = Census.of(Rehearsal(read_rows(moved), backend), counter)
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
