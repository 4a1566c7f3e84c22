"""Settles which of a worker's names a request means."""

import time

import msgspec

from blockq.protocol.catalog import Catalog
from blockq.protocol.errors import Code, bad_field, shown
from blockq.protocol.request import Request
from blockq.store.link import Link
from blockq.store.queue.models import read_catalog
from blockq.worker.engine.contract import EngineInfo

_FRESH_SECONDS = 1.0


class OwnName:
    """A request has the name that its sender gave, which may be short, an alias, or nobody's."""

    def __init__(self, link: Link, info: EngineInfo) -> None:
        self._link, self._info = link, info
        self._catalog, self._read_at = Catalog({}), float("-inf")

    def settled(self, request: Request, accepted_at: float) -> Request:
        """With an adapter's name in `model`, or None. Raises InvalidRequest."""
        info = self._info
        if request.model is None or request.model in info.adapters:
            return request
        if request.model == info.model:
            return msgspec.structs.replace(request, model=None)
        # A name that another worker brought before the request came must be known here.
        if self._read_at <= max(accepted_at + 0.001, (now := time.monotonic()) - _FRESH_SECONDS):
            self._catalog, self._read_at = read_catalog(self._link), now
        route = self._catalog.route(request)
        if route.place != self._link.keys.place or route.asked not in (None, *info.adapters):
            cure = (
                "give all of a model's workers the same --lora" if route.asked else "send it again"
            )
            problem = f"is {shown(request.model)}, which the worker that got it does not have"
            raise bad_field("model", f"{problem}; {cure}", Code.MODEL_NOT_FOUND)
        return msgspec.structs.replace(request, model=route.asked)
