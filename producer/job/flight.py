"""Many requests on their way through the queue, for `map`, `blockq run` and batches."""

import logging
import time
from contextlib import suppress
from itertools import islice

from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import BATCH_REQUESTS, Outgoing
from blockq.producer.sdk.ticket import Ticket
from blockq.protocol.errors import Code, InvalidRequest, QueueFull, Unavailable
from blockq.store.queue import unsent
from blockq.store.queue.roster import process_name

log = logging.getLogger(__name__)

_CHECK_SECONDS, _ANNOUNCE_SECONDS = 2.0, 0.25
_CHECKED = 256  # the oldest requests: a Redis that has lost any has most likely lost one of them
_PROBING = 64  # a full queue is asked with these few, until it takes them


class Flight:
    """Sends requests, sends again what Redis has lost, and collects results in any order.

    After an error, a call can be made again.
    """

    def __init__(self, core: Core) -> None:
        self.full: QueueFull | None = None  # why the queue has refused requests, which now wait
        self._sender, self._watcher = core.sender, core.watcher
        self._open: dict[Ticket, Outgoing] = {}  # in the order in which they were added
        self._unsent: dict[Ticket, Outgoing] = {}
        self._finished: list[Ticket] = []
        self._flushed = True
        self._name, self._announce_at = process_name(), 0.0
        self._check_at = time.monotonic() + _CHECK_SECONDS

    def __len__(self) -> int:
        return len(self._open) + len(self._finished)

    def add(self, outgoing: Outgoing, sent: bool = False) -> Ticket:
        """`sent` is for one that an earlier process may have sent: call `recover` next."""
        ticket = Ticket(self._sender, self._watcher, outgoing.id, outgoing)
        self._open[ticket] = outgoing
        if not sent:
            self._unsent[ticket] = outgoing
        return ticket

    def is_unsent(self, ticket: object) -> bool:
        return ticket in self._unsent

    def advance(self, more_to_come: bool, look_at: int | None = None) -> list[Ticket]:
        """Send what is new. Returns those that have finished, among the first `look_at`."""
        self._send()
        if not self._flushed and (self.full or not more_to_come):
            self._sender.flush()  # a static worker must not wait for a full batch
            self._flushed = True
        sent = self._sent(look_at)
        for ticket, result in zip(sent, self._sender.results([t.id for t in sent]), strict=True):
            if result:
                ticket.result = result
                self._close(ticket)
        if time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + _CHECK_SECONDS
            if self._missing(self._sent(_CHECKED)) and self.recover():
                log.warning("Redis has lost requests; sending them again")
        finished, self._finished = self._finished, []
        return finished

    def announce(self, rows: int) -> None:
        """Tell the queue's status how many rows are still to be added. Call it often."""
        rows += len(self._unsent)
        if time.monotonic() >= self._announce_at if rows else self._announce_at:
            self._tell(rows)

    def leave(self) -> None:
        """Take back what was announced."""
        if self._announce_at:
            self._tell(0)

    def recover(self) -> bool:
        """Look for every request. Returns whether Redis lacked any."""
        sent, missing = self._sent(), []
        for start in range(0, len(sent), BATCH_REQUESTS):
            missing += self._missing(sent[start : start + BATCH_REQUESTS])
        for ticket in missing:
            if not ticket.lost():
                self._close(ticket)
        again = {*missing, *self._unsent}
        self._unsent = {ticket: out for ticket, out in self._open.items() if ticket in again}
        return bool(missing)

    def cancel(self, only: set[Ticket] | None = None, seconds: float = 30.0) -> None:
        """They finish as cancelled, unless they have a result already."""
        chosen = [ticket for ticket in self._open if only is None or ticket in only]
        self._sender.cancel_sent([self._open[ticket] for ticket in chosen], seconds)
        for ticket in filter(self.is_unsent, chosen):
            ticket.end(Code.CANCELLED, "the request was cancelled")
            self._close(ticket)

    def _tell(self, rows: int) -> None:
        self._announce_at = time.monotonic() + _ANNOUNCE_SECONDS if rows else 0.0
        with suppress(Unavailable, QueueFull):
            unsent.announce(self._sender.link, self._name, rows)

    def _sent(self, most: int | None = None) -> list[Ticket]:
        return [ticket for ticket in islice(self._open, most) if ticket not in self._unsent]

    def _missing(self, tickets: list[Ticket]) -> list[Ticket]:
        missing = set(self._sender.locate([t.id for t in tickets]).missing if tickets else ())
        return [ticket for ticket in tickets if ticket.id in missing]

    def _send(self) -> None:
        while self._unsent:
            batch = dict(islice(self._unsent.items(), _PROBING if self.full else None))
            refusals, self.full = self._sender.send(list(batch.values())), None
            for ticket, refusal in zip(batch, refusals, strict=True):
                if isinstance(refusal, QueueFull):
                    self.full = refusal
                elif isinstance(refusal, InvalidRequest):
                    ticket.end(refusal.error_code, str(refusal), refusal.field)
                    self._close(ticket)
                else:
                    del self._unsent[ticket]
                    self._flushed = False
            if self.full:
                return self._sender.warn(f"waiting for room: {self.full}")
        self.full = None
        return None

    def _close(self, ticket: Ticket) -> None:
        del self._open[ticket]
        self._unsent.pop(ticket, None)
        self._finished.append(ticket)
