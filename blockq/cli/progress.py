"""How far a run is: a bar on a terminal, a log line now and then elsewhere, and a summary."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from blockq.producer.job.table.tally import Tally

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
            if time.monotonic() >= show_at and tally.finished:
                show_at = time.monotonic() + interval
                show(tally)

        yield report


def summarise(tally: Tally) -> None:
    if tally.failed:
        log.warning("the first failure: %s", tally.first_failure)
    text = f"{tally.finished:,} request{'s' * (tally.finished != 1)}, {tally.failed:,} failed"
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


def _rate(tally: Tally) -> str:
    seconds = time.monotonic() - (tally.started_at or 0.0)
    if tally.prompt_tokens and not tally.completion_tokens:
        return f"{(tally.finished - tally.resumed) / max(seconds, 1e-3):,.0f} rows/s"
    return f"{tally.completion_tokens / max(seconds, 1e-3):,.0f} tokens/s"


def _log_line(total: int, tally: Tally) -> None:
    log.info("%d of %d finished, %d failed, %s", tally.finished, total, tally.failed, _rate(tally))


@contextmanager
def _bar(total: int) -> Iterator[Callable[[Tally], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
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
            bar.update(task, completed=tally.finished, description=text, refresh=True)

        yield show
