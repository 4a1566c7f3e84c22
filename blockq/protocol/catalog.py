"""The models behind one address, and the rules by which a request finds its own.

A queue has a partition for each model: its own blocks, workers and counters. All other things are
shared. No other module interprets a request's `model`.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from blockq.protocol.errors import Code, InvalidRequest, bad_field, shown
from blockq.protocol.fields import Kind, wrong_model
from blockq.protocol.request import Request

# Of the model that is started without --extra-model. It is there before any worker has come, and
# gets the requests that name no model, and those that cannot be judged yet.
DEFAULT_PARTITION = ""
ANY_NAME = "*"  # as an alias

_LISTED = 20


class ServedModel(msgspec.Struct, frozen=True):
    """What a worker offers, or all the workers of a partition together."""

    name: str
    kinds: tuple[str, ...] = ()  # empty until a worker has loaded it
    adapters: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    identities: dict[str, str] = {}  # of the model and each adapter, by name
    chat: bool | None = None  # whether it has a chat template
    revision: str = ""  # the hub's commit, for a model that came from there
    precision: str = ""  # as it runs, such as "bfloat16, int8"; empty until a worker has loaded it
    format: int = 1

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.adapters


class Route(NamedTuple):
    partition: str
    name: str  # of the model or the adapter that answers
    adapter: str | None  # the same name, unless it is known to be the model's own
    identity: str = ""  # of what answers, as its results have it; empty until a worker has said
    chat: bool | None = None  # whether it has a chat template, once a worker has said


class Catalog:
    """`models` are by their partitions. It is empty until a worker has come."""

    def __init__(self, models: dict[str, ServedModel]) -> None:
        self.models = dict(sorted(models.items()))
        self.partitions = sorted({DEFAULT_PARTITION, *models})
        default = models.get(DEFAULT_PARTITION)
        self.default_name = default.name if default else ""
        self._routes = [
            _route_to(partition, model, name)
            for partition, model in self.models.items()
            for name in model.names
        ]
        self._own_routes = [route for route in self._routes if route.adapter is None]
        self._choose = lru_cache(256)(self._route)
        self._named = lru_cache(256)(self._routes_named)

    @property
    def names(self) -> list[str]:
        """Of models and adapters. The default model comes first."""
        return list(dict.fromkeys(route.name for route in self._routes))

    @property
    def aliases(self) -> list[str]:
        """Those that are names, and no model's or adapter's own."""
        given = dict.fromkeys(alias for model in self.models.values() for alias in model.aliases)
        return [alias for alias in given if alias not in (ANY_NAME, *self.names)]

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

    def partition_for(self, request: Request, served_now: bool = False) -> str:
        """Where a request waits. Raises InvalidRequest if it would wait in vain.

        A lone model may be just changing, and its successor may have other names. So there it is
        the worker who judges the name, unless the caller knows that one is at work: `served_now`.
        """
        if len(self.partitions) > 1:
            return self.route(request).partition
        if served_now and request.model is not None:
            self.check_name(request.model)
        return DEFAULT_PARTITION

    def adapter_for(self, request: Request, partition: str, offer: ServedModel) -> str | None:
        """What answers in the worker that has the request: an adapter, or None for its model.

        Raises InvalidRequest.
        """
        if request.model in offer.adapters:
            return request.model
        if request.model in (None, offer.name):
            return None
        route = self.route(request)
        if route.partition == partition and route.adapter in (None, *offer.adapters):
            return route.adapter
        cure = "give all of a model's workers the same --lora" if route.adapter else "send it again"
        problem = f"is {shown(request.model)}, which the worker that got it does not have"
        raise bad_field("model", f"{problem}; {cure}", Code.MODEL_NOT_FOUND)

    def answering(self, request: Request | None) -> str:
        """The name to put into a reply."""
        try:
            name = self.route(request).name if request else ""
        except InvalidRequest:
            name = ""
        return name if name in self.names else self.default_name

    def _routes_named(self, name: str) -> list[Route]:
        """A whole name counts first, then an alias, which models may share, then a last part."""
        found = self.find(name)
        if found and found.name == name:
            return [found]
        return self._aliased(name) or ([found] if found else self._aliased(ANY_NAME))

    def _aliased(self, alias: str) -> list[Route]:
        return [r for r in self._own_routes if alias in self.models[r.partition].aliases]

    def _kinds(self, route: Route) -> tuple[str, ...]:
        return self.models[route.partition].kinds

    def _route(self, name: str | None, kind: Kind, field: str) -> Route:
        named = self._own_routes if name is None else self._named(name)
        able = [route for route in named if kind in self._kinds(route)]
        # A model that is still loading may turn out to be the one.
        possible = able or [route for route in named if not self._kinds(route)]
        if name is None:
            is_clear = bool(able) and kind != "generate"
        else:
            is_clear = bool(self.find(name) or (possible and name in self.aliases))
        if not (self.default_name or is_clear):  # its worker has yet to say its names
            return Route(DEFAULT_PARTITION, name or "", name)
        if name is not None:
            self.check_name(name)
        if not possible:
            others = _names([route for route in self._routes if kind in self._kinds(route)])
            field = "model" if others else field
            raise wrong_model(named[0].name, self._kinds(named[0]), kind, field, others)
        # Some engines take every kind, and a model that is made for this one is the better guess.
        choices = [route for route in able if "generate" not in self._kinds(route)] or possible
        if choices[1:] and choices[0].partition != DEFAULT_PARTITION:
            problem = "is needed, to" if name is None else f"is {shown(name)}, which does not"
            raise bad_field("model", f"{problem} choose among {_listed(_names(choices))}")
        return choices[0]


def _route_to(partition: str, model: ServedModel, name: str) -> Route:
    adapter = None if name == model.name else name
    return Route(partition, name, adapter, model.identities.get(name, ""), model.chat)


def _names(routes: Sequence[Route]) -> list[str]:
    return [route.name for route in routes]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if names[_LISTED:] else ""
    return ", ".join(map(repr, names[:_LISTED])) + more


def _short(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].lower()
