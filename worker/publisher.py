"""Sends pieces and results to Redis from a thread of its own."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator

from blockq.store.link import Link
from blockq.worker.committer import Committer, Dropped, connect_committer
from blockq.worker.engine.contract import Event, Finished, Streamed
from blockq.worker.engine.subprocesses import try_offload
from blockq.worker.holdings import Holdings
from blockq.worker.mailbox import Mailbox

_CALL_EVENTS = 1024
_LARGE_BYTES = 4 << 20  # of a request's memory, from which its result may be slow to publish


class Publisher:
    """Takes events from any thread, has them written, and lets go of the requests that end."""

    def __init__(
        self, link: Link, partition: str, holdings: Holdings, mailbox: Mailbox, offload: bool
    ) -> None:
        """With `offload`, a child process writes. If that ends, so does the worker."""
        self._holdings, self._mailbox = holdings, mailbox
        self._events: deque[Event | Dropped] = deque()
        self._large: deque[Event | Dropped] = deque()
        self._introduced: set[int] = set()  # the keys that the committer knows
        self._bell = threading.Event()
        self._closing = threading.Event()
        address = link.url, link.keys.queue, partition
        self._child = try_offload("publishing", connect_committer, *address) if offload else None
        self._write = self._child or Committer(link, partition, self._closing)

    def publish(self, events: Iterable[Event | Dropped]) -> None:
        self._events.extend(events)
        if self._events:
            self._bell.set()

    @property
    def is_behind(self) -> bool:
        """Then the engine should wait, or a new result would queue behind ever more pieces."""
        return len(self._events) > 8 * _CALL_EVENTS

    def close(self) -> None:
        """`run` returns once it has sent what is left."""
        self._closing.set()
        self._bell.set()

    def run(self) -> None:
        try:
            while self._events or self._large or not self._closing.is_set():
                if not (self._events or self._large):
                    self._bell.wait()
                    self._bell.clear()
                self._send_batch()
        finally:
            if self._child:
                self._child.close()

    def _next_events(self) -> Iterator[Event | Dropped]:
        """Results that may be large go one at a time, each after the others that wait."""
        for _ in range(min(len(self._events), _CALL_EVENTS)):
            event = self._events.popleft()
            held = self._holdings.get(event.key) if isinstance(event, Finished) else None
            if held and held.size + held.expanded > _LARGE_BYTES:
                self._large.append(event)
            else:
                yield event
        if self._large:
            yield self._large.popleft()

    def _send_batch(self) -> None:
        new, events, ended = [], [], []
        for event in self._next_events():
            if not (held := self._holdings.get(event.key)):
                continue
            events.append(event)
            if held.key not in self._introduced:
                self._introduced.add(held.key)
                new.append(held)
            if not isinstance(event, Streamed):
                self._introduced.remove(held.key)
                if self._holdings.let_go(held):
                    ended.append(held.hold)
        if events:
            aborts = self._write(new, events, ended)
            for hold in ended:
                self._holdings.end(hold)
            self._mailbox.abort(aborts)
