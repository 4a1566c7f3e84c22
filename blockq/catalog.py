"""The models behind one address, and the rules by which a request finds its own."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from blockq.errors import Code, InvalidRequest, bad_field, shown
from blockq.kinds import Kind, wrong_model
from blockq.request import Request

log = logging.getLogger(__name__)

_LISTED, _TOLD = 20, 100
_told: set[str] = set()  # the strange names that this process has logged


class Model(msgspec.Struct, frozen=True):
    """What the workers of one queue serve."""

    name: str
    kinds: tuple[str, ...] = ()  # empty until a worker has loaded it
    adapters: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    identities: dict[str, str] = {}  # of the model and each adapter, by name
    chat: bool | None = None  # whether it has a chat template
    format: int = 1

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.adapters


class Route(NamedTuple):
    place: str  # the model's queue: empty for the first model, see `Keys`
    name: str  # of the model or the adapter that answers
    asked: str | None  # what `model` must be in that queue: None, but for an adapter
    identity: str = ""  # of what answers, as its results have it; empty until a worker has said
    chat: bool | None = None  # whether it has a chat template, once a worker has said


class Catalog:
    """`models` are by their places. It is empty until a worker has come."""

    def __init__(self, models: dict[str, Model]) -> None:
        self.models = dict(sorted(models.items()))
        self._routes = [
            _route_to(place, model, name)
            for place, model in self.models.items()
            for name in model.names
        ]
        self._choose = lru_cache(256)(self._route)

    @property
    def names(self) -> list[str]:
        """Of models and adapters. The first model comes first."""
        return list(dict.fromkeys(route.name for route in self._routes))

    @property
    def first(self) -> str:
        return self.models[""].name if "" in self.models else ""

    @property
    def places(self) -> list[str]:
        """The first queue is always there."""
        return list(dict.fromkeys(["", *self.models]))

    @property
    def several(self) -> bool:
        return any(self.models)

    def find(self, name: str) -> Route | None:
        """By its whole name, or else by what follows the last slash, if that is one model's."""
        whole = [route for route in self._routes if route.name == name]
        short = [route for route in self._routes if _short(route.name) == name.lower()]
        return whole[0] if whole else short[0] if len(short) == 1 else None

    def route(self, request: Request) -> Route:
        """Raises InvalidRequest."""
        return self._choose(request.model, request.kind, min(request.inputs, default="model"))

    def routed(self, request: Request) -> tuple[Route, Request]:
        """With `model` as the route has it. It says so once if the name was not a model's."""
        route, name = self.route(request), request.model
        if name == route.asked:
            return route, request
        if name is not None and name not in _told and len(_told) < _TOLD and not self.find(name):
            _told.add(name)
            log.warning("no model is named %s, so %r answers in its place", shown(name), route.name)
        return route, msgspec.structs.replace(request, model=route.asked)

    def answering(self, request: Request | None) -> str:
        """The name to put into a reply."""
        try:
            name = self.route(request).name if request else ""
        except InvalidRequest:
            name = ""
        return name if name in self.names else self.first

    def _route(self, name: str | None, kind: Kind, field: str) -> Route:
        able = [route for route in self._routes if kind in self.models[route.place].kinds]
        # A model that is still loading may turn out to be the one.
        possible = able or [route for route in self._routes if not self.models[route.place].kinds]
        if name is not None and (named := self.find(name)):
            if self.models[named.place].kinds and named not in able:
                raise self._wrong_kind(named, kind, "model" if able else field, able)
            return named
        if not self.first and (name is not None or kind == "generate" or not able):
            return Route("", name or "", name)  # the first model's worker has yet to say its names
        if name is not None:
            generating = [r for r in self._routes if "generate" in self.models[r.place].kinds]
            if len(possible) > 1 or len(generating) > 1:
                problem = f"is {shown(name)}, which is not served; the models are"
                raise bad_field("model", f"{problem} {_listed(self.names)}", Code.MODEL_NOT_FOUND)
        if not possible:
            raise self._wrong_kind(self._routes[0], kind, field, [])
        # Some engines take every kind, and a model that is made for this one is the better guess.
        special = [r for r in able if "generate" not in self.models[r.place].kinds]
        choices = [r for r in special or possible if r.name == self.models[r.place].name]
        if choices[0].place and choices[1:]:
            raise bad_field("model", f"is needed, to choose among {_listed(_names(choices))}")
        return choices[0]

    def _wrong_kind(
        self, route: Route, kind: Kind, field: str, able: Sequence[Route]
    ) -> InvalidRequest:
        return wrong_model(route.name, self.models[route.place].kinds, kind, field, _names(able))


def _route_to(place: str, model: Model, name: str) -> Route:
    asked = None if name == model.name else name
    return Route(place, name, asked, model.identities.get(name, ""), model.chat)


def _names(routes: Sequence[Route]) -> list[str]:
    return [route.name for route in routes]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if names[_LISTED:] else ""
    return ", ".join(map(repr, names[:_LISTED])) + more


def _short(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].lower()
