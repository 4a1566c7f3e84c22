"""How a route is declared, with its bound, and how a call finds its own."""

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal, NamedTuple

from starlette.responses import Response

from blockq.producer.gateway.wire import Refusal
from blockq.protocol.errors import Code, shown

Handler = Callable[..., Awaitable[Response]]  # of the Request, and of the path's parts by name


class Bound(NamedTuple):
    """A route's work goes through its `Visit`, or else it sets `at_once`."""

    body: Literal["small", "json", "file"] = "small"  # 64 KiB, --max-body-mb or --max-file-mb
    at_once: int | None = None  # calls of one tenant; its others wait


MODEL_CALL = Bound("json")  # `Visit.prepare` finds out its cost
LOOKUP = Bound()  # of one record, which is small or is weighed before it is read
SURVEY = Bound(at_once=2)  # of many records, up to a number that the route sets


class Route(NamedTuple):
    methods: tuple[str, ...]
    path: str  # `{name}` stands for one part, and `{name:path}` for the rest
    bound: Bound
    handle: Handler


class Router:
    def __init__(self) -> None:
        self.routes: list[Route] = []

    def add(self, name: str, bound: Bound) -> Callable[[Handler], Handler]:
        """A decorator. The name is the methods and the path, as in `GET HEAD /health`."""
        *methods, path = name.split()

        def declare(handle: Handler) -> Handler:
            self.routes.append(Route(tuple(methods), path, bound, handle))
            return handle

        return declare


class RouteTable:
    def __init__(self, routers: Iterable[Router]) -> None:
        self.routes = [route for router in routers for route in router.routes]
        self._patterns = [(_pattern(route.path), route) for route in self.routes]
        plain = (route for route in self.routes if "{" not in route.path)
        self._plain = {(method, route.path): route for route in plain for method in route.methods}

    def find(self, method: str, path: str) -> tuple[Route, dict[str, str]]:
        """With the named parts of the path. Raises Refusal."""
        if route := self._plain.get((method, path)):
            return route, {}
        fitting = [(one, found) for like, one in self._patterns if (found := like.fullmatch(path))]
        for route, found in fitting:
            if method in route.methods:
                return route, found.groupdict()
        if fitting:
            raise Refusal(405, Code.INVALID_REQUEST, "Method Not Allowed")
        raise Refusal(404, Code.NOT_FOUND, f"{method} {shown(path)} is not supported")


def _pattern(path: str) -> re.Pattern[str]:
    with_rest = re.sub(r"{(\w+):path}", r"(?P<\1>.*)", path.replace(".", r"\."))
    return re.compile(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", with_rest))
