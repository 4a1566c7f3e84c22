"""The ticket of a request that an HTTP call waits for."""

from collections.abc import Callable

from blockq.producer.gateway.visit import Visit
from blockq.producer.openai import large_lists
from blockq.producer.sdk.ticket import Ticket
from blockq.protocol.result import Piece
from blockq.store.queue.results import Entries

_ENTRY_BYTES = 64  # so that many tiny pieces count as the work that they are


class CallTicket(Ticket):
    """It decodes what comes for a call in that call's turn."""

    decode_result = staticmethod(large_lists.decode_result)
    latest_bytes = 0  # of the entries that it has last read

    async def decoded(self, decode: Callable[[], list[Piece]], entries: Entries) -> list[Piece]:
        self.latest_bytes = sum(_ENTRY_BYTES + sum(map(len, flat)) for _, flat in entries)
        visit = Visit.current()
        visit.received += self.latest_bytes
        return await visit.convert(decode, self.latest_bytes)
