"""From a command's arguments to the rows of its input."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from blockq.cli.backends import Private
from blockq.cli.parser import Arguments
from blockq.producer.job.table.backend import RunBackend, can_chat
from blockq.producer.tables.prompts.read_steps import read_steps
from blockq.producer.tables.prompts.recipe import Recipe
from blockq.producer.tables.prompts.rows import Rows
from blockq.producer.tables.read.headers import split_names
from blockq.producer.tables.read.inputs import Input, Origin
from blockq.producer.tables.write.writers import choose_format
from blockq.settings.commands import ChatSettings, InputSettings, OutputSettings
from blockq.settings.engine import EngineSettings
from blockq.settings.steps import StepSettings


@contextmanager
def open_rows(
    origin: Origin,
    arguments: Arguments,
    defaults: Mapping[str, Any],
    backend: RunBackend | None = None,
) -> Iterator[Rows]:
    """`origin` is as for `Input`."""
    with Input(origin, arguments.read(InputSettings)) as table:
        yield read_rows(table, arguments, defaults, backend)


def read_rows(
    table: Input,
    arguments: Arguments,
    defaults: Mapping[str, Any],
    backend: RunBackend | None,
    template: str | None = None,
    limit: int | None = None,
) -> Rows:
    """`template` and `limit` take the place of the flags. Even a pipe can be read many times."""
    recipe = recipe_of(arguments, defaults, backend, template, limit)
    read = recipe.reader(partial(table.reader, keep_blank=recipe.embeds_prompts))
    return Rows(table.name, read, recipe)


def recipe_of(
    arguments: Arguments,
    defaults: Mapping[str, Any],
    backend: RunBackend | None,
    template: str | None = None,
    limit: int | None = None,
) -> Recipe:
    settings, output = arguments.read(InputSettings), arguments.read(OutputSettings)
    if template and template.startswith("@"):
        template = f"@{template}"  # it names no file
    keys = {**defaults, **arguments.given(ChatSettings), **arguments.given(StepSettings)} | {
        "template": template or settings.template,
        "image": settings.image,
        "column": output.column,
        "spread": output.spread,
        "data": split_names(settings.data),
        "fields": split_names(settings.fields),
    }
    steps = keys.pop("steps", None)
    return Recipe(
        steps=read_steps(steps, keys, flags=True),
        listed=steps is not None,
        limit=limit or settings.limit,
        embeds_prompts=choose_format(output).numbers_only,
        models=backend.names() if backend else (),
        can_chat=partial(can_chat, backend) if backend else Recipe.can_chat,
        own_model=isinstance(backend, Private) and "model" in arguments.given(EngineSettings),
    )
