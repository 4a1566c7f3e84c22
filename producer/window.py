"""The requests that `map` has in flight: a bounded number, handed out in input order."""

import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from blockq import codec
from blockq.errors import BlockqError, InvalidRequest, QueueFull
from blockq.producer.sender import BATCH_BYTES, BATCH_REQUESTS, Outgoing, Sender
from blockq.producer.ticket import Ticket
from blockq.producer.watcher import Watcher
from blockq.request import parse_request, shown
from blockq.result import Result, error_result

Row = str | Mapping[str, Any]

_REQUESTS = 4 * BATCH_REQUESTS
_BYTES = 16 * BATCH_BYTES
_GATHER_SECONDS = 0.05  # rows that come slowly are not held back for a full batch


class Window:
    def __init__(self, sender: Sender, watcher: Watcher, defaults: Mapping[str, Any]) -> None:
        self._sender, self._watcher, self._defaults = sender, watcher, defaults
        if "messages" not in defaults and "prompt_token_ids" not in defaults:
            parse_request({"prompt": "-", **defaults})  # a wrong default is the caller's mistake
        self.exhausted = False
        self._tickets: deque[Ticket] = deque()
        self._unsent: list[Ticket] = []
        self._anonymous: set[str] = set()
        self._bytes = 0
        self._gathering_since = 0.0
        self._flushed = True
        self._look_ahead = 16

    def finished(self) -> bool:
        return self.exhausted and not self._tickets

    def has_room(self) -> bool:
        roomy = len(self._tickets) <= _REQUESTS - BATCH_REQUESTS and self._bytes < _BYTES
        return roomy and not self.exhausted and not self._unsent

    def add(self, row: Row) -> bool:
        """Returns whether to add another before `advance`."""
        if not self._unsent:
            self._gathering_since = time.monotonic()
        fields = dict(self._defaults)
        try:
            if isinstance(row, str):
                fields["prompt"] = row
            elif isinstance(row, Mapping):
                fields.update(item for item in row.items() if item[1] is not None)
            else:
                raise InvalidRequest(f"a row must be text or a dict of fields, not {shown(row)}")
            outgoing = Outgoing.of(fields)
        except InvalidRequest as error:
            kept = codec.salvage(fields)
            ticket = Ticket(self._sender, self._watcher, kept.id or "")
            ticket.result = error_result(ticket.id, error.error_code, str(error), kept.metadata)
        else:
            ticket = Ticket(self._sender, self._watcher, outgoing.id, outgoing)
            self._unsent.append(ticket)
            self._bytes += len(outgoing.packed)
            if "id" not in fields:
                self._anonymous.add(ticket.id)
        self._tickets.append(ticket)
        return (
            len(self._unsent) < BATCH_REQUESTS
            and len(self._tickets) < _REQUESTS
            and self._bytes < _BYTES
            and time.monotonic() - self._gathering_since < _GATHER_SECONDS
        )

    def advance(self) -> list[Result]:
        """Send what is new, and return the results that are next in order."""
        self._send()
        unsent = set(self._unsent)
        head = [t for t in islice(self._tickets, self._look_ahead) if not (t.result or t in unsent)]
        for ticket, result in zip(head, self._sender.results([t.id for t in head]), strict=True):
            ticket.result = result
        ready = []
        while self._tickets and (result := self._tickets[0].result):
            ticket = self._tickets.popleft()
            self._bytes -= len(ticket.outgoing.packed) if ticket.outgoing else 0
            self._anonymous.discard(ticket.id)
            ready.append(result)
        self._look_ahead = min(16 + 4 * len(ready), BATCH_REQUESTS)
        if not self._flushed and not self.has_room():
            # Nothing follows until a result comes, so a static worker must not wait for more.
            self._sender.flush()
            self._flushed = True
        return ready

    def blocker(self) -> Ticket | None:
        """The request to wait for, when nothing else can be done."""
        if self.has_room() or not self._tickets or self._tickets[0] in self._unsent[:1]:
            return None
        return self._tickets[0]

    def recover(self) -> None:
        """Redis has lost the first request, and most likely others with it."""
        head = self._tickets[0]
        head.recover()
        if head.result is None:
            self._unsent = [ticket for ticket in self._tickets if ticket.result is None]

    def abandon(self) -> None:
        """Cancel the requests whose results nobody could ask for any more."""
        orphans = [t.outgoing for t in self._tickets if t.outgoing and t.id in self._anonymous]
        with suppress(BlockqError):
            self._sender.cancel_sent(orphans, seconds=0)

    def _send(self) -> None:
        tickets, self._unsent = self._unsent, []
        refusals = self._sender.send([t.outgoing for t in tickets if t.outgoing])
        for ticket, refusal in zip(tickets, refusals, strict=True):
            self._flushed = False
            if isinstance(refusal, InvalidRequest):
                ticket.end(refusal.error_code, str(refusal))
            elif isinstance(refusal, QueueFull):
                if ticket is self._tickets[0]:  # no result of ours will make room
                    raise refusal
                self._unsent.append(ticket)
