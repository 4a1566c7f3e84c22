"""Follows one request to its result. Sync and async callers differ only in how they wait."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial

from blockq.producer.sdk.sender import Outgoing, Sender
from blockq.producer.sdk.watcher import Missing, Watch, Watcher
from blockq.protocol import codec
from blockq.protocol.errors import BlockqError, Code, QueueFull, Unavailable
from blockq.protocol.result import Piece, Result, error_result, variants
from blockq.store.keys import BEFORE_RESULT, RESULT_ENTRY, EntryId
from blockq.store.queue import results

_RESENDS = 5
_NOTHING = (0, 0, 0)


class Ticket:
    decode_result = staticmethod(codec.decode_result)  # a server leaves long lists encoded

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

    def wait(self, timeout: float | None = None) -> Result:
        if self.result is None:
            for _ in self.pieces(timeout, BEFORE_RESULT):
                pass
        assert self.result
        return self.result

    async def wait_async(self, timeout: float | None = None) -> Result:
        if self.result is None:
            async for _ in self.pieces_async(timeout, BEFORE_RESULT):
                pass
        assert self.result
        return self.result

    def pieces(self, timeout: float | None, after: EntryId = (0, 0)) -> Iterator[list[Piece]]:
        """Those of all variants, as they come. Afterwards `result` is set."""
        cursor = _Cursor(self, after)
        while not cursor.done:
            try:
                with self.watch(cursor.after) as watch:
                    while not cursor.done:
                        yield cursor.absorb(watch.next(timeout))
            except (Missing, TimeoutError) as cause:
                yield cursor.recover(cause, timeout)

    async def pieces_async(
        self, timeout: float | None, after: EntryId = (0, 0)
    ) -> AsyncIterator[list[Piece]]:
        cursor = _Cursor(self, after)
        while not cursor.done:
            try:
                with self.watch(cursor.after) as watch:
                    while not cursor.done:
                        entries = await watch.next_async(timeout)
                        yield await self.decoded(partial(cursor.absorb, entries), entries)
            except (Missing, TimeoutError) as cause:
                yield await asyncio.to_thread(cursor.recover, cause, timeout)

    async def decoded(
        self, decode: Callable[[], list[Piece]], entries: results.Entries
    ) -> list[Piece]:
        """A server overrides this, to keep large entries off its event loop."""
        return decode()

    def watch(self, after: EntryId = BEFORE_RESULT) -> Watch:
        return self._watcher.watch(self.id, after, self.outgoing is not None)

    def lost(self, may_resend: bool = True) -> bool:
        """Redis no longer knows the request. Either it is safe to send again, or this ends it."""
        # Past its ttl, it may have finished and its result expired.
        fresh = self.outgoing and time.monotonic() - self._sent_at < self.outgoing.request.ttl
        if fresh and may_resend and self._resends < _RESENDS:
            self._resends += 1
            return True
        self.end(
            Code.NOT_FOUND,
            f"queue {self.sender.link.keys.queue!r} has no request {self.id!r}: "
            "it was never sent, its result has expired, or Redis has lost it",
        )
        return False

    def end(self, error_code: str, error: str, field: str | None = None) -> None:
        metadata = self.outgoing.request.metadata if self.outgoing else None
        self.result = error_result(self.id, error_code, error, metadata, field)


class _Cursor:
    """One pass over a request's pieces."""

    def __init__(self, ticket: Ticket, after: EntryId) -> None:
        self.after = after
        self.done = False
        self._ticket = ticket
        self._wants_pieces = after < BEFORE_RESULT
        self._seen: dict[int, tuple[int, int, int]] = {}  # the lengths of each variant's parts

    def absorb(self, entries: results.Entries) -> list[Piece]:
        self.after, last = entries[-1]
        pieces = [codec.decode_piece(flat) for entry, flat in entries if entry < RESULT_ENTRY]
        for piece in pieces:
            text, thoughts, calls = self._seen.get(piece.index, _NOTHING)
            lengths = text + len(piece.text), thoughts + len(piece.reasoning)
            self._seen[piece.index] = (*lengths, calls + len(piece.tool_calls))
        if self.after < RESULT_ENTRY:
            return pieces
        self._ticket.result = self._ticket.decode_result(last)
        return pieces + self._rest()

    def recover(self, cause: Exception, timeout: float | None) -> list[Piece]:
        ticket = self._ticket
        if isinstance(cause, TimeoutError):
            self._look_once_more(timeout)
        # A second run could sample other words than those that the reader has seen.
        elif ticket.result is None and ticket.lost(not self._seen) and ticket.outgoing:
            with suppress(Unavailable):
                refusal = ticket.sender.send([ticket.outgoing])[0]
                if refusal and not isinstance(refusal, QueueFull):
                    ticket.end(
                        Code.LOST, f"Redis lost this request, and then refused it: {refusal}"
                    )
        return self._rest()

    def _look_once_more(self, timeout: float | None) -> None:
        ticket, link = self._ticket, self._ticket.sender.link
        try:
            found = results.locate(link, [ticket.id])
            ticket.result = ticket.sender.results([ticket.id])[0]
            cause = f": {ticket.sender.why_waiting(found)}" if found.absent_roles else ""
        except BlockqError as error:
            cause = f": {error}"
        if ticket.result is None:
            raise TimeoutError(f"no result for request {ticket.id!r} within {timeout:g} s{cause}")

    def _rest(self) -> list[Piece]:
        """What no piece has carried: the whole answer, for a request without `stream`."""
        result = self._ticket.result
        if result is None:
            return []
        self.done = True
        rests = []
        for index, choice in enumerate(variants(result) if self._wants_pieces else ()):
            text, thoughts, calls = self._seen.get(index, _NOTHING)
            rest = Piece(
                choice["text"][text:],
                index,
                reasoning=choice.get("reasoning", "")[thoughts:],
                tool_calls=choice.get("tool_calls", [])[calls:],
            )
            rests.append(rest)
        return [rest for rest in rests if rest.text or rest.reasoning or rest.tool_calls]
