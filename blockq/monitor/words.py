"""Figures and advice as people read them."""

import time
from collections.abc import Sequence
from typing import Literal

import msgspec

from blockq.protocol.catalog import DEFAULT_PARTITION
from blockq.store.queue.roster import LoadingWorker


class Problem(msgspec.Struct, frozen=True):
    severity: Literal["critical", "warning"]  # critical: requests wait in vain, or are refused
    code: str
    message: str


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 99.5:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours / 24:.1f} days"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def moment(seconds: float) -> str:
    """In local time."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def loading_words(workers: Sequence[LoadingWorker]) -> str:
    """Of at least one, the earliest first."""
    who = f"{len(workers)} workers are" if workers[1:] else "a worker is"
    models = " and ".join(dict.fromkeys(repr(worker.model) for worker in workers))
    return f"{who} loading {models} ({duration(workers[0].seconds)} so far)"


def start_command(role: str, partition: str) -> str:
    extra = role == "worker" and partition != DEFAULT_PARTITION
    return f"`blockq {role}{' --extra-model' if extra else ''}`"
