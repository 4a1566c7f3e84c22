"""Another model's queue, over the connections of a Link that is open already."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from blockq.store.keys import Keys
from blockq.store.link import Command, Link, T


def link_at(link: Link, place: str) -> Link:
    """It needs no closing."""
    return link if place == link.keys.place else _ModelLink(link, place)


class _ModelLink(Link):
    def __init__(self, link: Link, place: str) -> None:
        self._link, self.url, self.address = link, link.url, link.address
        self.keys = Keys(link.keys.queue_at(place))

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        return self._link.pipeline(commands)

    def retry_until_back(
        self,
        action: Callable[[], T],
        seconds: float = float("inf"),
        stop: threading.Event | None = None,
    ) -> T:
        return self._link.retry_until_back(action, seconds, stop)

    def retry(self, action: Callable[[], T], seconds: float = 30.0) -> T:
        return self._link.retry(action, seconds)

    def close(self) -> None:
        """The connections are the other Link's."""
