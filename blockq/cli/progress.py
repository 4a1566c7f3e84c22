"""How far a run is: a bar on a terminal, a log line now and then elsewhere, and a summary."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from blockq.cli.logs import escaped
from blockq.producer.job.table.answers import describe
from blockq.producer.job.table.tally import StepTally, Tally

log = logging.getLogger(__name__)

_LOG_SECONDS = 10.0
_DRAW_SECONDS = 0.2


@contextmanager
def progress(total: int, bar: bool) -> Iterator[Callable[[Tally], None]]:
    with _bar(total) if bar else nullcontext(partial(_log_line, total)) as show:
        interval = _DRAW_SECONDS if bar else _LOG_SECONDS
        show_at = time.monotonic() + interval

        def report(tally: Tally) -> None:
            nonlocal show_at
            if time.monotonic() >= show_at and any(s.done or s.failed for s in tally.steps):
                show_at = time.monotonic() + interval
                show(tally)

        yield report


def summarise(tally: Tally) -> None:
    if tally.failed:
        log.warning("the first failure: %s", tally.first_failure)
    several = len(tally.steps) > 1
    for step in tally.steps:
        if several:
            log.info("%s", _of_step(step))
        for line in describe(step.answers.report()):
            log.info("%s", f"{step.column}: " * several + line)
    unit = ("row" if several else "request") + "s" * (tally.finished != 1)
    text = f"{tally.finished:,} {unit}, {tally.failed:,} failed"
    if tally.lines != tally.finished:
        text += f", exploded into {tally.lines:,} rows"
    if not several and tally.steps[0].retried:
        text += f", {tally.steps[0].retried:,} asked again"
    if tally.cut_off:
        text += f", {tally.cut_off:,} cut off by max_tokens"
    if tally.truncated:
        text += f", {tally.truncated:,} cut to fit the model"
    if tally.resumed:
        text += f", {tally.resumed:,} kept from an earlier run"
    if tally.started_at is not None:
        seconds = time.monotonic() - tally.started_at
        text += (
            f"; read {tally.prompt_tokens:,} tokens and made {tally.completion_tokens:,} "
            f"in {seconds:.1f} s, {_rate(tally)}"
        )
    log.info("%s", text)


def _of_step(step: StepTally) -> str:
    others = {"failed": step.failed, "skipped": step.skipped, "asked again": step.retried}
    counts = "".join(f", {count:,} {word}" for word, count in others.items() if count)
    return f"{step.column}: {step.done:,} done{counts}"


def _each_step(tally: Tally) -> list[str]:
    return [_of_step(step) for step in tally.steps] if len(tally.steps) > 1 else []


def _rate(tally: Tally) -> str:
    seconds = time.monotonic() - (tally.started_at or 0.0)
    if tally.prompt_tokens and not tally.completion_tokens:
        return f"{(tally.finished - tally.resumed) / max(seconds, 1e-3):,.0f} rows/s"
    return f"{tally.completion_tokens / max(seconds, 1e-3):,.0f} tokens/s"


def _log_line(total: int, tally: Tally) -> None:
    text = "; ".join([_rate(tally), *_each_step(tally)])
    log.info("%d of %d finished, %d failed, %s", tally.finished, total, tally.failed, text)


@contextmanager
def _bar(total: int) -> Iterator[Callable[[Tally], None]]:
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeRemainingColumn,
    )

    words = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), words)
    console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        speed_estimate_period=300,
    )
    with bar:
        task = bar.add_task("starting", total=total)

        def show(tally: Tally) -> None:
            text = _rate(tally) + (f", {tally.failed:,} failed" if tally.failed else "")
            text = "\n".join(map(escaped, [text, *_each_step(tally)]))
            bar.update(task, completed=tally.finished, description=text, refresh=True)

        yield show
