"""`blockq bench`: the benchmark, on the user's own model, machine and files."""

import json
import logging
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from blockq.bench.peers import find_drivers
from blockq.bench.workloads import DEFAULT_SHAPES, SHAPES
from blockq.cli.backends import Private
from blockq.cli.commands.requests import request_fields
from blockq.cli.commands.up import read_plan, say_default_model
from blockq.cli.output import print_text
from blockq.cli.parser import Arguments, Only, Positional, command
from blockq.cli.rows import open_rows
from blockq.cli.signals import interrupt_on_sigterm
from blockq.protocol.errors import SetupError
from blockq.protocol.fields import FIELDS, PROMPT_FIELDS, with_role
from blockq.settings.bench import BenchSettings
from blockq.settings.commands import ChatSettings, InputSettings, RequestSettings
from blockq.settings.extras import missing_extra, require_extra
from blockq.settings.queue import QueueSettings
from blockq.settings.variables import flag
from blockq.supervisor.plan import GROUPS, Plan

log = logging.getLogger(__name__)

_NOT_TIMED = (*PROMPT_FIELDS, *with_role("address"), "model", "prefix")
_OF_FILES = (InputSettings, RequestSettings, ChatSettings)


@command(
    Positional(
        "sources",
        "WORKLOAD",
        "*",
        f"whatever `blockq run` reads, or a shape to make up: {', '.join(SHAPES)} "
        f"(default: {' '.join(DEFAULT_SHAPES)})",
    ),
    BenchSettings,
    InputSettings,
    Only(RequestSettings, FIELDS.keys() - _NOT_TIMED),
    ChatSettings,
    *GROUPS.values(),
)
def bench_command(arguments: Arguments) -> int:
    interrupt_on_sigterm()
    settings, plan = arguments.read(BenchSettings), _plan(arguments)
    drivers = find_drivers(settings)
    files, defaults = set(arguments.sources) - SHAPES.keys(), request_fields(arguments)
    defaults.pop("model", None)  # it is the model to load
    for source in files:
        if source.isalnum() and not Path(source).exists():
            raise SetupError(f"{source!r} is neither a file nor one of {', '.join(SHAPES)}")
    given = (name for group in _OF_FILES for name in arguments.given(group))
    unused = [flag(name) for name in given if name != "model"]
    if unused and not files:
        log.warning("made-up workloads are fixed; ignoring %s", ", ".join(unused))
    require_extra("bench", "the benchmark", "torch", "transformers")
    folder = Path(settings.report_dir)
    folder.mkdir(parents=True, exist_ok=True)
    say_default_model(arguments)

    from blockq.bench.compare import compare
    from blockq.bench.report import markdown

    backend = Private(plan, ExitStack())  # it is only asked about the model, and never started
    open_table = partial(open_rows, arguments=arguments, defaults=defaults, backend=backend)
    report = compare(plan, settings, arguments.sources, drivers, open_table)
    print_text(markdown(report))
    (folder / "bench.json").write_text(json.dumps(report, indent=1) + "\n")
    if find_spec("matplotlib"):
        from blockq.bench.plots import save_plots

        save_plots(report, folder)
    else:
        log.warning("%s", missing_extra("bench", "drawing the plots", "matplotlib"))
    log.info("the report is in %s", folder)
    return 0


def _plan(arguments: Arguments) -> Plan:
    plan = read_plan(arguments)
    if plan.pipeline.workers == 0:
        raise SetupError("the benchmark starts its own workers, so --workers must be at least 1")
    if plan.queue.redis and "queue" not in arguments.given(QueueSettings):
        # Its workers must not take the requests of a queue that is in use.
        return replace(plan, queue=replace(plan.queue, queue=f"bench-{os.urandom(4).hex()}"))
    return plan
