"""Bounds the time and the memory that a caller can take before its call is complete.

It also gives each call `state["gone"]`, a future that is done once the caller has disconnected.
"""

import asyncio
from http import HTTPStatus
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from blockq.producer.gateway.wire import Refusal, error_response
from blockq.protocol.errors import Code

HEADER_BYTES = 64 << 10
_LEAST_BODY_BYTES = 16 << 10  # in each --read-seconds, so that a trickle does not count
_CORKED_BYTES = 32 << 10


class _Corked:
    """A transport that sends what one pass of the event loop has written as one packet.

    A write costs more than a small reply does, and uvicorn makes one for the headers alone.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop, self._held = transport, loop, b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if len(self._held) + len(data) > _CORKED_BYTES:
            self._flush()
            self._transport.write(data)
            return
        if not self._held:
            self._loop.call_soon(self._flush)
        self._held += data

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self.is_closing():
            self._transport.write(held)


class Connection(HttpToolsProtocol):
    """uvicorn's own collects headers of any size, and waits for them and for a body for ever."""

    def __init__(self, read_seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._read_seconds = read_seconds
        self._timer: asyncio.TimerHandle | None = None
        self._begun = False  # whether a part of a call has come
        self._header_bytes = self._body_bytes = 0
        self._gone: asyncio.Future[None] = self.loop.create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _Corked(transport, self.loop)))
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._gone.set_result(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            room = HEADER_BYTES - self._header_bytes
            if not room:
                message = f"the URL and the headers are over the limit of {HEADER_BYTES} bytes"
                return self._refuse(Refusal(431, Code.TOO_LARGE, message))
            part, data = data[:room], data[room:]
            self._header_bytes += len(part)  # until the parser finds that it is something else
            super().data_received(part)
        # Any byte stops uvicorn's own timer, even one that starts no call.
        if not self._timer and (self._begun or not self._answering()):
            self._start_timer()
        return None

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"]["gone"] = self._gone
        self._begun = True
        self._stop_timer()  # most calls come whole, and need none

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._begun, self._header_bytes = False, 0
        self._stop_timer()
        super().on_message_complete()
        if not self.pipeline:  # a large body pauses the reading, which alone shows a disconnect
            self.flow.resume_reading()

    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _start_timer(self) -> None:
        self._stop_timer()
        self._body_bytes = 0
        self._timer = self.loop.call_later(self._read_seconds, self._on_timer)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _on_timer(self) -> None:
        if self.flow.read_paused or self._body_bytes >= _LEAST_BODY_BYTES:
            self._start_timer()
        elif self._begun:
            message = f"the call came too slowly for --read-seconds ({self._read_seconds:g})"
            self._refuse(Refusal(408, "read_timeout", message))
        else:
            self.transport.close()

    def _refuse(self, refusal: Refusal) -> None:
        begun = self.cycle and self.cycle.response_started
        answered = begun and (self.cycle.scope is self.scope or self._answering())
        if not (answered or self.transport.is_closing()):
            response = error_response(refusal)
            lines = [f"HTTP/1.1 {refusal.status} {HTTPStatus(refusal.status).phrase}".encode()]
            lines += [*map(b": ".join, response.raw_headers), b"connection: close", b""]
            self.transport.write(b"\r\n".join([*lines, response.body]))
        self.transport.close()
