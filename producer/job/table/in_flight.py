"""The rows that a run has in the queue, noted so that the next run can clear up after it."""

from collections.abc import Collection, Iterable

from blockq.producer.job.table.journal import Journal
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol.request import Request


class InFlight:
    """Rows go on in the queue while their run is away. The next run may ask for other ones."""

    def __init__(self, journal: Journal, core: Core) -> None:
        self._journal, self._sender = journal, core.sender
        self._earlier = journal.in_flight()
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
        unwanted = [Request(id=each, webhook=self._earlier[each]) for each in self._unwanted]
        self._sender.cancel_sent([Outgoing(each.id or "", each, b"") for each in unwanted])
        self._sender.forget([each.id or "" for each in unwanted if not each.webhook])
        while self._unwanted:
            del self._earlier[self._unwanted.pop()]

    def note(self, requests: Iterable[Outgoing]) -> None:
        """All that this run has in the queue, with those that it is about to send."""
        own = {outgoing.id: outgoing.request.webhook for outgoing in requests}
        self._earlier = {each: url for each, url in self._earlier.items() if each not in own}
        self._journal.set_in_flight(self._earlier | own)
