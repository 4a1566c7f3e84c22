"""What answers the rows of a run, and a running queue as such."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, Protocol

from blockq.producer.sdk.core import Core
from blockq.producer.tables.prompts.recipe import Recipe
from blockq.protocol import codec
from blockq.protocol.catalog import DEFAULT_PARTITION, Catalog, Route
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.fields import INPUTS, Kind, Priority, kind_of
from blockq.protocol.request import Request
from blockq.store.queue.crowd import Crowd, crowd_in
from blockq.store.queue.models import read_catalog


class RunBackend(Protocol):
    outlives_run: bool  # whether rows go on when the run has gone
    precision: str  # the settings that change the answers of the same weights

    def connect(self) -> Core:
        """The same each time. A private pipeline starts at the first call."""

    def check(self) -> None:
        """Raises if waiting has become pointless."""

    def model(self) -> str:
        """Empty while it is not known."""

    def names(self) -> list[str]:
        """Of the models and adapters that are served."""

    def catalog(self, fresh: bool = False) -> Catalog:
        """Empty while it is not known. It changes only when it is read `fresh`."""

    def prefix_digest(self, name: str) -> str: ...


class QueueBackend:
    """`check` raises if waiting has become pointless. By default, workers may come at any time."""

    outlives_run, precision = True, ""

    def __init__(self, core: Core, check: Callable[[], None] = lambda: None) -> None:
        self._core, self._check = core, check
        self._catalog: Catalog | None = None

    def connect(self) -> Core:
        return self._core

    def check(self) -> None:
        self._check()

    def model(self) -> str:
        return self.catalog().default_name

    def names(self) -> list[str]:
        return self.catalog().names

    def catalog(self, fresh: bool = False) -> Catalog:
        if fresh or self._catalog is None:
            link = self._core.link
            self._catalog = link.retry(lambda: read_catalog(link))
        return self._catalog

    def prefix_digest(self, name: str) -> str:
        return self._prefix_digests.get(name, "")

    @cached_property
    def _prefix_digests(self) -> dict[str, str]:
        texts = self._core.list_prompts()
        return {name: codec.digest(text.encode()) for name, text in texts.items()}


def route_of(backend: RunBackend, request: Request) -> Route:
    """Where there is none, it says nothing, and the queue gives the row its error."""
    return _route(backend.catalog(), request.model, request.kind)


@lru_cache(256)
def _route(catalog: Catalog, model: str | None, kind: Kind = "generate") -> Route:
    inputs: dict[str, Any] = {INPUTS[kind][0]: ""}
    try:
        return catalog.route(Request(model=model, **inputs))
    except InvalidRequest:
        return Route(DEFAULT_PARTITION, "", None)


def can_chat(backend: RunBackend, model: str | None) -> bool:
    """Most models can, so that is the guess until a worker has said."""
    return _route(backend.catalog(), model).chat is not False


def check_models(backend: RunBackend, recipe: Recipe) -> None:
    """A step whose model is not served would fail in every row, after the steps before it."""
    catalog = backend.catalog()
    for step in recipe.steps if recipe.listed and catalog.default_name else ():
        if name := step.defaults.get("model"):
            with recipe.naming(step):
                catalog.check_name(name)


def crowds(backend: RunBackend, recipe: Recipe, priority: Priority, tenant: str) -> list[Crowd]:
    """For each model of the recipe."""
    link = backend.connect().link
    asked = {(step.defaults.get("model"), kind_of(step.defaults)) for step in recipe.steps}
    partitions = {_route(backend.catalog(), *each).partition for each in asked}
    return [crowd_in(link, each, priority, tenant) for each in partitions]
