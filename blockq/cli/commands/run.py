"""`blockq run`: a file of prompts, or one prompt."""

import json
import logging
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from blockq.cli.backends import Private, Shared
from blockq.cli.commands.requests import chat_settings, request_fields
from blockq.cli.commands.up import read_plan
from blockq.cli.parser import Arguments, Positional, command
from blockq.cli.rows import read_rows, with_step_models
from blockq.cli.run.one_prompt import answer_prompt
from blockq.cli.run.whole_file import answer_file, say_model
from blockq.cli.signals import interrupt_on_sigterm
from blockq.producer.job.output.place import earlier_output
from blockq.producer.sdk.client import Client
from blockq.producer.tables.prompts.chats import with_chat
from blockq.producer.tables.read.inputs import Input
from blockq.protocol.errors import SetupError
from blockq.protocol.fields import INPUT_FIELDS, POOLED_FIELDS, PROMPT_FIELDS
from blockq.settings.commands import (
    ChatSettings,
    InputSettings,
    JobSettings,
    OutputSettings,
    RequestSettings,
)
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
    JobSettings,
    RequestSettings,
    ChatSettings,
    *GROUPS.values(),
)
def run_command(arguments: Arguments) -> int:
    interrupt_on_sigterm()
    if detached := arguments.read(JobSettings).detach:
        from blockq.cli import kept

        kept.prepare_to_detach(arguments)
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
        plain = plain and arguments.read(JobSettings) == JobSettings()
        if one_prompt and plain and not templated:
            fields = with_chat(row | fields, chat_settings(arguments))
            return answer_prompt(fields, partial(_client, arguments, fields, cleanup))
        origin = json.dumps(row).encode() if one_prompt else arguments.file or "-"
        output = earlier_output(arguments.read(OutputSettings).output, arguments.file)
        source = cleanup.enter_context(Input(origin, settings, output))
        backend = _backend(arguments, fields, cleanup)
        if detached:
            return kept.detach(arguments, source, fields, backend)
        read = partial(read_rows, source, arguments, fields, backend)
        if arguments.read(OutputSettings).dry_run:
            from blockq.cli.run.dry_run import dry_run

            say_model(arguments)
            return dry_run(read, backend, read_plan(arguments).engine)
        return answer_file(arguments, source, read, backend)


def _client(arguments: Arguments, fields: dict[str, Any], cleanup: ExitStack) -> Client:
    backend = _backend(arguments, fields, cleanup)
    say_model(arguments)
    return backend.client()


def _backend(arguments: Arguments, fields: dict[str, Any], cleanup: ExitStack) -> Private | Shared:
    plan = read_plan(arguments)
    if plan.queue.redis:
        for name in filter(arguments.typed, _CHOOSE_THE_WEIGHTS):
            raise SetupError(f"with --redis, the running workers answer: give them {flag(name)}")
        given = (name for group in GROUPS.values() for name in arguments.given(group))
        if unused := [flag(name) for name in given if name != "model"]:
            log.warning("with --redis, the running workers decide; ignoring %s", ", ".join(unused))
        return Shared(plan.queue.redis, plan.queue.queue, cleanup)
    for name in filter(arguments.typed, ("name", "deadline")):
        raise SetupError(f"{flag(name)} is for a job in a queue's list: give --redis or --detach")
    if "prefix" in fields:
        raise SetupError("--prefix needs --redis, where `blockq prompt add` has stored the prompt")
    if plan.pipeline.workers == 0:
        raise SetupError("--workers must be at least 1 for `run`")
    if plan.engine.lora:
        log.info("a row picks an adapter by its `model`; for all rows, give its folder as --model")
    if plan.engine.free_slots is None:  # no chat can reach a private pipeline
        plan = replace(plan, engine=replace(plan.engine, free_slots=0))
    return Private(with_step_models(plan, arguments), cleanup)
