"""The models behind one address, and the rules by which a request finds its own."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from blockq.protocol.errors import Code, InvalidRequest, bad_field, shown
from blockq.protocol.kinds import Kind, wrong_model
from blockq.protocol.request import Request
from blockq.settings.engine import ANY_NAME

_LISTED = 20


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
    def aliases(self) -> list[str]:
        """Those that are names, and no model's or adapter's own."""
        given = dict.fromkeys(alias for model in self.models.values() for alias in model.aliases)
        return [alias for alias in given if alias not in (ANY_NAME, *self.names)]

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

    def serves(self, name: str) -> bool:
        return bool(self._named(name))

    def check_name(self, name: str) -> None:
        """Raises InvalidRequest unless it is served."""
        if self.serves(name):
            return
        names = [*self.names, *self.aliases]
        served = f"the served names are {_listed(names)}" if names else "no worker has come yet"
        raise bad_field(
            "model",
            f"is {shown(name)}, which is not served; {served}. To have a model answer to that "
            "name, start its worker with --alias, or with --lora if it is an adapter",
            Code.MODEL_NOT_FOUND,
        )

    def route(self, request: Request) -> Route:
        """Raises InvalidRequest."""
        return self._choose(request.model, request.kind, min(request.inputs, default="model"))

    def answering(self, request: Request | None) -> str:
        """The name to put into a reply."""
        try:
            name = self.route(request).name if request else ""
        except InvalidRequest:
            name = ""
        return name if name in self.names else self.first

    def _named(self, name: str) -> list[Route]:
        """A whole name counts first, then an alias, which models may share, then a last part."""
        found = self.find(name)
        if found and found.name == name:
            return [found]
        return self._aliased(name) or ([found] if found else self._aliased(ANY_NAME))

    def _aliased(self, alias: str) -> list[Route]:
        own = (route for route in self._routes if route.asked is None)
        return [route for route in own if alias in self.models[route.place].aliases]

    def _route(self, name: str | None, kind: Kind, field: str) -> Route:
        own = [route for route in self._routes if route.asked is None]
        named = own if name is None else self._named(name)
        able = [route for route in named if kind in self.models[route.place].kinds]
        # A model that is still loading may turn out to be the one.
        possible = able or [route for route in named if not self.models[route.place].kinds]
        if name is None:
            is_clear = bool(able) and kind != "generate"
        else:
            is_clear = bool(self.find(name) or (possible and name in self.aliases))
        if not (self.first or is_clear):
            return Route("", name or "", name)  # the first model's worker has yet to say its names
        if name is not None:
            self.check_name(name)
        if not possible:
            others = [route for route in self._routes if kind in self.models[route.place].kinds]
            raise self._wrong_kind(named[0], kind, "model" if others else field, others)
        # Some engines take every kind, and a model that is made for this one is the better guess.
        choices = [r for r in able if "generate" not in self.models[r.place].kinds] or possible
        if choices[0].place and choices[1:]:
            problem = "is needed, to" if name is None else f"is {shown(name)}, which does not"
            raise bad_field("model", f"{problem} choose among {_listed(_names(choices))}")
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
