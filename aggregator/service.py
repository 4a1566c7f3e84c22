"""The aggregator's loop. It owns nothing: what it holds stays in the inbox until it is sealed."""

import logging
import sys
import threading
import time
from contextlib import suppress

from blockq.aggregator.inbox import Arrival, Inbox
from blockq.aggregator.policy import Fill, SealPolicy
from blockq.aggregator.sealer import Sealer
from blockq.protocol.errors import Unavailable
from blockq.settings.queue import AggregatorSettings
from blockq.store.durability import risks, server_info
from blockq.store.link import Link
from blockq.store.queue.migration import migrate
from blockq.store.queue.roster import process_name
from blockq.store.queue.upkeep import leave, tend

log = logging.getLogger(__name__)

_TEND_SECONDS = 0.25
_EMPTY = Fill(0, 0, 0.0, 0.0)


def run_aggregator(link: Link, settings: AggregatorSettings, stop: threading.Event) -> None:
    """Return when `stop` is set. It waits for a Redis that is not there yet."""
    sys.setswitchinterval(0.001)  # a thread that checks a large entry must soon give way
    aggregator = _Aggregator(link, settings)
    with suppress(Unavailable):  # raised only once `stop` is set
        for risk in risks(link.retry_until_back(lambda: server_info(link), stop=stop)):
            log.warning("%s", risk)
        link.retry_until_back(lambda: migrate(link), stop=stop)
        log.info("aggregating queue %r", link.keys.queue)
        while not stop.is_set():
            link.retry_until_back(aggregator.advance, stop=stop)
        aggregator.leave()


class _Aggregator:
    def __init__(self, link: Link, settings: AggregatorSettings) -> None:
        self._link, self._settings = link, settings
        self._name = process_name()
        self._policy = SealPolicy(settings.window_ms / 1000, settings.buffer_size)
        self._inbox = Inbox(link, self._name)
        self._sealer = Sealer(link, settings)
        self._tend_at = 0.0
        self._buffer: list[Arrival] = []
        self._fill = _EMPTY
        self._partitions: set[str] = set()  # that the buffer has requests for

    def advance(self) -> None:
        try:
            self._advance()
        except Unavailable:
            self._take_buffer()  # Redis delivers them again, if it has them
            self._inbox.forget()
            raise

    def leave(self) -> None:
        self._sealer.seal(self._take_buffer())
        leave(self._link, self._name)

    def _advance(self) -> None:
        in_use = self._inbox.tokenizers
        if time.monotonic() >= self._tend_at:
            tended = tend(self._link, self._name, self._settings.max_backlog, in_use)
            self._inbox.partitions = tended.partitions
            self._tend_at = 0.0 if tended.ended_any else time.monotonic() + _TEND_SECONDS
        room = self._settings.buffer_size - len(self._buffer)
        read_at = time.monotonic()  # a lull counts only as far as the inbox is known to be empty
        arrivals = self._inbox.read(room, holding_nothing=not self._buffer)
        self._admit(arrivals, read_at)
        if self._inbox.tokenizers != in_use:
            self._tend_at = 0.0  # to report that at once
        idle, more = bool(self._partitions & self._inbox.idle_partitions), self._inbox.has_more
        if self._buffer and self._policy.is_due(self._fill, read_at, idle, more):
            self._sealer.seal(self._take_buffer())
        elif arrivals or self._inbox.has_read_ahead or not self._tend_at:
            return
        elif self._buffer:
            time.sleep(self._policy.pause(self._fill, time.monotonic()))
        else:
            self._inbox.wait(round(_TEND_SECONDS * 1000))

    def _admit(self, arrivals: list[Arrival], now: float) -> None:
        rejected = [each for each in arrivals if each.error]
        good = [each for each in arrivals if not each.error]
        urgent = [each for each in good if each.request.priority == "interactive"]
        if others := [each for each in good if each.request.priority != "interactive"]:
            size = self._fill.bytes + sum(len(arrival.payload) for arrival in others)
            opened_at = self._fill.opened_at if self._buffer else now
            self._buffer += others
            self._partitions.update(arrival.partition for arrival in others)
            self._fill = Fill(len(self._buffer), size, opened_at, now)
        # An id belongs to the first request that came with it, which may still be in the buffer.
        early = {each.request_id for each in urgent + rejected}
        if early and any(arrival.request_id in early for arrival in self._buffer):
            self._sealer.seal(self._take_buffer())
        self._sealer.seal(urgent)
        self._sealer.reject(rejected)

    def _take_buffer(self) -> list[Arrival]:
        buffer, self._buffer, self._fill = self._buffer, [], _EMPTY
        self._partitions.clear()
        return buffer
