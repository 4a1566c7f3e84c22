"""Checks and times the CUDA path on random weights, within ten minutes. Needs no network.

The most telling parts come first, and each figure is saved at once. A part that crashes or hangs
costs only itself: a new process goes on with the next. Exits with 1 if a check or a part fails.
"""

import argparse
import faulthandler
import multiprocessing
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.common.figures import Figure, Report
from benchmarks.gpu import shapes
from benchmarks.gpu.workloads import BACKLOGS, WAYS
from blockq.protocol.errors import SetupError

PLAN = (
    ("0.6b", "check decode"),
    ("8b", "check decode backlog"),
    ("mixture", "check"),
    ("embedder", "check"),
    ("8b-fp8", "check decode"),
    ("hybrid", "check"),
    ("gemma", "check"),
    ("0.6b", "attention graphs backlog"),
    ("8b", "vllm"),
)


def run_parts(parts, measure, report, seconds, part_seconds, start_method="spawn"):
    """`measure(parts)` yields each part's figures, and None after each. Returns those not done."""
    context, deadline = multiprocessing.get_context(start_method), time.monotonic() + seconds
    parts = list(parts)
    while parts and time.monotonic() < deadline:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_measure, args=(measure, parts, writer))
        with reader:
            with writer:
                child.start()
            try:
                cause = _follow(reader, parts, report, deadline, part_seconds)
            except EOFError:
                child.join(5)
                cause = f"its process ended with status {child.exitcode}"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.kill()
                child.join()
        if cause:
            report.add(_outcome(parts.pop(0), cause))
    return parts


def _measure(measure, parts, writer):
    os.setpgrp()  # so that a compiler or a peer ends with it
    faulthandler.enable(sys.__stderr__)
    try:
        for figure in measure(parts):
            writer.send(figure)
    except (Exception, SystemExit) as error:  # the GPU may be of no more use to this process
        traceback.print_exc()
        writer.send(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")


def _follow(reader, parts, report, deadline, part_seconds):
    """Removes the parts that end. Returns why the next one does not, unless the time is up."""
    began = time.monotonic()
    while parts:
        if not reader.poll(max(min(deadline, began + part_seconds) - time.monotonic(), 0)):
            return "" if deadline < began + part_seconds else f"it took over {part_seconds:g} s"
        if isinstance(message := reader.recv(), str):
            return message
        if message:
            report.add(replace(message, what=f"{parts[0][0]}: {message.what}"))
        else:
            report.forget(_outcome(parts.pop(0), "").what)
            began = time.monotonic()
    return ""


def _outcome(part, cause):
    return Figure(f"{part[0]}: the part `{part[1]}` broke off", 1, cause, failed=True)


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=shapes.NAMES, help="only these")
    parser.add_argument("--parts", nargs="+", choices=shapes.PARTS, help="only these")
    parser.add_argument("--backlogs", nargs="+", choices=BACKLOGS, default=["210+32", "1000+256"])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["sampled"])
    parser.add_argument("--requests", type=int, default=512, help="in each backlog")
    parser.add_argument("--seconds", type=float, default=540, help="for everything")
    parser.add_argument(
        "--part-seconds", type=float, default=180, help="then a part counts as hung"
    )
    parser.add_argument("--vllm-python", help="the Python of an environment that has vLLM")
    parser.add_argument("--out", type=Path, default=Path("blockq-bench"), help="for gpu.json")
    return parser.parse_args(arguments)


def chosen_parts(wanted, names):
    """Each is a shape and the name of a part."""
    if wanted:
        offered = [(shape, name) for shape in wanted for name in names or ["check"]]
        return [(shape, name) for shape, name in offered if name in shapes.parts_of(shape)]
    planned = [(shape, name) for shape, own in PLAN for name in own.split()]
    return [(shape, name) for shape, name in planned if not names or name in names]


def main():
    given = parse_arguments()
    try:
        report = Report(given.out / "gpu.json", shapes.describe_machine())
    except SetupError as error:
        raise SystemExit(f"{error}. For a trial, give TRITON_INTERPRET=1 --shapes tiny") from None
    parts, measure = chosen_parts(given.shapes, given.parts), partial(shapes.measure, given)
    if left := run_parts(parts, measure, report, given.seconds, given.part_seconds):
        print(f"The time ran out before: {', '.join(map(' '.join, left))}\n")
    report.end()
