"""Encodes and sends pieces and results in a child process, for an engine on a GPU.

The child runs a `Publisher` of its own, on copies of what the worker holds.
"""

import logging
from typing import Any

from blockq.store.link import Link
from blockq.store.queue.claims import Hold
from blockq.worker.engine.aside import Aside
from blockq.worker.engine.contract import Event, Finished, Streamed
from blockq.worker.holdings import Claim, Held, Holdings
from blockq.worker.mailbox import Mailbox
from blockq.worker.publisher import Dropped, Publisher

log = logging.getLogger(__name__)


class PublisherAside(Publisher):
    """If the child ends, so does the worker, and its blocks go to others."""

    def __init__(self, link: Link, holdings: Holdings, mailbox: Mailbox) -> None:
        super().__init__(link, holdings, mailbox)
        self._lent: set[int] = set()  # the keys that the child has
        self._aside: Aside | None = None
        try:
            common = Streamed, Finished
            self._aside = Aside(_Sender, link.url, link.keys.queue, common=common)
        except Exception as error:
            log.warning("falling back to publishing in the engine's process: %s", error)

    def run(self) -> None:
        try:
            super().run()
        finally:
            if self._aside:
                self._aside.close()

    def send(self, events: list[Event | Dropped]) -> None:
        if not self._aside:
            return super().send(events)
        new, ended = [], {}
        for event in events:
            if not (held := self._holdings.get(event.key)):
                continue
            if held.key not in self._lent:
                self._lent.add(held.key)
                given = held.key, held.id, held.request, held.accepted_at, held.pieces
                new.append((*given, held.identity, *held.claim.hold))
            if not isinstance(event, Streamed):
                self._lent.remove(held.key)
                if claim := self._holdings.let_go(held.key):
                    ended[held.key] = claim
        aborts = self._aside.call(new, events, list(ended)) if events else ()
        for claim in ended.values():
            self._holdings.end(claim)
        return self._mailbox.abort(aborts)


class _Sender(Holdings):
    """The child's side. It stands in for the worker's holdings."""

    def __init__(self, url: str, queue: str) -> None:
        super().__init__()
        self._mailbox = Mailbox(lambda: None)
        self._publisher = Publisher(Link(url, queue), self, self._mailbox)
        self._last: set[int] = set()

    def __call__(
        self, new: list[tuple[Any, ...]], events: list[Event | Dropped], last: list[int]
    ) -> list[int]:
        """`last` are the keys whose claims end with them. Returns the keys to abort."""
        for key, id, request, accepted_at, pieces, identity, *hold in new:
            claim = Claim(Hold(*hold), "ordinary")
            held = Held(key, id, request, claim, accepted_at, 0, pieces, identity=identity)
            self._requests[key] = held
        self._last = set(last)
        self._publisher.send(events)
        aborts = self._mailbox.aborts
        return [aborts.popleft() for _ in range(len(aborts))]

    def let_go(self, key: int) -> Claim | None:
        held = self._requests.pop(key)
        return held.claim if key in self._last else None
