"""Keeps a gateway busy with one call. An HTTP library would cost more than the gateway does."""

import json
import selectors
import socket
import sys
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

from httptools import HttpResponseParser


class Caller:
    """One connection, which sends its next call when it has the whole reply to the last."""

    def __init__(self, connection, call, expected):
        self._connection, self._call, self._expected = connection, call, expected
        self._parser, self._body, self._answered = HttpResponseParser(self), b"", False

    def send(self):
        self._body, self._answered = b"", False
        self._connection.sendall(self._call)

    def read(self):
        """Whether the reply is complete."""
        self._parser.feed_data(self._connection.recv(1 << 16) or sys.exit("the gateway hung up"))
        return self._answered

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        self._answered = True
        if self._parser.get_status_code() != 200 or self._expected not in self._body:
            sys.exit(f"a call failed: {self._body[-500:]}")


def calls_a_second(url, body, expected, key, connections, seconds):
    """Each reply must hold `expected`."""
    address, content = urlsplit(url), json.dumps(body)
    call = (
        f"POST {address.path} HTTP/1.1\r\nHost: {address.netloc}\r\n"
        f"Authorization: Bearer {key}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(content)}\r\n\r\n{content}"
    ).encode()
    with ExitStack() as stack, selectors.DefaultSelector() as waiting:
        for _ in range(connections):
            connection = socket.create_connection((address.hostname, address.port))
            caller = Caller(stack.enter_context(connection), call, expected.encode())
            waiting.register(connection, selectors.EVENT_READ, caller)
        started, answered = time.perf_counter(), 0
        for each in waiting.get_map().values():
            each.data.send()
        while waiting.get_map():
            for ready, _ in waiting.select(60) or sys.exit("the gateway does not answer"):
                if not ready.data.read():
                    continue
                answered += 1
                if time.perf_counter() < started + seconds:
                    ready.data.send()
                else:
                    waiting.unregister(ready.fileobj)
        return answered / (time.perf_counter() - started)
