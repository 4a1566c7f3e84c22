"""The rows that a run has in the queue, noted so that the next run can clear up after it."""

from collections.abc import Collection, Iterable

from blockq.producer.job.table.journal import Journal
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol.request import Request


class InFlight:
    """Rows go on in the queue while their run is away. The next run may ask for other ones.

    An id is noted from before it is sent until its result has left Redis, so a kill at any moment
    leaves nothing there that the next run does not know of.
    """

    def __init__(self, journal: Journal, core: Core) -> None:
        self._journal, self._sender = journal, core.sender
        self._earlier = journal.in_flight()  # but for those that this run has sent too
        self._own: dict[str, str | None] = {}
        self._unwanted = set(self._earlier)

    def drop_answers_of_others(self, identities: Collection[str]) -> None:
        """Those rows then run again. Call it before any row is sent."""
        if identities and (ids := list(self._earlier)):
            answered = (result for result in self._sender.results(ids) if result)
            self._sender.forget([r.id for r in answered if r.identity not in (None, *identities)])

    def want(self, request_id: str) -> None:
        self._unwanted.discard(request_id)

    def cancel_unwanted(self) -> None:
        """Call it once `want` has seen every row."""
        self._clear(self._unwanted)
        self._unwanted = set()

    def note(self, requests: Iterable[Outgoing]) -> None:
        """Before they are sent."""
        for outgoing in requests:
            self._own[outgoing.id] = outgoing.request.webhook
            self._earlier.pop(outgoing.id, None)
        self._journal.set_in_flight(self._earlier | self._own)

    def release(self, stored: Iterable[tuple[str, str | None]]) -> None:
        """Take stored results out of Redis. Each id has its webhook, which has yet to read it."""
        webhooks = dict(stored)
        self._sender.forget([each for each, url in webhooks.items() if not url])
        for each in webhooks:
            self._own.pop(each, None)

    def end(self) -> None:
        """What is left is an earlier run's, of rows that equal ones have answered in this run."""
        self._clear(list(self._earlier))
        self._journal.set_in_flight({})

    def _clear(self, ids: Collection[str]) -> None:
        requests = [Request(id=each, webhook=self._earlier.get(each)) for each in ids]
        self._sender.cancel_sent([Outgoing(each.id or "", each, b"") for each in requests])
        self._sender.forget([each.id or "" for each in requests if not each.webhook])
        for each in ids:
            self._earlier.pop(each, None)
