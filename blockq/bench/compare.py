"""Runs blockq and its peers on the same workloads, in turns."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from blockq.bench.limit import ModelSize, Peaks
from blockq.bench.needs import needs_of
from blockq.bench.peers import Driver, Peer
from blockq.bench.report import OURS
from blockq.bench.subject import Subject, describe_machine, describe_pipeline
from blockq.bench.timing import Run, median_run, time_queue
from blockq.bench.workloads import DEFAULT_SHAPES, BenchRequest, OpenTable, Seeded, load_rows
from blockq.protocol.errors import SetupError
from blockq.protocol.fields import with_role
from blockq.settings.bench import BenchSettings
from blockq.supervisor.plan import Plan
from blockq.worker.model.machine import available_memory

log = logging.getLogger(__name__)

_FORMAT = 1
_WITH_LIMIT = {"labels", "scores", "json_schema", "stop", *with_role("sampling")}

Turns = dict[str, list[tuple[Run, dict[str, Any]]]]  # by engine: each run, with its settings


def compare(
    plan: Plan,
    settings: BenchSettings,
    sources: Sequence[str],
    drivers: Sequence[Driver],
    open_table: OpenTable,
) -> dict[str, Any]:
    """The report, ready for JSON."""
    subject = Subject.load(plan.engine)
    if drivers and subject.device != "cpu":
        raise SetupError("the peers run on the CPU; add --device cpu")
    workloads = _workloads(sources, settings, subject, open_table)
    takers = {name: _takers(name, rows, drivers) for name, rows in workloads.items()}
    if drivers and not any(takers.values()):
        raise SetupError("no peer has a means for these workloads; leave out the peers")
    on_this_cpu = subject.device == "cpu" and not plan.engine.upstream

    turns: dict[str, Turns] = {}
    tries: list[Peaks] = []
    free = available_memory()
    with ExitStack() as stack:
        longest = max((row.length for rows in workloads.values() for row in rows), default=0)
        peers = {each.name: stack.enter_context(subject.peer(each, longest)) for each in drivers}
        for name, rows in workloads.items():
            if peers:
                warn_if_crowded(free, available_memory())
            playing = [peers[taker] for taker in takers[name]]
            turns[name] = _take_turns(name, rows, plan, subject, playing, settings.rounds)
            if on_this_cpu and (now := Peaks.measure(subject.dtype, subject.threads)):
                tries.append(now)
    peaks = Peaks.best(tries) if tries else None
    report = {}
    for name, taken in turns.items():
        limit, why_not = _limit(taken, subject, peaks, plan.engine.speculate != "off")
        report[name] = {
            "requests": len(workloads[name]),
            "prompt_tokens": sum(len(row.tokens) for row in workloads[name]),
            "limit_seconds": limit,
            "no_limit": why_not,
            "engines": _engines(taken),
        }
    return {
        "format": _FORMAT,
        "model": plan.engine.model,
        "machine": describe_machine() | {"threads": subject.threads},
        "peaks": peaks and {"dtype": subject.dtype, **asdict(peaks)},
        "settings": asdict(settings),
        "workloads": report,
        "speedups": speedups(report),
    }


def speedups(workloads: Mapping[str, Any]) -> dict[str, Any]:
    """Each peer's time over blockq's, and that of whichever peer is fastest on a workload."""
    ratios: dict[str, dict[str, float]] = {}
    several_peers = any(len(workload["engines"]) > 2 for workload in workloads.values())
    for name, workload in workloads.items():
        seconds = {engine: figures["seconds"] for engine, figures in workload["engines"].items()}
        ours = seconds.pop(OURS)
        if seconds and several_peers:
            seconds["fastest peer"] = min(seconds.values())
        for peer, theirs in seconds.items():
            ratios.setdefault(peer, {})[name] = theirs / ours
    return {
        peer: {"workloads": each, "geometric_mean": statistics.geometric_mean(each.values())}
        for peer, each in ratios.items()
    }


def unbeaten(limit: float, turns: Turns) -> tuple[float | None, str | None]:
    """A time that any turn of any engine has beaten is no limit."""
    seconds, engine = min((run.seconds, engine) for engine in turns for run, _ in turns[engine])
    if seconds < limit:
        return None, f"{engine} was faster than the measured peaks allow"
    return limit, None


def warn_if_crowded(free_before: int, free_now: int) -> None:
    """A stopped peer keeps its memory, and blockq fits its KV cache into what is left."""
    if free_now < free_before / 2:
        log.warning(
            "the peers leave %.1f of %.1f GB free, which can shrink blockq's KV cache and slow "
            "any engine; give --kv-memory-mb, or run fewer peers at once",
            free_now / 1e9,
            free_before / 1e9,
        )


def _workloads(
    sources: Sequence[str], settings: BenchSettings, subject: Subject, open_table: OpenTable
) -> dict[str, list[BenchRequest]]:
    seeded = Seeded(subject.tokenizer, settings.workload_seed)
    workloads = {}
    if prompt := settings.prompt_tokens:
        lengths = (prompt, settings.output_tokens)
        subject.check(
            "--prompt-tokens", [BenchRequest([0], sum(lengths) - 1)]
        )  # before making them
        workloads["{}+{}".format(*lengths)] = seeded.fixed(settings.requests or 96, *lengths)
    for source in sources or (() if workloads else DEFAULT_SHAPES):
        name = source if Path(source).stem in workloads else Path(source).stem
        rows = load_rows(
            source, subject.tokenizer, settings.requests, settings.workload_seed, open_table
        )
        subject.check(source, rows)
        workloads[name] = rows
    if settings.rate:
        return {name: seeded.poisson(rows, settings.rate) for name, rows in workloads.items()}
    return workloads


def _takers(name: str, rows: Sequence[BenchRequest], drivers: Sequence[Driver]) -> list[str]:
    """The peers that have a means for all fields of a workload. The others sit it out."""
    fields, takers = _fields(rows), []
    for driver in drivers:
        if lacking := fields - driver.takes:
            log.warning("%s sits out %s, which has field %r", driver.name, name, min(lacking))
        else:
            takers.append(driver.name)
    return takers


def _limit(
    turns: Turns, subject: Subject, peaks: Peaks | None, speculating: bool
) -> tuple[float | None, str | None]:
    """Its seconds, or else why there is none."""
    ours = turns[OURS][0][0]
    if not peaks:
        return None, "the model does not run on this CPU, or the C kernels are missing"
    if subject.quantized or not (size := ModelSize.of(subject.config)):
        return None, "the model is not a dense, unquantized decoder"
    if unknown := _fields(ours.rows) - _WITH_LIMIT:
        return None, f"the arithmetic of field {min(unknown)!r} is not counted"
    limit = size.limit_seconds(ours.rows, needs_of(ours, subject), peaks, speculating=speculating)
    return unbeaten(limit, turns)


def _fields(rows: Sequence[BenchRequest]) -> set[str]:
    return {name for row in rows for name in row.extra}


def _take_turns(
    name: str,
    rows: list[BenchRequest],
    plan: Plan,
    subject: Subject,
    peers: Sequence[Peer],
    rounds: int,
) -> Turns:
    turns: Turns = {}

    def note(engine: str, run: Run, description: dict[str, Any]) -> None:
        log.info("%s, %s: %.2f s", name, engine, run.seconds)
        turns.setdefault(engine, []).append((run, description))

    for _ in range(rounds):
        with subject.pipeline(plan) as (pipeline, client):
            time_queue(client, [subject.warm_up_like(rows[0])])
            note(OURS, time_queue(client, rows), describe_pipeline(pipeline))
        for peer in peers:
            note(peer.name, peer.run(rows), peer.description)
    return turns


def _engines(turns: Turns) -> dict[str, Any]:
    engines = {}
    for engine, taken in turns.items():
        median = median_run(run for run, _ in taken)
        description = next(description for run, description in taken if run is median)
        rounds = {"seconds_of_each_round": [run.seconds for run, _ in taken]}
        engines[engine] = median.figures() | rounds | description
    return engines
