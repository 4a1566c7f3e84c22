"""`blockq run`: a file of prompts, or one prompt."""

import json
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from blockq.cli.backends import Private, Shared
from blockq.cli.commands.requests import chat_settings, print_stream, request_fields
from blockq.cli.commands.up import read_plan, say_default_model
from blockq.cli.dry_run import dry_run
from blockq.cli.output import print_json, print_text
from blockq.cli.parser import Arguments, Positional, command
from blockq.cli.progress import progress, summarise
from blockq.cli.rows import read_rows
from blockq.cli.signals import interrupt_on_sigterm
from blockq.producer.job.table.outputs import earlier_output, open_output
from blockq.producer.job.table.run import TableRun
from blockq.producer.sdk.core import succeeded
from blockq.producer.tables.prompts.chats import with_chat
from blockq.producer.tables.prompts.rows import Finished, Rows
from blockq.producer.tables.read.inputs import Input
from blockq.producer.tables.unusable import judged
from blockq.producer.tables.write.writers import choose_format, open_writer
from blockq.protocol.errors import BlockqError, SetupError
from blockq.protocol.fields import INPUT_FIELDS, POOLED_FIELDS, PROMPT_FIELDS
from blockq.protocol.request import parse_request
from blockq.protocol.result import variants
from blockq.settings.commands import (
    ChatSettings,
    InputSettings,
    LogSettings,
    OutputSettings,
    RequestSettings,
)
from blockq.settings.folders import state_dir
from blockq.settings.queue import QueueSettings
from blockq.settings.steps import StepSettings
from blockq.settings.variables import flag
from blockq.supervisor.plan import GROUPS

log = logging.getLogger(__name__)

_OF_ONE_ROW = (*PROMPT_FIELDS, "id")
_CHOOSE_THE_WEIGHTS = ("lora", "upstream", "quantize", "dtype")


@command(
    Positional(
        "file",
        "FILE",
        "*",
        "JSONL, OpenAI Batch JSONL, CSV, TSV, JSON, text, Parquet, Arrow or xlsx; a folder, "
        "glob or URL of them; or `-` for stdin",
    ),
    InputSettings,
    OutputSettings,
    StepSettings,
    RequestSettings,
    ChatSettings,
    *GROUPS.values(),
)
def run_command(arguments: Arguments) -> int:
    interrupt_on_sigterm()
    fields, settings = request_fields(arguments), arguments.read(InputSettings)
    if not arguments.read(QueueSettings).redis:
        fields.pop("model", None)  # it is the model to load
    row = {name: fields.pop(name) for name in _OF_ONE_ROW if name in fields}
    texts = [name for name in POOLED_FIELDS if name in fields]
    # With no FILE they are the text itself, unless they are templates for standard input.
    templated = settings.template or settings.image or arguments.read(StepSettings).steps
    if not (arguments.file or templated or any("{" in fields[name] for name in texts)):
        row |= {name: fields.pop(name) for name in texts}
    one_prompt = not row.keys().isdisjoint(INPUT_FIELDS)
    if row and (arguments.file or not one_prompt):
        raise SetupError(
            f"{flag(next(iter(row)))} is for one prompt, not for a FILE; see --template"
        )
    if not (row or arguments.file) and sys.stdin.isatty():
        raise SetupError("give a FILE, or --prompt TEXT (see `blockq run --help`)")
    with ExitStack() as cleanup:
        plain = arguments.read(OutputSettings) in (OutputSettings(), OutputSettings(overwrite=True))
        plain = plain and arguments.read(StepSettings) == StepSettings()
        if one_prompt and plain and not templated:
            return _answer(arguments, row | fields, cleanup)
        origin = json.dumps(row).encode() if one_prompt else arguments.file or "-"
        output = earlier_output(arguments.read(OutputSettings).output)
        source = cleanup.enter_context(Input(origin, settings, output))
        backend = _backend(arguments, fields, cleanup)
        read = partial(read_rows, source, arguments, fields, backend)
        if arguments.read(OutputSettings).dry_run:
            _say_model(arguments)
            return dry_run(read, backend, read_plan(arguments).engine)
        return _answer_file(arguments, source, read, backend)


