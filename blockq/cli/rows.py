"""From a command's arguments to the rows of its input."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from blockq.cli.backends import Private
from blockq.cli.commands.requests import chat_settings
from blockq.cli.parser import Arguments
from blockq.producer.job.table.backend import RunBackend, can_chat
from blockq.producer.tables.prompts.rows import Recipe, Rows
from blockq.producer.tables.read.headers import split_names
from blockq.producer.tables.read.inputs import Input, Origin
from blockq.producer.tables.read.source import text_or_file
from blockq.producer.tables.write.writers import choose_format
from blockq.settings.commands import InputSettings, OutputSettings
from blockq.settings.engine import EngineSettings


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
    settings = arguments.read(InputSettings)
    by_position = choose_format(arguments.read(OutputSettings)).numbers_only
    recipe = Recipe(
        template=template or text_or_file("--template", settings.template),
        image=settings.image,
        chat=chat_settings(arguments),
        defaults=defaults,
        data=split_names(settings.data),
        fields=split_names(settings.fields),
        limit=limit or settings.limit,
        embeds_prompts=by_position,
        models=backend.names() if backend else (),
        can_chat=partial(can_chat, backend) if backend else Recipe.can_chat,
        own_model=isinstance(backend, Private) and "model" in arguments.given(EngineSettings),
    )
    read = table.reader(recipe.templates().needed(), keep_blank=by_position)
    return Rows(table.name, read, recipe)
