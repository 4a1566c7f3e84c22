"""Follows one request to its result. The sync and async handles differ only in how they wait."""

import time
from concurrent.futures import Future
from contextlib import suppress

from blockq import codec
from blockq.errors import BlockqError, Code, QueueFull, Unavailable
from blockq.producer.sender import Outgoing, Sender
from blockq.producer.watcher import Entries, Watcher, absence
from blockq.result import Piece, Result, error_result
from blockq.store.keys import RESULT_ENTRY, EntryId

_RESENDS = 5


class Ticket:
    def __init__(
        self, sender: Sender, watcher: Watcher, request_id: str, outgoing: Outgoing | None = None
    ) -> None:
        self.id = request_id
        self.sender = sender
        self.outgoing = outgoing
        self.result: Result | None = None
        self._watcher = watcher
        self._sent_at = time.monotonic()
        self._resends = 0

    def watch(self, after: EntryId = (RESULT_ENTRY[0] - 1, 0)) -> Future[Entries]:
        """By default, for the result alone."""
        return self._watcher.watch(self.id, after, self.outgoing is not None)

    def absorb(self, entries: Entries) -> list[Piece]:
        pieces = []
        for entry, flat in entries:
            if entry < RESULT_ENTRY:
                pieces.append(codec.decode_piece(flat))
            elif entry == RESULT_ENTRY:
                self.result = codec.decode_result(flat)
            elif self.result is None:
                self.sender.locate([self.id])  # clears a key that somebody else has written to
        return pieces

    def recover(self, may_resend: bool = True) -> None:
        """Redis no longer knows the request: send it again if that is safe, or else end it."""
        outgoing = self.outgoing
        # Past its ttl, it may have finished and its result expired.
        fresh = outgoing and time.monotonic() - self._sent_at < outgoing.request.ttl
        if outgoing and fresh and may_resend and self._resends < _RESENDS:
            with suppress(Unavailable):
                refusal = self.sender.send([outgoing])[0]
                self._resends += 1
                if refusal and not isinstance(refusal, QueueFull):
                    self.end(Code.LOST, f"Redis lost this request, and then refused it: {refusal}")
            return
        self.end(
            Code.NOT_FOUND,
            f"queue {self.sender.link.keys.queue!r} has no request {self.id!r}: "
            "it was never sent, its result has expired, or Redis has lost it",
        )

    def give_up(self, timeout: float | None) -> None:
        """Take a last look, and raise TimeoutError if there is still no result."""
        link = self.sender.link
        try:
            roles = self.sender.locate([self.id]).absent_roles
            self.result = self.sender.results([self.id])[0]
            cause = f": {absence(link.keys.queue, roles)}" if roles else ""
        except BlockqError as error:
            cause = f": {error}"
        if self.result is None:
            raise TimeoutError(f"no result for request {self.id!r} within {timeout:g} s{cause}")

    def end(self, error_code: str, error: str) -> None:
        metadata = self.outgoing.request.metadata if self.outgoing else None
        self.result = error_result(self.id, error_code, error, metadata)


class Reading:
    """One pass over a request's pieces, from the first."""

    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.after: EntryId = (0, 0)
        self.done = False
        self._lengths: dict[int, int] = {}

    def absorb(self, entries: Entries) -> list[Piece]:
        pieces = self.ticket.absorb(entries)
        if not pieces and entries[0][0] > RESULT_ENTRY:
            return []
        self.after = entries[-1][0]
        for piece in pieces:
            self._lengths[piece.index] = self._lengths.get(piece.index, 0) + len(piece.text)
        return pieces + self._rest() if self.after >= RESULT_ENTRY else pieces

    def recover(self) -> list[Piece]:
        # A second run could sample other words than those that the reader has seen.
        if self.ticket.result is None:
            self.ticket.recover(may_resend=not self._lengths)
        return self._rest()

    def _rest(self) -> list[Piece]:
        """What no piece has carried: all of the text, for a request without `stream`."""
        result = self.ticket.result
        if result is None:
            return []
        self.done = True
        texts = [choice["text"] for choice in result.choices] if result.choices else [result.text]
        rests = (text[self._lengths.get(index, 0) :] for index, text in enumerate(texts))
        return [Piece(rest, index) for index, rest in enumerate(rests) if rest]


def remaining(started: float, timeout: float | None) -> float | None:
    return None if timeout is None else max(0.0, started + timeout - time.monotonic())