def _answer(arguments: Arguments, fields: dict[str, Any], cleanup: ExitStack) -> int:
    fields = with_chat(fields, chat_settings(arguments))
    request = parse_request(fields)  # before a model is loaded
    live = request.n == 1 and not request.labels and fields.get("stream", sys.stdout.isatty())
    # These have more to show than a text.
    as_json = (
        request.kind != "generate" or request.callable_tools or request.uses("prompt_logprobs")
    )
    live = live and not as_json
    backend = _backend(arguments, fields, cleanup)
    _say_model(arguments)
    client = backend.client()
    fields["stream"] = bool(live)
    handle = client.submit(**fields)
    client.flush()
    try:
        result = succeeded(judged(request, print_stream(handle) if live else handle.result()))
        if as_json:
            print_json(result.to_dict())
        elif not live:
            for variant in variants(result):
                print_text(variant["text"])
    except (KeyboardInterrupt, BrokenPipeError):
        with suppress(BlockqError):
            handle.cancel()
        raise
    return 0


def _answer_file(
    arguments: Arguments, source: Input, read: Callable[..., Rows], backend: Private | Shared
) -> int:
    settings, logging_settings = arguments.read(OutputSettings), arguments.read(LogSettings)
    form, rows, refusal = choose_format(settings), read(), None
    writer = open_writer(settings, rows, source)
    _say_model(arguments)
    # Lines that go to the terminal would tear the bar, and show the progress by themselves.
    bar = sys.stderr.isatty() and (bool(settings.output) or not sys.stdout.isatty())
    with open_output(settings, source, form.whole, state_dir() / "runs") as output:
        finished_rows, limit = output.journal.finished_rows, arguments.read(InputSettings).limit
        if limit and limit <= rows.count < finished_rows and not settings.overwrite:
            # A finished output is never shortened. It can stay only if it is this command's own.
            kept = f"{settings.output} is finished, with {finished_rows:,} rows"
            log.info("%s, which --limit leaves in place", kept)
            refusal = SetupError(f"{kept}; for a trial of fewer, give another name, or --overwrite")
            rows = read(limit=finished_rows)
            writer = open_writer(settings, rows, source)
        output.rows = rows.count

        def deliver(finished: Finished, model: str) -> None:
            output.write(writer.add(finished, model))

        run = TableRun(rows, deliver, output.journal, backend, refusal)
        try:
            with progress(rows.count, bar and logging_settings.log_format == "text") as report:
                run.run(report)
        except BrokenPipeError:
            run.abandon()
            raise
        except KeyboardInterrupt:
            stopped = "stopped at %d of %d rows; the same command goes on"
            log.warning(stopped, run.tally.finished, rows.count)
            raise
        for data in writer.end():
            output.write(data)
    summarise(run.tally)
    return 1 if run.tally.failed else 0


def _say_model(arguments: Arguments) -> None:
    if not arguments.read(QueueSettings).redis:
        say_default_model(arguments)


def _backend(arguments: Arguments, fields: dict[str, Any], cleanup: ExitStack) -> Private | Shared:
    plan = read_plan(arguments)
    if plan.queue.redis:
        for name in filter(arguments.typed, _CHOOSE_THE_WEIGHTS):
            raise SetupError(f"with --redis, the running workers answer: give them {flag(name)}")
        given = (name for group in GROUPS.values() for name in arguments.given(group))
        if unused := [flag(name) for name in given if name != "model"]:
            log.warning("with --redis, the running workers decide; ignoring %s", ", ".join(unused))
        return Shared(plan.queue.redis, plan.queue.queue, cleanup)
    if "prefix" in fields:
        raise SetupError("--prefix needs --redis, where `blockq prompt add` has stored the prompt")
    if plan.pipeline.workers == 0:
        raise SetupError("--workers must be at least 1 for `run`")
    if plan.engine.lora:
        log.info("a row picks an adapter by its `model`; for all rows, give its folder as --model")
    return Private(plan, cleanup)
