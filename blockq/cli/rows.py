"""From a command's arguments to the rows of its input."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from blockq.cli.backends import Private
from blockq.cli.parser import Arguments
from blockq.producer.job.table.backend import RunBackend, can_chat
from blockq.producer.tables.prompts.read_steps import RecipeFile, load_recipe, read_steps
from blockq.producer.tables.prompts.recipe import Recipe
from blockq.producer.tables.prompts.rows import Rows
from blockq.producer.tables.read.headers import split_names
from blockq.producer.tables.read.inputs import Input, Origin
from blockq.producer.tables.write.writers import choose_format
from blockq.protocol.catalog import DEFAULT_PARTITION, Catalog, ServedModel
from blockq.settings.commands import ChatSettings, InputSettings, OutputSettings
from blockq.settings.engine import EngineSettings
from blockq.settings.steps import StepSettings
from blockq.supervisor.plan import Plan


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
    steps = keys.pop("steps", None) and _recipe_file(arguments)
    return Recipe(
        steps=read_steps(steps or None, keys, flags=True),
        listed=bool(steps),
        limit=limit or settings.limit,
        embeds_prompts=choose_format(output).numbers_only,
        models=backend.names() if backend else (),
        can_chat=partial(can_chat, backend) if backend else Recipe.can_chat,
        own_model=isinstance(backend, Private) and "model" in arguments.given(EngineSettings),
    )


def with_step_models(plan: Plan, arguments: Arguments) -> Plan:
    """A run that has no queue loads each model that a step names, and no other."""
    if not (file := _recipe_file(arguments)):
        return plan
    engine = plan.engine
    named = [step.defaults.get("model") for step in read_steps(file, {})]
    own = ServedModel(engine.model, adapters=tuple(engine.adapters), aliases=engine.aliases)
    known = Catalog({DEFAULT_PARTITION: own})
    others = [name for name in named if isinstance(name, str) and name and not known.serves(name)]
    return plan.serving(others if len(others) == len(named) else [engine.model, *others])


def _recipe_file(arguments: Arguments) -> RecipeFile | None:
    """It is read once, since it may be a pipe, or be saved again while the job runs."""
    if not hasattr(arguments, "recipe_file"):
        name = arguments.read(StepSettings).steps
        arguments.recipe_file = load_recipe(name) if name else None
    file: RecipeFile | None = arguments.recipe_file
    return file
